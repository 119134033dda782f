"""Refusing samples whose shapes the engine would not take, or whose axes would be taken for others."""

import re
from collections.abc import Iterator, Mapping, Sequence

from trtbuild.data.samples import Sample, SampleSet
from trtbuild.graph.model import attribute
from trtbuild.graph.network import Network
from trtbuild.recipe.schema import Profile
from trtbuild.records.interface import Port
from trtbuild.support.errors import InputError

_RECURRENT = ("GRU", "LSTM", "RNN")
_KEEPING_AXES = frozenset(
    {"Add", "Cast", "Clip", "Concat", "Div", "Dropout", "Erf", "Gelu", "Identity", "LayerNormalization", "LeakyRelu",
     "MatMul", "Mul", "Relu", "Sigmoid", "Sub", "Tanh"}
)  # fmt: skip


def _is_batch(dim: int | str) -> bool:
    return re.fullmatch(r"[nb]|.*batch.*", str(dim), re.IGNORECASE) is not None


def time_first(network: Network, ports: Sequence[Port]) -> set[str]:
    """The inputs whose batch is their second axis: by its name, or because a recurrent layer steps along the first."""
    graph, reached = network.graph, set[str]()
    waiting = [node.input[0] for node in graph.nodes if node.op_type in _RECURRENT and not attribute(node, "layout")]
    while waiting:
        if (name := waiting.pop()) not in reached and (node := graph.producer.get(name)):
            is_lookup = node.op_type == "Gather" and node.input[0] in graph.weights
            waiting += node.input if is_lookup or node.op_type in _KEEPING_AXES else ()
        reached.add(name)
    shaped = [(port.name, port.shape) for port in ports if port.shape and len(port.shape) > 1]
    by_name = {name for name, (first, second, *_) in shaped if "batch" in str(second).lower() and not _is_batch(first)}
    return by_name | {name for name, _ in shaped if name in reached}


def require_fit(
    network: Network, inputs: Sequence[Port], samples: SampleSet, profiles: Sequence[Mapping[str, Profile]]
) -> None:
    assert samples.feeder is not None
    feeder, record = samples.feeder, samples.samples[0].records[0]
    timed = time_first(network, feeder.ports)
    for port in (port for port in feeder.ports if port.name in timed):
        stored = feeder.stored_shape(record, port)
        if stored and len(stored) < len(port.shape or ()) and stored[0] > 1:
            raise InputError(
                f"The input {port.name!r} is {port}, with time first and the batch second, and {record.where} has the "
                f"shape {list(stored)}, with no batch axis. Save each sample as {[stored[0], 1, *stored[1:]]}."
            )
    if not profiles:
        return
    ports = [port for port in inputs if port.name in profiles[0]]
    is_resized = all(feeder.recipe.input(port.name).image for port in ports) and feeder.source.folder
    outside = [
        (sample, faults[0])
        for sample in samples.samples[: 1 if is_resized else None]
        if all(faults := [next(_misfits(sample, ports, profile, timed), None) for profile in profiles])
    ]
    if outside:
        raise InputError(
            f"{len(outside)} of {len(samples)} samples are outside the engine's shape profile, so it would not take "
            f"them. In {outside[0][0].where}, {outside[0][1]}. Widen that range, or give samples that fit it."
        )


def _misfits(sample: Sample, ports: Sequence[Port], profile: Mapping[str, Profile], timed: set[str]) -> Iterator[str]:
    feed = sample.load()
    for port in ports:
        shape, span = feed[port.name].shape, profile[port.name]
        batch_axis = int(port.name in timed)
        for axis, (size, low, high) in enumerate(zip(shape, span.min, span.max, strict=False)):
            is_batch = axis == batch_axis and (size == 1 or _is_batch(port.shape[axis] if port.shape else ""))
            if not (is_batch or low <= size <= high):  # Samples can be put into batches of any size.
                yield f"{port.name!r} is {list(shape)}, and inputs.{port.name}.shape runs from {span.min} to {span.max}"
