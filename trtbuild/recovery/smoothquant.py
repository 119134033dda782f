"""Channel smoothing: evening out a tensor's channels so that one INT8 scale suits them all.

Dividing a channel by s and multiplying the weights that read it by s changes nothing in float. Where the division can
be folded into the layers that make the tensor it costs nothing; elsewhere it takes one Mul before the Q. An Add
beside that Mul can also centre a tensor that is mostly positive, as after GELU or SiLU, which halves its steps.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from trtbuild.calibration.results import Needs
from trtbuild.calibration.statistics import PASSING, Channels
from trtbuild.graph import protos
from trtbuild.graph.layers import Layer, bias_site
from trtbuild.graph.model import attribute
from trtbuild.graph.network import Network
from trtbuild.quantize.plan import Multiplier, Rescale
from trtbuild.recovery import noise
from trtbuild.support import parallel

LEAST_GAIN_FOR_NODE = 1.26  # 1 dB, for each node that is added.

# f(x / s) = f(x) / s for each channel of their first input.
_ELEMENTWISE = ("Identity", "LeakyRelu", "PRelu", "Relu")
_SPATIAL = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")


@dataclass(frozen=True)
class Smoothing:
    rescales: list[Rescale] = field(default_factory=list)
    multipliers: dict[str, Multiplier] = field(default_factory=dict)
    gains: dict[str, float] = field(default_factory=dict)  # Of each multiplier: how many times less noise it leaves.
    folded: dict[str, Multiplier] = field(default_factory=dict)  # What `rescales` do to each tensor.


@dataclass
class Family:
    """Tensors that must share one s, and the constants that take it up."""

    axes: dict[str, int]  # Each tensor, with the axis of its channels, counted from the end.
    readers: list[Layer] = field(default_factory=list)
    makers: list[tuple[str, int, tuple[int, ...]]] = field(default_factory=list)  # Node, input, shape of 1 / s.


def find_families(network: Network, needs: Needs) -> list[Family]:
    """Of the INT8 layers' inputs. Tensors that have a given range keep their values."""
    quantized, fixed, watch = set(needs.int8_layers), set(needs.fixed), needs.watch
    layers = [each for each in network.layers.values() if each.name in quantized and each.is_matrix]
    families, seen, met = [], set(fixed), set[tuple[str, int, int]]()
    for layer in layers:
        if (tensor := layer.activation) in seen or watch.histograms.get(tensor) is None or layer.channels == 1:
            continue
        family, readers = _family(network, layer, fixed, met), layers_reading(network, tensor)
        seen.update(family.axes if family else [tensor])
        if family:
            family.axes |= {n + PASSING: axis for n, axis in family.axes.items() if n + PASSING in watch.histograms}
            families.append(family)
        elif all(_same_channels(layer, each) for each in readers):  # One axis is measured.
            families.append(Family({tensor: layer.axis_from_end}, [e for e in readers if e.name in quantized]))
    return families


def smooth(
    network: Network,
    families: Sequence[Family],
    channels: Mapping[str, Channels],
    quantized: Collection[str],
    unsigned: Collection[str],
    workers: int,
) -> Smoothing:
    """Choose each family's factors for its `quantized` layers."""

    def choose(family: Family) -> Smoothing:
        measured = (each for each in family.readers if each.name in quantized and each.activation in channels)
        readers = [
            noise.Reader(each, network.graph.array(each.weight), channels[each.activation], each.activation in unsigned)
            for each in measured
        ]
        if not family.makers:
            return _multiplied(network, family, readers)
        # A skip's noise stays in the residual stream, where every later reader meets it.
        passing = [channels[name + PASSING] for name in family.axes if name + PASSING in channels]
        passing = [seen for seen in passing if len(seen.peaks) == family.readers[0].channels]
        return _folded(family, readers + [reader.through_skip(seen) for seen in passing for reader in readers])

    result = Smoothing()
    for each in parallel.ordered_map(choose, families, workers):
        result.rescales.extend(each.rescales)
        result.multipliers.update(each.multipliers)
        result.gains.update(each.gains)
        result.folded.update(each.folded)
    return result


def _folded(family: Family, readers: list[noise.Reader]) -> Smoothing:
    factors, gain = noise.best_factors(readers, centred=False)
    if gain < 1.02:
        return Smoothing()
    divided = [Rescale(node, index, (1 / factors).reshape(shape)) for node, index, shape in family.makers]
    multiplied = [Rescale(each.name, each.weight_index, each.along_inputs(factors)) for each in family.readers]
    return Smoothing(divided + multiplied, folded=dict.fromkeys(family.axes, Multiplier(1 / factors)))


def _multiplied(network: Network, family: Family, readers: list[noise.Reader]) -> Smoothing:
    factors, gain = noise.best_factors(readers, centred=False)
    shaped, tensor = family.readers[0].along_channels, family.readers[0].activation
    if all(_can_take_offset(network, each) for each in family.readers):
        centred, more = noise.best_factors(readers, centred=True)
        if more > max(gain, LEAST_GAIN_FOR_NODE) * LEAST_GAIN_FOR_NODE:
            offsets = -readers[0].centres.astype(np.float32) / centred
            return Smoothing([], {tensor: Multiplier(shaped(1 / centred), shaped(offsets))}, {tensor: more})
    if gain > LEAST_GAIN_FOR_NODE:
        return Smoothing([], {tensor: Multiplier(shaped(1 / factors))}, {tensor: gain})
    return Smoothing()


def _can_take_offset(network: Network, layer: Layer) -> bool:
    """Its bias takes the offset back out. Zero padding must then come first, which only the first layer can afford."""
    if not bias_site(network.graph, layer):
        return False
    is_first = (
        layer is next(iter(network.layers.values())) and network.graph.only_consumer(layer.activation) is not None
    )
    return not layer.is_padded or (is_first and attribute(layer.node, "pads") is not None)


def layers_reading(network: Network, tensor: str) -> list[Layer]:
    found = (network.layers.get(node.name) for node in network.graph.consumers[tensor])
    return [layer for layer in found if layer and layer.is_matrix and layer.activation == tensor]


def _same_channels(one: Layer, other: Layer) -> bool:
    return one.channels == other.channels and _trailing(one) == _trailing(other)


def _trailing(layer: Layer) -> int:
    """How many axes follow the channels in the layer's input."""
    return -1 - layer.axis_from_end


def _family(network: Network, start: Layer, fixed: Collection[str], met: set[tuple[str, int, int]]) -> Family | None:
    """Follow the layer's input through ops that commute with scaling. None if it reaches one that does not.

    `met` gathers the tensors of all walks. One that is met again made no family, and a long stream is walked once.
    """
    graph, family = network.graph, Family({})
    waiting, placed = [(start.activation, _trailing(start))], dict[str, int]()
    while waiting:
        tensor, trailing = waiting.pop()
        if tensor in placed:
            if placed[tensor] != trailing:
                return None
            continue
        if (tensor, trailing, start.channels) in met:
            return None
        met.add((tensor, trailing, start.channels))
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
            elif node.op_type in ("Add", "Sub") and any(name in graph.weights for name in node.input):
                waiting.append((node.output[0], trailing))  # Its constant is scaled too.
            elif node.op_type != "Shape":
                after = 0 if node.op_type == "Flatten" else trailing
                if (tensor, trailing) not in (_commuting_inputs(network, node, after) or ()):
                    return None
                waiting.append((node.output[0], after))
    family.axes = {name: -1 - trailing for name, trailing in placed.items()}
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
    network: Network, node: NodeProto, trailing: int, width: int, family: Family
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
        family.makers += [(node.name, 2, (width,))] if 2 in constants else []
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
