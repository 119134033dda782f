"""One try at a build, as its manifest and its error tell it."""

import dataclasses
from collections.abc import Collection

from trtbuild.cache import store
from trtbuild.formats import FP8, INT8
from trtbuild.pipeline.bundles import Candidate, DataStages
from trtbuild.pipeline.chain import Chain
from trtbuild.pipeline.engine import Built
from trtbuild.pipeline.typed import Written
from trtbuild.pipeline.verification import Verified
from trtbuild.quantize import rates
from trtbuild.recipe.schema import Recipe
from trtbuild.records.manifest import Manifest, Runtime, Speed, share_of
from trtbuild.runtime import host
from trtbuild.support.secrets import shareable
from trtbuild.support.version import VERSION

NO_KERNEL = "has no quantized kernel for it"


@dataclasses.dataclass(frozen=True)
class Attempt:
    recipe: Recipe  # In one precision.
    stages: DataStages
    candidate: Candidate
    calibrated_on: str | None
    built: Built | None = None
    verified: Verified | None = None
    failure: tuple[str, list[str]] | None = None  # A headline, and the faults.
    notes: tuple[str, ...] = ()

    @property
    def written(self) -> Written:
        return self.candidate.typed.written.value

    def failed(self, headline: str, faults: list[str]) -> "Attempt":
        return dataclasses.replace(self, failure=(headline, faults))

    def with_engine(self, built: Built, verified: Verified | None) -> "Attempt":
        attempt = dataclasses.replace(self, built=built, verified=verified)
        if verified and not verified.verdict.passed:
            return attempt.failed("The graph is right, but its engine is wrong on this GPU", verified.verdict.faults)
        return attempt


def speed_of(attempt: Attempt, chain: Chain) -> Speed | None:
    if not attempt.written.quantized:
        return None
    if attempt.verified and (latency := attempt.verified.latency) and latency.fp16_median_ms:
        ratio = latency.median_ms / latency.fp16_median_ms
        return Speed(round(ratio, 3), "measured", chain.tensorrt.toolchain.name, latency.gpu)
    full, rtx = (round(each, 3) for each in attempt.candidate.estimates.value)
    card = rates.card_for(chain.recipe.target.compute_capability)[0]
    if chain.tensorrt.is_for_rtx:
        return Speed(rtx, "estimated", host.RTX, card)
    has_rtx_engine = attempt.built and chain.tensorrt.toolchain.name == host.RTX
    return Speed(full, "estimated", host.FULL, card, rtx if has_rtx_engine else None)


def _precision(attempt: Attempt, asked: str) -> str:
    """For `auto`, what the plan shows was chosen."""
    chosen = (each.precision for each in attempt.written.layers.values() if each.reason == "precision.default")
    return next(chosen, attempt.recipe.precision.default) if asked == "auto" else asked


def _notes(attempt: Attempt, chain: Chain) -> list[str]:
    data, written = attempt.stages.data, attempt.written
    notes = [*attempt.notes, *data.notes, *chain.traits.value.notes, *written.notes]
    notes += attempt.candidate.verdict.value.notes
    notes += map(shareable, attempt.stages.devices.notes(data.calibration, data.validation))
    has_fp8_convolutions = any(each.format is FP8 and each.op == "Conv" for each in written.layers.values())
    if attempt.built and not attempt.verified and has_fp8_convolutions:
        notes.append(
            "FP8 convolutions have given wrong engines without an error. Run `trtbuild verify` on the GPU before use."
        )
    if attempt.built and (obstacle := chain.tensorrt.heap_obstacle):
        notes.append(
            f"An engine with dynamic shapes may not repeat byte for byte here, because {obstacle}. "
            "Its accuracy and speed, and the graph, are not affected."
        )
    return notes


def manifest_of(attempt: Attempt, chain: Chain) -> Manifest:
    recipe, written, verified, interface = chain.recipe, attempt.written, attempt.verified, chain.source.interface
    runtime, engine_note, scorer = Runtime("onnx", str(store.version_of("onnx"))), "", attempt.stages.gate.scorer
    if recipe.target.engine:
        tools = chain.tensorrt.toolchain
        runtime = Runtime(tools.name, tools.version, tools.gpus)
        if attempt.built and not verified:
            engine_note = shareable(tools.cannot_run or "there is nothing to compare its outputs with")
    return Manifest(
        name=recipe.wording.name or recipe.name,
        trtbuild=VERSION,
        precision=_precision(attempt, recipe.precision.default),
        runtime=runtime,
        layers=written.layers,
        int8_share=share_of(INT8, written.layers),
        fp8_share=share_of(FP8, written.layers),
        validation=attempt.candidate.verdict.value,
        inputs=interface.inputs,
        outputs=interface.outputs,
        states=interface.states,
        engine_verified=bool(verified and verified.verdict.passed),
        engine_validation=verified.verdict if verified else None,
        engine_note=engine_note,
        latency=verified.latency if verified else None,
        speed=speed_of(attempt, chain),
        overhead=written.overhead,
        diagnosis=(verified and verified.diagnosis) or attempt.candidate.diagnosis.value,
        profiles=chain.tensorrt.profiles,
        plugins=chain.libraries.records,
        unordered_outputs=chain.traits.value.unordered_outputs,
        edits=chain.traits.value.edits,
        roles=attempt.stages.search.roles.value if recipe.validation.keep_samples or recipe.validation.enabled else [],
        class_names=scorer.reader.names if scorer.labels and scorer.reader else [],
        min_sqnr=recipe.validation.min_sqnr,
        calibration_device=attempt.calibrated_on,
        notes=_notes(attempt, chain),
        input_statistics=attempt.stages.inputs.value,
    )


def failure_message(record: Manifest, recipe: Recipe, headline: str, faults: Collection[str]) -> str:
    lacks_kernels = any(layer.reason == f"{host.RTX} {NO_KERNEL}" for layer in record.layers.values())
    remedies = {
        "set recovery.enabled=true": not recipe.recovery.enabled,
        "relax the overrides": recipe.precision.overrides,
        "check calibration.table": recipe.calibration.table,
        "build with full TensorRT, which has other kernels (target.runtime=full)": lacks_kernels,
        "give more, or more typical, calibration samples": True,
    }
    has_layers = any(layer.macs for layer in record.layers.values())  # Those remedies bear on layers alone.
    options = [remedy for remedy, applies in remedies.items() if applies and has_layers]
    options.append(f"use precision.default={'fp16' if recipe.precision.is_default_quantized else 'fp32'}")
    lines = [f"{headline}, so nothing was published:", *(f"- {fault}" for fault in faults)]
    if worst := [f"{part.nodes[0]} ({share:.0%})" for part, share in record.diagnosis.ranked()[:5] if share >= 0.01]:
        lines.append(f"The layers that cost the most: {', '.join(worst)}.")
    return "\n".join([*lines, f"What to try: {'; '.join(options)}."])
