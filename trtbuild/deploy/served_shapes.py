"""The shapes that an engine takes and gives over all its profiles, and whether a server may join its requests."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import helper

from trtbuild.deploy.bundle import Bundle
from trtbuild.deploy.probe import Probe, Shapes, Unrunnable
from trtbuild.graph import protos
from trtbuild.graph.model import Graph, all_nodes
from trtbuild.graph.passes.inputs import deciding_shapes
from trtbuild.records.interface import Port
from trtbuild.records.manifest import Manifest

Dims = list[int | None]  # None is a size that may vary.
_JOINED = 3  # Samples in a trial batch.
_SIZED_BY_VALUES = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique"}


@dataclass(frozen=True)
class ServedShapes:
    dims: dict[str, Dims | None]  # Of each port, with its batch axis. None where even the rank is unknown.
    largest_batch: int  # 0 where requests must not be joined.
    why_not_joined: str = ""  # Where the inputs look as if they could be.


def of(bundle: Bundle) -> ServedShapes:
    record = bundle.record
    inputs = {port.name: _of_input(record, port) for port in record.inputs}
    inferred = _inferred(bundle.typed, inputs)
    largest, obstacle = _largest_batch(record)
    try:
        probe = Probe(bundle)
        if largest and not obstacle and (mixed := _mixed_output(probe, record, min(largest, _JOINED))):
            obstacle = f"{mixed!r} does not have one row for each sample that depends on that sample alone"
        largest = 0 if obstacle else largest
        results = [probe.run(probe.feeds(shapes)[0]) for shapes in _corners(record, is_batched=largest > 0)]
    except Unrunnable as why:
        unranked = (port for port in record.outputs if inferred[port.name] is None and port.shape is not None)
        inferred |= {port.name: [None for _ in port.shape or []] for port in unranked}
        return ServedShapes(inputs | inferred, 0, f"the graph was not tried, because {why}" if largest else "")
    outputs: dict[str, Dims | None] = {}
    for name, sure in inferred.items():
        seen = _common(each[name].shape for each in results)
        outputs[name] = (sure or [None for _ in seen]) if _is_sized_by_values(bundle.typed, name) else seen
    return ServedShapes(inputs | outputs, largest, obstacle)


def _common(shapes: Iterable[Sequence[int]]) -> Dims:
    return [sizes[0] if len(set(sizes)) == 1 and sizes[0] else None for sizes in zip(*shapes, strict=False)]


def _of_input(record: Manifest, port: Port) -> Dims | None:
    if ends := [shape for profile in record.profiles for shape in profile.get(port.name, [])]:
        return _common(ends)
    return None if port.shape is None else [dim if isinstance(dim, int) else None for dim in port.shape]


def _inferred(graph: Graph, inputs: dict[str, Dims | None]) -> dict[str, Dims | None]:
    """What ONNX can prove of the outputs."""
    declared = [
        helper.make_tensor_value_info(i.name, i.type.tensor_type.elem_type, inputs[i.name]) for i in graph.inputs
    ]
    hints = [helper.make_tensor_value_info(each.name, each.type.tensor_type.elem_type, None) for each in graph.hints]
    types = protos.infer_types(graph.with_(inputs=declared, hints=hints))
    return {name: protos.dims(types[name]) for name in graph.output_names}


def _is_sized_by_values(graph: Graph, output: str) -> bool:
    """Whether other inputs of the same shapes may give it another shape."""
    nodes = graph.upstream([output])
    return any(n.op_type in _SIZED_BY_VALUES for n in all_nodes(nodes)) or bool(
        deciding_shapes(graph.with_(nodes=nodes))
    )


def _largest_batch(record: Manifest) -> tuple[int, str]:
    """Of a first axis that all inputs share and that may be 1; and why joined requests might fit no profile."""
    spans = []
    for profile in record.profiles:
        ranges = {(low[0], high[0]) for low, _, high in profile.values()}
        if len(ranges) > 1 or len(profile) < len(record.inputs):
            return 0, ""
        spans.append(ranges.pop())
    if not spans or min(spans)[0] > 1:
        return 0, ""
    largest, batches = max(high for _, high in spans), list(zip(record.profiles, spans, strict=True))
    for own, (least, _) in batches:
        wider = [range(low, high + 1) for other, (low, high) in batches if _holds_samples_of(other, own)]
        if size := next((n for n in range(least or 1, largest + 1) if not any(n in each for each in wider)), None):
            return largest, f"some samples fit no profile in a batch of {size}"
    return largest, ""


def _holds_samples_of(outer: dict[str, list[list[int]]], inner: dict[str, list[list[int]]]) -> bool:
    ends = ((np.array(outer[name])[:, 1:], np.array(inner[name])[:, 1:]) for name in inner)
    return all((wide[0] <= narrow[0]).all() and (narrow[2] <= wide[2]).all() for wide, narrow in ends)


def _corners(record: Manifest, is_batched: bool) -> list[Shapes]:
    """Each profile's three shapes. One sample stands for a batch of independent ones."""
    found: list[Shapes] = []
    for profile, which in itertools.product(record.profiles or [{}], range(3)):
        shapes = {name: [1, *ends[which][1:]] if is_batched else ends[which] for name, ends in profile.items()}
        found += [] if shapes in found else [shapes]
    return found


def _mixed_output(probe: Probe, record: Manifest, count: int) -> str | None:
    """The first output for which a batch does not give what its samples give alone."""
    samples = probe.feeds({name: [1, *best[1:]] for name, (_, best, _) in record.profiles[0].items()}, count)
    together = probe.run({name: np.concatenate([each[name] for each in samples]) for name in samples[0]})
    alone = [probe.run(each) for each in samples]
    for name, rows in together.items():
        if rows.shape[:1] != (count,) or any(each[name].shape != (1, *rows.shape[1:]) for each in alone):
            return name
        got, wanted = rows.astype(np.float64), np.concatenate([each[name] for each in alone]).astype(np.float64)
        rounding = 1e-4 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        if not np.allclose(got, wanted, rtol=2e-3, atol=rounding, equal_nan=True):
            return name
    return None
