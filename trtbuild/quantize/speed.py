"""A plan's estimated time beside that of its FP16 twin."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from trtbuild.formats import FORMATS, FP8, FP16
from trtbuild.graph.layers import dequantizer
from trtbuild.graph.network import Network
from trtbuild.graph.simulate import float_twin
from trtbuild.quantize import rates, sizes
from trtbuild.quantize.cost_model import Costs
from trtbuild.quantize.plan import Choice, Plan, Timing
from trtbuild.quantize.regions import Regions

# The time to read and widen INT4 weights over that to read them in FP16, as TensorRT-RTX 1.6 did it on an H200.
_READING_4_BITS = 0.82


def costs_for(network: Network, timing: Timing, seen: Mapping[str, list[int]]) -> Costs:
    return Costs(Regions(network), sizes.shapes_at(network, timing.shapes, seen), rates.card_for(timing.capability)[1])


def ratios(network: Network, plan: Plan, timing: Timing, seen: Mapping[str, list[int]]) -> tuple[float, float]:
    """In full TensorRT and in TensorRT-RTX."""
    graph = network.graph
    plain = Network(float_twin(graph), network.plugins) if network.carries_qdq else network
    costs = costs_for(plain, timing, seen)
    given = {node.name: np.True_ for node in graph.nodes if any(dequantizer(graph, name) for name in node.input)}
    half = max(float(costs.time({}, {})), 1e-9)
    in_float = replace(plan, layers=plan.layers | {n: Choice(FP16.name, "") for n in plan.blocks})
    saved = sum(_saved(costs, name, weight_bits(plan, name)) for name in plan.blocks)
    full, rtx = (each.of(in_float, given) - saved for each in (costs, replace(costs, fuses_pairs=False)))
    return full / half, rtx / half


def weight_bits(plan: Plan, layer: str) -> float:
    form = plan.layers[layer].format
    if not (blocks := plan.blocks.get(layer)):
        return 8 * np.dtype(form.dtype).itemsize
    scale = FP8 if form.has_block_inputs else FORMATS[blocks.floating]
    return (4 + 8 * np.dtype(scale.dtype).itemsize / blocks.size) * (1 + blocks.is_doubled)


def _saved(costs: Costs, layer: str, bits: float) -> float:
    """Of the layer's time in FP16, by reading a weight in blocks. Arithmetic is taken to be no faster."""
    time = costs.half_time(layer) - costs.rates.launch
    reading = 2 * math.prod(costs.regions.network.layers[layer].shape) / 1e6 * costs.rates.megabyte
    return max(time, 0) - math.sqrt(max(time**2 + reading**2 * ((_READING_4_BITS * bits / 4.125) ** 2 - 1), 0))
