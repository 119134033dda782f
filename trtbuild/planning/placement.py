"""Where Q/DQ pairs go so that TensorRT can fuse them.

They go on the inputs of layers with weights, and on the skip input of a residual Add. Outputs get none: TensorRT
moves the next layer's Q up through activations, pooling and Concat, into the layer that made the tensor.
"""

from collections.abc import Collection

from onnx import NodeProto, TensorProto

from trtbuild.graph import protos
from trtbuild.graph.layers import dequantizer
from trtbuild.graph.model import is_custom
from trtbuild.graph.network import Network

# Ops without weights that TensorRT can run quantized, where an override asks for it.
_OPTIONAL_OPS = ("Add", "AveragePool", "GlobalAveragePool", "MatMul", "Gemm", "MaxPool", "Mul")


def source_precision(network: Network, node: NodeProto) -> str | None:
    """The precision that the source's own Q/DQ give a node, where they cover both its operands."""
    sources = [dequantizer(network.graph, name) for name in node.input[:2]]
    if len(sources) < 2 or any(source is None for source in sources):
        return None
    assert sources[0] is not None
    stored = network.types[sources[0].input[0]].tensor_type.elem_type
    return "fp8" if "FLOAT8" in TensorProto.DataType.Name(stored) else "int8"


def quantizable_inputs(network: Network, node: NodeProto, precision: str) -> list[int]:
    """The inputs that get a pair if `node` is quantized. Empty where it cannot be."""
    inputs = network.activation_inputs(node)
    if node.name in network.unrunnable or any(dequantizer(network.graph, name) for name in node.input):
        return []
    if is_custom(node):
        return inputs if precision == "int8" and network.plugins[node.op_type].int8 else []
    if layer := network.layers.get(node.name):
        usable = layer.weight in network.graph.weights and layer.weight in network.floats and len(layer.shape) > 1
        return [1 - layer.weight_index] if usable and (layer.weight_index or not layer.op.startswith("Conv")) else []
    if (residual := skip_connection(network, node, network.layers)) and precision == "int8":
        return [residual[1]]
    has_constant = len(inputs) < len(node.input[:2])
    return inputs[:2] if node.op_type in _OPTIONAL_OPS and not has_constant else []


def skip_connection(network: Network, node: NodeProto, convolutions: Collection[str]) -> tuple[str, int] | None:
    """For an Add that TensorRT can fuse into one of `convolutions`: that layer, and the index of the other input."""
    if node.op_type != "Add" or len(network.activation_inputs(node)) != 2 or node.input[0] == node.input[1]:
        return None
    graph = network.graph
    shapes = [protos.dims(network.types[name]) for name in node.input]
    if shapes[0] and shapes[1] and shapes[0] != shapes[1]:
        return None
    fusable = []
    for index, name in enumerate(node.input):
        source = graph.producer.get(name) if graph.only_consumer(name) else None
        if source is not None and source.op_type == "BatchNormalization" and graph.only_consumer(source.input[0]):
            source = graph.producer.get(source.input[0])
        if source is not None and source.op_type == "Conv" and source.name in convolutions:
            feeder = graph.producer.get(source.input[0])
            fusable.append((graph.position[feeder.name] if feeder else -1, source.name, 1 - index))
    # Of two convolutions, the one on the longer branch is the main one.
    return max(fusable)[1:] if fusable else None


def default_inputs(network: Network, precision: str) -> dict[str, list[int]]:
    """Each node that `precision.default` quantizes, with its inputs that get a pair."""
    if network.carries_qdq:
        return {}
    chosen: dict[str, list[int]] = {}
    for node in network.graph.nodes:
        layer = network.layers.get(node.name)
        # The output channels of a grouped ConvTranspose share scales, which some TensorRT versions refuse.
        wanted = layer.output_axis is not None if layer else is_custom(node) or node.op_type == "Add"
        if wanted and (inputs := quantizable_inputs(network, node, precision)):
            is_plain_add = node.op_type == "Add" and len(inputs) > 1
            chosen |= {} if is_plain_add else {node.name: inputs}
    return chosen
