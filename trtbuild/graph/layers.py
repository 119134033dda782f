"""Layers with weights, seen as matrix products whatever their op and layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import NodeProto

from trtbuild.graph import protos
from trtbuild.graph.model import DQ, WEIGHTED_OPS, Graph, Q, attribute, is_custom

CARRIERS = ("Cast", "Identity", "Reshape", "Transpose")  # Q/DQ on their input still counts for their reader.


@dataclass(frozen=True)
class Layer:
    node: NodeProto
    weight_index: int
    shape: tuple[int, ...]  # Of the weight.

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def op(self) -> str:
        return self.node.op_type

    @property
    def weight(self) -> str:
        return self.node.input[self.weight_index]

    @property
    def activation(self) -> str:
        return self.node.input[1 - self.weight_index]

    @cached_property
    def groups(self) -> int:
        return attribute(self.node, "group", 1)

    @cached_property
    def output_axis(self) -> int | None:
        """The weight's axis that counts output channels. None where no one axis does."""
        if self.op == "Conv":
            return 0 if self.weight_index else None
        if self.op == "ConvTranspose":
            return 1 if self.weight_index and self.groups == 1 else None
        if self.op == "Gemm":
            return 1 - attribute(self.node, "transB", 0) if self.weight_index else attribute(self.node, "transA", 0)
        return len(self.shape) - 2 + self.weight_index if len(self.shape) > 1 else None

    @cached_property
    def channel_axis(self) -> int:
        """The activation's axis that the layer sums over."""
        if self.op == "Gemm":
            return 1 - attribute(self.node, "transA", 0) if self.weight_index else attribute(self.node, "transB", 0)
        return (-1 if self.weight_index else -2) if self.op == "MatMul" else 1

    @property
    def axis_from_end(self) -> int:
        """`channel_axis`, as a negative number."""
        return 1 - len(self.shape) if self.op == "Conv" else -1 - (self.channel_axis in (0, -2))

    @property
    def is_matrix(self) -> bool:
        """Whether `as_matrix` describes this layer."""
        return self.output_axis is not None and (self.op == "Conv" or len(self.shape) == 2)

    @property
    def is_product(self) -> bool:
        return not self.op.startswith("Conv")

    @property
    def taps(self) -> int:
        return math.prod(self.shape[2:]) if self.op == "Conv" else 1

    @property
    def outputs(self) -> int:
        return self.shape[self.output_axis or 0]

    @property
    def depth(self) -> int:
        """The products in one output value."""
        return math.prod(self.shape) // self.outputs

    @property
    def channels(self) -> int:
        return self.depth // self.taps * self.groups

    @property
    def is_thin(self) -> bool:
        """Depthwise and very narrow layers are bound by memory, and leave a GPU's INT8 units idle."""
        return self.is_matrix and min(self.channels, self.outputs) // self.groups < 16

    def as_matrix(self, weight: np.ndarray) -> np.ndarray:
        """The weight as [groups, outputs of a group, depth]."""
        return (weight.T if self.output_axis else weight).reshape(self.groups, -1, self.depth)

    def from_matrix(self, matrix: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(matrix[0].T) if self.output_axis else matrix.reshape(self.shape)

    def along_outputs(self, values: np.ndarray) -> np.ndarray:
        """One value for each output channel, shaped to broadcast against the weight."""
        return values.reshape([-1 if axis == self.output_axis else 1 for axis in range(len(self.shape))])

    def along_inputs(self, values: np.ndarray) -> np.ndarray:
        """One value for each input channel, shaped to broadcast against the weight."""
        if self.op != "Conv":
            return values.reshape((-1, 1) if self.output_axis else (1, -1))
        grouped = values.reshape(self.groups, -1, *[1] * (len(self.shape) - 2))
        return grouped if self.groups == 1 else grouped.repeat(self.outputs // self.groups, axis=0)

    def along_channels(self, values: np.ndarray) -> np.ndarray:
        """One value for each input channel, shaped to broadcast against the activation."""
        return values.reshape(-1, *[1] * (-1 - self.axis_from_end))

    def window(self, sizes: Sequence[int]) -> tuple[list[int], list[int], list[int], list[int]]:
        """A convolution's strides, dilations, leading pads and output sizes on an input of spatial `sizes`."""
        rank = len(sizes)
        strides, dilations = (attribute(self.node, key) or [1] * rank for key in ("strides", "dilations"))
        spans = [(kernel - 1) * step + 1 for kernel, step in zip(self.shape[2:], dilations, strict=True)]
        pads, mode = attribute(self.node, "pads") or [0] * 2 * rank, attribute(self.node, "auto_pad", b"")
        before, total = pads[:rank], [pads[axis] + pads[axis + rank] for axis in range(rank)]
        if mode.startswith(b"SAME"):
            total = [max((-(-n // s) - 1) * s + span - n, 0) for n, s, span in zip(sizes, strides, spans, strict=True)]
            before = [(pad + (mode == b"SAME_LOWER")) // 2 for pad in total]
        outputs = [(n + pad - span) // s + 1 for n, pad, span, s in zip(sizes, total, spans, strides, strict=True)]
        return strides, dilations, before, outputs

    @property
    def is_padded(self) -> bool:
        same = attribute(self.node, "auto_pad", b"").startswith(b"SAME") and self.taps > 1
        return same or any(attribute(self.node, "pads", ()))

    def positions(self, shape: Sequence[int]) -> int:
        """How many times the whole weight is applied to an activation of `shape`."""
        if self.op == "Conv" and self.weight_index:
            return shape[0] * math.prod(self.window(shape[2:])[3])
        if self.op.startswith("Conv"):
            return shape[0] * math.prod(shape[2:])
        summed = shape[self.channel_axis] if len(shape) > 1 else shape[0]
        if len(self.shape) <= 2:
            return math.prod(shape) // max(summed, 1)
        repeats = math.prod(np.broadcast_shapes(tuple(shape[:-2]), self.shape[:-2])) // math.prod(self.shape[:-2])
        return repeats * math.prod(shape[-2:]) // max(summed, 1)

    def macs(self, shape: Sequence[int]) -> int:
        return self.positions(shape) * math.prod(self.shape)

    @property
    def has_window(self) -> bool:
        """Whether it reads anything but each position's own channels."""
        strides = attribute(self.node, "strides", ())
        return self.op == "Conv" and (self.taps > 1 or self.is_padded or any(each > 1 for each in strides))

    def patches(self, shape: Sequence[int], chosen: np.ndarray) -> np.ndarray:
        """Where a convolution's taps at the `chosen` positions are in its flat input's first channel; -1 in padding."""
        strides, dilations, before, outputs = self.window(shape[2:])
        batch, *place = np.unravel_index(chosen, (shape[0], *outputs))
        taps = np.unravel_index(np.arange(self.taps), self.shape[2:])
        flat, inside = batch[..., None] * self.channels, np.ones(1, bool)
        for axis, size in enumerate(shape[2:]):
            index = place[axis][..., None] * strides[axis] - before[axis] + taps[axis] * dilations[axis]
            flat, inside = flat * size + index, inside & (index >= 0) & (index < size)
        return np.where(inside, flat, -1)


def origin(graph: Graph, tensor: str, through: Sequence[str]) -> str:
    while tensor in graph.producer and graph.producer[tensor].op_type in through:
        tensor = graph.producer[tensor].input[0]
    return tensor


def is_constant(graph: Graph, tensor: str) -> bool:
    return origin(graph, tensor, (*CARRIERS, Q, DQ)) in graph.weights


def dequantizer(graph: Graph, tensor: str) -> NodeProto | None:
    node = graph.producer.get(origin(graph, tensor, CARRIERS))
    return node if node is not None and node.op_type == DQ else None


def find_layers(graph: Graph, types: protos.Types) -> dict[str, Layer]:
    """Each Conv, ConvTranspose, Gemm and MatMul that has one constant operand. Subgraphs are not visited."""
    layers = {}
    for node in graph.nodes:
        if node.op_type in WEIGHTED_OPS and not is_custom(node):
            constant = [index for index in (0, 1) if is_constant(graph, node.input[index])]
            shape = protos.dims(types[node.input[constant[0]]]) if len(constant) == 1 else None
            if shape and all(shape):
                layers[node.name] = Layer(node, constant[0], tuple(size or 0 for size in shape))
    return layers


def bias_site(graph: Graph, layer: Layer) -> tuple[str, int, float] | None:
    """The constant input that is added to the layer's product, and the factor that a shift of it needs."""
    node = layer.node
    if not layer.weight_index:
        return None
    if layer.op != "MatMul":
        bias, beta = [*node.input, ""][2], attribute(node, "beta", 1.0)
        can_shift = beta and (not bias or bias in graph.weights)
        return (node.name, 2, attribute(node, "alpha", 1.0) / beta) if can_shift else None
    reader = graph.only_consumer(node.output[0])
    if reader is None or reader.op_type != "Add":
        return None
    return next(((reader.name, index, 1.0) for index, name in enumerate(reader.input) if name in graph.weights), None)
