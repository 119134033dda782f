"""Which inputs of a node get Q/DQ pairs if it is quantized.

Outputs get none: TensorRT moves the next layer's Q up into the kernel that made the tensor.
"""

from onnx import NodeProto, TensorProto

from trtbuild.formats import FORMATS, FP8, INT8
from trtbuild.graph.layers import dequantizer
from trtbuild.graph.model import is_custom
from trtbuild.graph.network import Network
from trtbuild.quantize import blocks

BLOCKS_NEED = "4 bits need a MatMul or Gemm with a weight, whose inputs are a multiple of 32 (16 for NVFP4)."
# Ops without weights that TensorRT can run quantized, where an override asks for it.
_OPTIONAL_OPS = ("Add", "AveragePool", "GlobalAveragePool", "MatMul", "Gemm", "MaxPool", "Mul")


def source_precision(network: Network, node: NodeProto) -> str | None:
    """The precision that the source's own Q/DQ give a node, where they cover both its operands."""
    sources = [dequantizer(network.graph, name) for name in node.input[:2]]
    if len(sources) < 2 or any(source is None for source in sources):
        return None
    assert sources[0] is not None
    stored = network.types[sources[0].input[0]].tensor_type.elem_type
    return (FP8 if "FLOAT8" in TensorProto.DataType.Name(stored) else INT8).name


def can_quantize(network: Network, node: NodeProto, precision: str) -> bool:
    if not (form := FORMATS[precision]).block:
        return bool(quantizable_inputs(network, node, precision))
    layer = network.layers.get(node.name)
    return bool(layer and blocks.block_size(layer, form, form.block) and quantizable_inputs(network, node, precision))


def quantizable_inputs(network: Network, node: NodeProto, precision: str) -> list[int]:
    """The inputs that get a pair if `node` is quantized. Empty where it cannot be."""
    inputs = network.activation_inputs(node)
    if node.name in network.unrunnable or any(dequantizer(network.graph, name) for name in node.input):
        return []
    if is_custom(node):
        return inputs if precision == INT8.name and network.plugins[node.op_type].int8 else []
    if layer := network.layers.get(node.name):
        usable = layer.weight in network.graph.weights and layer.weight in network.floats and len(layer.shape) > 1
        return [1 - layer.weight_index] if usable and (layer.weight_index or not layer.op.startswith("Conv")) else []
    if node.name in network.skips and precision == INT8.name:
        return [network.skips[node.name][1]]
    has_constant = len(inputs) < len(node.input[:2])
    return inputs[:2] if node.op_type in _OPTIONAL_OPS and not has_constant else []


def default_inputs(network: Network, precision: str) -> dict[str, list[int]]:
    """The layers and plugins that `precision.default` quantizes, with their inputs that get a pair."""
    chosen: dict[str, list[int]] = {}
    for node in () if network.carries_qdq else network.graph.nodes:
        layer = network.layers.get(node.name)
        # The output channels of a grouped ConvTranspose share scales, which some TensorRT versions refuse.
        wanted = layer.output_axis is not None if layer else is_custom(node)
        if wanted and (inputs := quantizable_inputs(network, node, precision)):
            chosen[node.name] = inputs
    return chosen
