"""A build, or a group of jobs, in the few figures that people read first."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.formats import FORMATS, INT8
from trtbuild.records.diff import Diff
from trtbuild.records.manifest import LEAST_GAIN, Latency, Manifest, Speed, share_of
from trtbuild.records.verdict import OutputFigures, Verdict
from trtbuild.support.errors import listed

_RUNTIMES = {"tensorrt": "TensorRT {}", "tensorrt-rtx": "TensorRT-RTX {} (it does not load in full TensorRT)"}


def describe_verdict(verdict: Verdict) -> str:
    if not verdict.checked:
        return "UNCHECKED"
    figures = []
    if verdict.sqnr_db is not None:
        figures.append(f"{verdict.sqnr_db:.1f} dB from the float model")
    if leading := [each.leading_sqnr_db for each in verdict.outputs if each.leading_sqnr_db is not None]:
        figures.append(f"{min(leading):.1f} dB in the leading classes")
    if verdict.agreement is not None:
        figures.append(f"{verdict.agreement:.1f}% agreement")
    if metric := verdict.metric:
        low, high = metric.drop_interval
        figures.append(
            f"{metric.name} {metric.float_model:.2f} -> {metric.built:.2f} (loss {low:g} to {high:g} at 95%)"
        )
    if verdict.unjudged:
        figures.append(f"{listed(verdict.unjudged)} NOT CHECKED, which takes real samples")
    kind = "made-up" if verdict.made_up else "unseen"
    head = f"{'passed' if verdict.passed else 'FAILED'} on {verdict.samples} {kind} samples"
    return f"{head}: {', '.join(figures)}" if figures else head


def describe_measures(output: OutputFigures) -> str:
    named = ((*key.partition(", ")[::2], value) for key, value in output.measures.items())
    return ", ".join(f"{name} {value:g}{unit if unit in '%' else f' {unit}'}" for name, unit, value in named)


def describe_kinds(verdict: Verdict) -> str:
    groups: list[tuple[list[str], OutputFigures]] = []
    for output in verdict.outputs:
        leader = next((names for names, first in groups[::-1] if first.kind == output.kind), None)
        if leader is None or output.measures:
            groups.append(([output.name], output))
        else:
            leader.append(output.name)
    return "; ".join(
        f"{listed(names, 3)}: {first.kind}" + (f" ({describe_measures(first)})" if first.measures else "")
        for names, first in groups
    )


def describe_latency(latency: Latency) -> str:
    twin = f"; FP16 takes {latency.fp16_median_ms:.3f} ms" if latency.fp16_median_ms else ""
    return (
        f"{latency.median_ms:.3f} ms median, {latency.p99_ms:.3f} ms at the 99th percentile, "
        f"{latency.samples_per_second:,.0f} samples/s, {latency.memory_bytes / 1e6:,.0f} MB on {latency.gpu}{twin}"
    )


def describe_speed(speed: Speed) -> str:
    runtime = "TensorRT-RTX" if speed.runtime == "tensorrt-rtx" else "full TensorRT"
    figure = f"{speed.ratio:.2f} of FP16's time, {speed.basis} for {runtime} on {speed.gpu}"
    if not speed.pays:
        return f"NOT FASTER than FP16: {figure}. Use precision.default=fp16, or auto, which picks the faster"
    if speed.rtx_ratio and speed.rtx_ratio >= LEAST_GAIN:
        return (
            f"this TensorRT-RTX engine is NOT FASTER than FP16: an estimated {speed.rtx_ratio:.2f} of its time. "
            f"model.onnx takes {figure}: build it there (target=full, or `trtbuild export BUILD trtexec`), "
            "or use target=rtx with precision.default=auto"
        )
    return figure


def facts(record: Manifest) -> list[tuple[str, str]]:
    """Labelled lines for the closing summary and the report."""
    runtime, added = record.runtime, record.overhead
    has_engine = runtime.name in _RUNTIMES
    counts = Counter(layer.precision for layer in record.layers.values() if layer.macs)
    form = own if (own := FORMATS.get(record.precision, INT8)).is_quantized else INT8
    share = f"{share_of(form, record.layers):.1%} {form.name.upper()}"
    layers = ", ".join(f"{count} {precision.upper()}" for precision, count in counts.most_common()) or "none"
    offsets = f" and {added.offsets} offsets" if added.offsets else ""
    unfused = f"; {added.unfused_adds} residual adds left unfused" if added.unfused_adds else ""
    lines = [
        (
            "Runtime",
            f"{_RUNTIMES[runtime.name].format(runtime.version)}, for {runtime.gpus}"
            if has_engine
            else "none: the ONNX graph only",
        ),
        ("Precision", f"{share} by multiply-accumulates; layers with weights: {layers}"),
        ("Accuracy", describe_verdict(record.validation)),
        (
            "Added",
            f"{added.pairs} Q/DQ pairs ({added.unfused_pairs} unfused), {added.casts} casts, "
            f"{added.multiplies} multiplies{offsets}{unfused}",
        ),
    ]
    if record.validation.outputs:
        lines.insert(3, ("Outputs", describe_kinds(record.validation)))
    if speed := record.speed:
        is_slow = max(speed.ratio, speed.rtx_ratio or 0) >= LEAST_GAIN
        lines.insert(0 if is_slow else 2, ("Speed", describe_speed(speed)))
    if record.engine_validation:
        lines.append(("Engine", describe_verdict(record.engine_validation)))
    elif record.engine_note:
        lines.append(
            ("Engine", f"not run, because {record.engine_note}. `trtbuild verify` checks it on the target GPU")
        )
    if record.latency:
        lines.append(("Latency", describe_latency(record.latency)))
    lines += [("Edit", f"{each.kind}: {each.summary}") for each in record.edits]
    return lines + [("Note", note) for note in record.notes]


@dataclass(frozen=True)
class JobResult:
    name: str
    recipe: str
    overrides: list[str]
    exit_code: int
    output_dir: str
    error: str | None = None
    sqnr_db: float | None = None
    agreement: float | None = None
    metric: float | None = None
    int8_share: float | None = None
    size_bytes: int | None = None  # Of the engine, or of the graph where there is none.
    latency_ms: float | None = None
    seconds: float = 0.0
    judged_on: str | None = None  # Equal for jobs of one model that were judged on the same samples.
    rank: int | None = None
    pareto: bool = False
    quality_db: float | None = None  # The gate's own figure.
    time_ratio: float | None = None  # Over FP16's time, measured or estimated.
    less_is_better: bool = False  # Of the metric.
    diff: Diff | None = None  # Of a release: from the job's last lock.

    @property
    def accuracy(self) -> float | None:
        """More is better."""
        if self.metric is None:
            return self.sqnr_db if self.quality_db is None else self.quality_db
        return -self.metric if self.less_is_better else self.metric

    def merits(self, is_timed: bool) -> tuple[float, ...]:
        """Each is better where it is higher. Ranks follow their order: every job that has one passed its gate."""
        time = self.latency_ms if is_timed else self.time_ratio
        accuracy = -np.inf if self.accuracy is None else self.accuracy
        return -(time or np.inf), accuracy, self.int8_share or 0, -(self.size_bytes or 0)


def ranked(results: Sequence[JobResult]) -> list[JobResult]:
    """In the same order, each with its rank and its place on the Pareto front among the jobs that are comparable."""
    groups, placed = defaultdict(list), list(results)
    for index, result in enumerate(results):
        if not result.exit_code:
            groups[result.judged_on].append(index)
    for members in groups.values():
        is_timed = all(results[index].latency_ms for index in members)
        by_job = {index: results[index].merits(is_timed) for index in members}
        members.sort(key=by_job.__getitem__, reverse=True)
        merits = np.array([by_job[index] for index in members])
        for rank, (index, own) in enumerate(zip(members, merits, strict=True), 1):
            is_beaten = ((merits >= own).all(axis=1) & (merits > own).any(axis=1)).any()
            placed[index] = dataclasses.replace(results[index], rank=rank, pareto=not is_beaten)
    return placed


def spread_over_seeds(results: Sequence[JobResult]) -> dict[str, list[float]]:
    """The accuracies of jobs that differ in their seed alone."""
    groups = defaultdict(list)
    for result in results:
        if result.accuracy is not None:
            settings = [word for word in result.overrides if not word.lstrip("+").startswith("seed=")]
            groups[" ".join([result.recipe, *settings])].append(result.accuracy)
    return {settings: values for settings, values in groups.items() if len(values) > 1}
