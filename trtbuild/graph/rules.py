"""TensorRT's rules for Q/DQ. It builds several breaches without a word, so every graph is checked here."""

from collections.abc import Iterator

import numpy as np
from onnx import NodeProto, TensorProto

from trtbuild.graph.layers import Layer, is_constant, origin
from trtbuild.graph.model import DQ, DYNAMIC_Q, WEIGHTED_OPS, Graph, Q, all_nodes, attribute, is_custom
from trtbuild.support.errors import InputError

_INTEGER_OPS = ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul")


def refuse_integer_ops(graph: Graph) -> None:
    for node in all_nodes(graph.nodes):
        if node.op_type in _INTEGER_OPS:
            raise InputError(
                f"The node {node.name!r} is a {node.op_type}: the model was quantized for CPUs, as ONNX Runtime's "
                "quantizer does, in a form that TensorRT cannot read. Give trtbuild the float model, or one "
                "in the symmetric Q/DQ form."
            )


def qdq_faults(graph: Graph) -> list[str]:
    pairs = (node for node in graph.nodes if node.op_type in (Q, DQ) and not is_custom(node))
    return [f"{node.name} {fault}" for node in pairs for fault in _faults(graph, node)]


def _faults(graph: Graph, node: NodeProto) -> Iterator[str]:
    source, scale_name, zero_name = [*node.input, ""][:3]
    if graph.producer.get(source, node).op_type == DYNAMIC_Q:
        return
    if attribute(node, "block_size") and scale_name in graph.producer and is_constant(graph, scale_name):
        scale_name = origin(graph, scale_name, (DQ,))  # NVFP4's scales are quantized themselves.
    if scale_name not in graph.weights or (zero_name and zero_name not in graph.weights):
        yield "has a scale or zero point that is not a constant"
        return
    scale = graph.array(scale_name).astype(np.float64)
    if not (np.isfinite(scale) & (scale > 0)).all():
        yield "has a scale that is not positive and finite"
    if zero_name and graph.array(zero_name).astype(np.float32).any():
        yield "has a zero point that is not 0 (asymmetric quantization)"
    typed = graph.weights.get(zero_name, graph.weights.get(source) if node.op_type == DQ else None)
    if typed is not None and typed.dtype.name in ("uint8", "uint16", "int16", "int32"):
        yield f"is {typed.dtype.name.upper()}, not INT8"
    if node.op_type == Q and not zero_name and attribute(node, "output_dtype", 0) in (0, TensorProto.UINT8):
        yield "has no zero point, which means UINT8 in ONNX and INT8 in TensorRT"
    if scale.size == 1 or attribute(node, "block_size"):
        return
    if not is_constant(graph, source):
        yield "has per-channel scales on an activation"
    elif node.op_type == DQ and (weight := graph.weights.get(origin(graph, source, (Q,)))) is not None:
        axis = attribute(node, "axis", 1) % len(weight.shape)
        for reader in graph.consumers[node.output[0]]:
            if reader.op_type in WEIGHTED_OPS and node.output[0] in reader.input[:2]:
                layer = Layer(reader, list(reader.input).index(node.output[0]), weight.shape)
                if axis != (1 if reader.op_type == "ConvTranspose" else layer.output_axis):
                    yield f"has scales along axis {axis}, which is not the output channels of {reader.name}"
