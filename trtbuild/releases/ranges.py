"""Which ranges differ between two sides, and how much each of them harms its tensor."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from trtbuild.graph.executor import Executor, Values
from trtbuild.graph.layers import origin
from trtbuild.graph.model import DQ, Graph, Q
from trtbuild.graph.plugins.custom_ops import Reference
from trtbuild.graph.simulate import float_twin
from trtbuild.records.diff import RangeChange
from trtbuild.records.interface import Feed
from trtbuild.validation.comparison import decibels

Readers = dict[str, list[str]]  # By tensor.
_LEAST_MOVE = 0.005


def readers_in(typed: Graph, scales: Mapping[str, float]) -> Readers:
    """The tensors that are quantized, by the names that they have in `scales`."""

    def reading(tensor: str) -> list[str]:
        nodes = typed.consumers[tensor]
        return [name for n in nodes for name in (reading(n.output[0]) if n.op_type in (DQ, "Cast") else [n.name])]

    found: Readers = defaultdict(list)
    for node in typed.nodes:
        if node.op_type == Q:
            tensor = node.input[0] if node.input[0] in scales else origin(typed, node.input[0], ("Cast",))
            found[tensor] += reading(node.output[0])
    return {tensor: list(dict.fromkeys(names)) for tensor, names in found.items() if tensor in scales}


def harm(
    typed: Graph, scales: Mapping[str, float], feeds: Sequence[Feed], references: Mapping[str, Reference]
) -> dict[str, float]:
    """The SQNR of each quantized tensor in an otherwise float graph, so that none is blamed for another's error."""
    twin, sums = float_twin(typed), defaultdict[str, np.ndarray](lambda: np.zeros(2))
    known = {*twin.producer, *(each.name for each in twin.inputs)}

    def observe(values: Values) -> None:
        for name, value in values.items():
            step = np.float32(scales[name])
            error = np.rint(value / step).clip(-128, 127) * step - value
            sums[name] += (value.var(), np.square(error).mean()) if value.size else 0

    executor = Executor(twin.with_(outputs=[]), references, known.intersection(readers_in(typed, scales)))
    with np.errstate(all="ignore"):
        for feed in feeds:
            executor.run(feed, observe)
    return {name: round(decibels(*each), 1) for name, each in sums.items()}


def changed(
    scales: Sequence[Mapping[str, float]], readers: Sequence[Readers | None], harms: Sequence[Mapping[str, float]]
) -> list[RangeChange]:
    """Each argument is A's and B's. Where neither graph is at hand, all tensors with a scale are taken as quantized."""
    layers = {**(readers[0] or {}), **(readers[1] or {})}
    used = [
        set(own if own is not None else layers if any(readers) else each)
        for own, each in zip(readers, scales, strict=True)
    ]
    found = []
    for name in {**scales[0], **scales[1]}:
        a, b = (
            127 * each[name] if name in own and name in each else None for own, each in zip(used, scales, strict=True)
        )
        if (a is None) != (b is None) or (a and b and abs(math.log(b / a)) > _LEAST_MOVE):
            found.append(RangeChange(name, layers.get(name, []), a, b, harms[0].get(name), harms[1].get(name)))

    def added_noise(each: RangeChange) -> float:
        before, after = (0.0 if db is None else 10 ** (-db / 10) for db in (each.sqnr_a_db, each.sqnr_b_db))
        return after - before

    def move(each: RangeChange) -> float:
        return abs(math.log(each.b / each.a)) if each.a and each.b else 0.0 if each.b else -1.0

    return sorted(found, key=added_noise if harms[1] and (harms[0] or not used[0]) else move, reverse=True)
