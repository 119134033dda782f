"""The arithmetic of weights. It is elementwise IEEE float32, so every machine gets the same bits."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from trtbuild.calibration.table import SMOOTHED
from trtbuild.formats import NumberFormat
from trtbuild.graph.layers import Layer
from trtbuild.graph.model import Derived, Graph, Weight, edited
from trtbuild.graph.names import Namer
from trtbuild.quantize.plan import Multiplier, Rescale

LEAST_SCALE = np.float32(1e-12)  # For dead channels. The product of two is still a normal float32.


def largest_magnitude(values: np.ndarray, axes: tuple[int, ...] | None = None) -> np.ndarray:
    return np.maximum(values.max(axis=axes), -values.min(axis=axes))


def channel_scales(layer: Layer, weight: np.ndarray, form: NumberFormat) -> np.ndarray:
    """One scale for each output channel, or one in all where the layer has no such axis."""
    others = tuple(axis for axis in range(weight.ndim) if axis != layer.output_axis)
    return np.asarray(np.maximum(largest_magnitude(weight, others) / np.float32(form.largest_code), LEAST_SCALE))


def suits_one_scale(scales: np.ndarray) -> bool:
    """Whether the largest of a weight's `scales` leaves nine in ten of its channels four bits."""
    return bool(scales.max() <= 16 * np.quantile(scales, 0.1))


def nearest_codes(layer: Layer, weight: np.ndarray, scales: np.ndarray, form: NumberFormat) -> np.ndarray:
    """`scales` are one in all, one for each output channel, or, with the weight's two axes, one for each block."""
    if scales.ndim < 2:
        return rounded(weight / layer.along_outputs(scales), form)
    axis = int(not layer.output_axis)
    return rounded(weight / scales.repeat(layer.depth // scales.shape[axis], axis), form)


def rounded(steps: np.ndarray, form: NumberFormat) -> np.ndarray:
    """It uses up `steps`."""
    if form.is_integer:
        np.rint(steps, out=steps)
    return steps.clip(form.least_code, form.largest_code, out=steps).astype(form.dtype)


def stored(codes: np.ndarray) -> np.ndarray:
    """As a plan holds codes, in INT8: integers by their values, and floats by their bits."""
    return codes.astype(np.int8, copy=False) if codes.dtype.name.startswith("int") else codes.view(np.int8)


def from_stored(codes: np.ndarray, form: NumberFormat) -> np.ndarray:
    return codes.astype(form.dtype, copy=False) if form.is_integer else codes.view(form.dtype)


def multiplied(graph: Graph, layer: Layer, multiplier: Multiplier | None) -> np.ndarray:
    """The layer's weight for an input that has been through `multiplier`."""
    weight = graph.array(layer.weight)
    return weight if multiplier is None else weight / layer.along_inputs(multiplier.factors.reshape(-1))


def rescaled(graph: Graph, rescales: Sequence[Rescale]) -> Graph:
    """Apply folded smoothing. Each changed weight is a new one, so other readers of the old are not affected."""
    if not rescales:
        return graph
    factors: dict[str, dict[int, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    for rescale in rescales:
        factors[rescale.node][rescale.index].append(rescale.factors)
    namer, weights, nodes = Namer.of(graph), dict(graph.weights), []
    for node in graph.nodes:
        if node.name in factors:
            node = edited(node)
            for index, each in sorted(factors[node.name].items()):
                old = node.input[index]
                shared = f"/{node.name}" if len(graph.consumers[old]) > 1 else ""
                node.input[index] = namer(old + shared + SMOOTHED)
                weights[node.input[index]] = _product(graph.weights[old], each)
        nodes.append(node)
    return graph.with_(weights=weights).keeping(nodes)


def _product(weight: Weight, factors: list[np.ndarray]) -> Derived:
    def compute() -> np.ndarray:
        result = np.asarray(weight)
        for factor in factors:
            result = result * factor
        return result

    return Derived(np.broadcast_shapes(weight.shape, *(factor.shape for factor in factors)), weight.dtype, compute)
