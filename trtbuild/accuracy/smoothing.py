"""Channel smoothing: evening out a tensor's channels so that one INT8 scale suits them all.

Dividing a channel by s and multiplying the weights that read it by s changes nothing in float. Where the division can
be folded into the layers that make the tensor it costs nothing; elsewhere it takes one Mul before the Q.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from trtbuild import parallel
from trtbuild.calibration.statistics import Channels
from trtbuild.graph import protos, weights
from trtbuild.graph.layers import Layer
from trtbuild.graph.model import attribute
from trtbuild.graph.network import Network
from trtbuild.plan import Rescale

# s = activation peak ** a / weight peak ** b, for each (a, b).
STRENGTHS = (
    (0, 0),
    (0.25, 0),
    (0.5, 0),
    (0.65, 0),
    (0.8, 0),
    (1, 0),
    (0.5, 0.5),
    (0.65, 0.35),
    (0.8, 0.2),
    (0.5, 0.25),
)
WEIGHT_NOISE_LEFT = 0.4  # The share of nearest rounding's error that error-compensating rounding leaves.
LEAST_GAIN_FOR_MUL = 1.26  # 1 dB.
UNSEEN_CLIPPING = 32.0  # How many values an unseen sample is taken to clip, where it reaches past a channel's range.
QUIET_FLOOR = 0.25  # Of the median channel's peak.
_WEIGHT_ROWS = 128  # Output channels sampled to estimate weight noise.

# f(x / s) = f(x) / s for each channel of their first input.
_ELEMENTWISE = ("Identity", "LeakyRelu", "PRelu", "Relu")
_SPATIAL = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")


@dataclass(frozen=True)
class Smoothing:
    rescales: list[Rescale] = field(default_factory=list)
    multipliers: dict[str, np.ndarray] = field(default_factory=dict)  # Tensor to 1 / s, shaped to broadcast.


@dataclass
class _Family:
    """Tensors that must share one s, and the constants that take it up."""

    tensors: list[str]
    readers: list[Layer] = field(default_factory=list)
    makers: list[tuple[str, int, tuple[int, ...]]] = field(default_factory=list)  # Node, input, shape of 1 / s.


def smooth(
    network: Network, channels: Mapping[str, Channels], quantized: Collection[str], fixed: Collection[str], workers: int
) -> Smoothing:
    """Smooth the inputs of the `quantized` layers. Tensors of `fixed` have a given range, and keep their values."""
    layers = [each for each in network.layers.values() if each.name in quantized and each.is_matrix]
    families, seen = [], set(fixed)
    for layer in layers:
        if layer.activation not in seen and layer.activation in channels and layer.channels > 1:
            family = _family(network, layer, fixed)
            readers = [each for each in layers_reading(network, layer.activation) if each.name in quantized]
            if family or all(_same_channels(layer, each) for each in readers):
                families.append(family or _Family([layer.activation], readers))
            seen.update(family.tensors if family else [layer.activation])

    def choose(family: _Family) -> tuple[np.ndarray, float]:
        readers = [each for each in family.readers if each.name in quantized and each.activation in channels]
        return _best_factors(
            [_Reader(each, network.graph.array(each.weight), channels[each.activation]) for each in readers]
        )

    result = Smoothing()
    for family, (factors, gain) in zip(families, parallel.ordered_map(choose, families, workers), strict=True):
        if family.makers and gain > 1.02:
            result.rescales.extend(
                Rescale(node, index, (1 / factors).reshape(shape)) for node, index, shape in family.makers
            )
            result.rescales.extend(
                Rescale(each.name, each.weight_index, each.along_inputs(factors)) for each in family.readers
            )
        elif not family.makers and gain > LEAST_GAIN_FOR_MUL:
            result.multipliers[family.tensors[0]] = family.readers[0].along_channels(1 / factors)
    return result


def layers_reading(network: Network, tensor: str) -> list[Layer]:
    found = (network.layers.get(node.name) for node in network.graph.consumers[tensor])
    return [layer for layer in found if layer and layer.is_matrix and layer.activation == tensor]


def _same_channels(one: Layer, other: Layer) -> bool:
    return one.channels == other.channels and _trailing(one) == _trailing(other)


def _trailing(layer: Layer) -> int:
    """How many axes follow the channels in the layer's input."""
    return layer.along_channels(np.empty(1)).ndim - 1


def _family(network: Network, start: Layer, fixed: Collection[str]) -> _Family | None:
    """Follow the layer's input through ops that commute with scaling. None if it reaches one that does not."""
    graph, family = network.graph, _Family([])
    waiting, placed = [(start.activation, _trailing(start))], dict[str, int]()
    while waiting:
        tensor, trailing = waiting.pop()
        if tensor in placed:
            if placed[tensor] != trailing:
                return None
            continue
        placed[tensor] = trailing
        shape = protos.dims(network.types[tensor])
        has_channels = not shape or (len(shape) > trailing and shape[-1 - trailing] in (None, start.channels))
        if tensor in graph.exposed or tensor in fixed or tensor not in graph.producer or not has_channels:
            return None
        if (sources := _fold_into(network, graph.producer[tensor], trailing, start.channels, family)) is None:
            return None
        waiting += sources
        for node in graph.consumers[tensor]:
            layer = network.layers.get(node.name)
            if layer and layer.is_matrix and layer.activation == tensor and layer.weight in graph.weights:
                if (_trailing(layer), layer.channels) != (trailing, start.channels) or tensor in node.input[2:]:
                    return None
                family.readers.append(layer)
            elif node.op_type != "Shape":
                after = 0 if node.op_type == "Flatten" else trailing
                if (tensor, trailing) not in (_commuting_inputs(network, node, after) or ()):
                    return None
                waiting.append((node.output[0], after))
    family.tensors = list(placed)
    return family


def _commuting_inputs(network: Network, node: NodeProto, trailing: int) -> list[tuple[str, int]] | None:
    """The inputs to scale so that the node's output is scaled, each with the axes that follow its channels."""
    op, shape = node.op_type, protos.dims(network.types[node.input[0]]) if node.input else None
    is_second_axis = shape is not None and len(shape) == trailing + 2
    if len(node.output) > 1 or node.domain:
        return None
    if op in _ELEMENTWISE or (op in _SPATIAL and is_second_axis):
        return [(node.input[0], trailing)]
    if op == "Add" and len(network.activation_inputs(node)) == 2:
        return [(name, trailing) for name in node.input]
    if op == "Flatten" and attribute(node, "axis", 1) == 1 and not trailing and shape and set(shape[2:]) <= {1}:
        return [(node.input[0], len(shape) - 2)]
    return None


def _fold_into(
    network: Network, node: NodeProto, trailing: int, width: int, family: _Family
) -> list[tuple[str, int]] | None:
    """Record how `node` divides its output's channels. Returns the inputs that must be divided too, or None."""
    graph, op = network.graph, node.op_type
    constants = [index for index, name in enumerate(node.input) if name in graph.weights]
    broadcast = (width, *[1] * trailing)
    if layer := network.layers.get(node.name):
        has_constant_bias = len(node.input) < 3 or not node.input[2] or 2 in constants
        if not (layer.is_matrix and layer.weight_index in constants and layer.weight_index and has_constant_bias):
            return None
        if (layer.outputs, len(layer.shape) - 2) != (width, trailing):
            return None
        family.makers.append((node.name, 1, layer.along_outputs(np.empty(width)).shape))
        family.makers += [(node.name, 2, (width,))] * (2 in constants)
        return []
    if op in ("BatchNormalization", "InstanceNormalization", "LayerNormalization"):
        rank = len(protos.dims(network.types[node.input[0]]) or ())
        is_last = attribute(node, "axis", -1) in (-1, rank - 1) and not trailing
        affine = [index for index in (1, 2) if index < len(node.input) and node.input[index]]
        if not (is_last if op == "LayerNormalization" else rank == trailing + 2) or not set(affine) <= set(constants):
            return None
        family.makers += [(node.name, index, (width,)) for index in affine]
        return []
    if op in ("Add", "Mul", "Sub") and len(constants) == 1:
        family.makers.append((node.name, constants[0], broadcast))
        return [] if op == "Mul" else [(node.input[1 - constants[0]], trailing)]
    return _commuting_inputs(network, node, trailing)


class _Reader:
    """A model of one layer's quantization noise, relative to its signal, as a function of s."""

    def __init__(self, layer: Layer, weight: np.ndarray, seen: Channels) -> None:
        self.layer, self.seen = layer, seen
        by_channel = layer.as_matrix(weight).reshape(layer.groups, -1, layer.channels // layer.groups, layer.taps)
        self.energy = np.einsum("goct,goct->gc", by_channel, by_channel).reshape(-1).astype(np.float64)
        sampled = by_channel[:, :: max(by_channel.shape[1] // _WEIGHT_ROWS, 1)]
        self.peaks = weights.largest_magnitude(sampled, (3,))
        self.rows_sampled = sampled.shape[1] / by_channel.shape[1]
        self.power = seen.squares / max(seen.count, 1)
        self.signal = max(float(self.energy @ self.power), 1e-300)

    def noise(self, factors: np.ndarray, unseen_factors: np.ndarray) -> float:
        """`unseen_factors` come from the same rule without each channel's largest sample, which stands for new data."""
        seen, groups = self.seen, self.layer.groups
        step = (seen.peaks / factors).max() / 127 * factors
        rounding = np.minimum(step**2 / 12, self.power)
        reach = (seen.runners_up / unseen_factors).max() * unseen_factors
        clipping = np.maximum(seen.peaks - reach, 0) ** 2 * UNSEEN_CLIPPING / max(seen.count, 1)
        weight_steps = (self.peaks * factors.reshape(groups, 1, -1)).max(axis=2).astype(np.float64) / 127
        input_power = (self.power / factors**2).reshape(groups, -1).sum(axis=1) * self.layer.taps
        weight_noise = (weight_steps**2).sum(axis=1) @ input_power / 12 / self.rows_sampled
        return float(self.energy @ (rounding + clipping) + WEIGHT_NOISE_LEFT * weight_noise) / self.signal


def _best_factors(readers: Sequence[_Reader]) -> tuple[np.ndarray, float]:
    """The s with the least noise over `readers`, and the factor by which it lowers the noise."""

    def envelope(rows: list[np.ndarray]) -> np.ndarray:
        joint = np.max([row / max(row.max(), 1e-30) for row in rows], axis=0).astype(np.float64)
        # A channel that was dead or nearly so in calibration may wake up later, and must not be blown up.
        return np.maximum(joint, np.median(joint[joint > 0]) * QUIET_FLOOR) if joint.any() else joint + 1

    peaks, runners_up = envelope([r.seen.peaks for r in readers]), envelope([r.seen.runners_up for r in readers])
    weight_peaks = envelope([reader.peaks.max(axis=1).reshape(-1) for reader in readers])
    options = [(peaks**a / weight_peaks**b, runners_up**a / weight_peaks**b) for a, b in STRENGTHS]
    noises = [sum(reader.noise(*option) for reader in readers) for option in options]
    best = options[int(np.argmin(noises))][0]
    return (best / np.median(best)).astype(np.float32), noises[0] / max(min(noises), 1e-300)
