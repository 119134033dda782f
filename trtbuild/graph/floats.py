"""Float types in a graph: which nodes can change theirs, and lifting a whole graph to FP32."""

from collections.abc import Collection, Iterable
from functools import cache

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from trtbuild.formats import FORMATS
from trtbuild.graph import names, protos
from trtbuild.graph.model import DQ, Graph, Q, all_nodes, attribute, converted, edited, is_custom, subgraphs

FLOAT = TensorProto.FLOAT
_FLOATS = (each for each in FORMATS.values() if not each.is_quantized)
ELEM_TYPES: dict[str, int] = {each.name: helper.np_dtype_to_tensor_dtype(np.dtype(each.dtype)) for each in _FLOATS}
PRECISION_OF = {elem: precision for precision, elem in ELEM_TYPES.items()}
HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
ANY_TYPE_OPS = frozenset({"Shape", "Size", "Cast"})  # They take their input in whatever type it has.

WIDE = "/fp32"  # Ends the name of the FP32 tensor behind an input or an output of another type.

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def float_tensors(types: protos.Types) -> set[str]:
    return {name for name, kind in types.items() if kind.tensor_type.elem_type == FLOAT}


def retypable_inputs(node: NodeProto, floats: set[str], opset: int, precision: str) -> list[int]:
    """The inputs to convert so that `node` computes in `precision`. Empty where it cannot."""
    if is_custom(node) or subgraphs(node) or node.op_type in (Q, DQ):
        return []
    if node.op_type == "Cast":
        return [0] if node.input[0] in floats and node.output[0] in floats else []
    inputs, outputs, allowed = _signature(node.op_type, opset, precision)
    formal = {i: inputs[min(i, len(inputs) - 1)] for i, name in enumerate(node.input) if name in floats}
    made = {outputs[min(i, len(outputs) - 1)] for i, name in enumerate(node.output) if name in floats}
    if not made or not made <= allowed & set(formal.values()):
        return []
    # Batch normalisation's statistics, and the like, have type variables of their own; TensorRT wants one type.
    follows = allowed if node.op_type.endswith("Normalization") or node.op_type == "Pow" else made
    return [index for index, variable in formal.items() if variable in follows]


@cache
def _signature(op: str, opset: int, precision: str) -> tuple[list[str], list[str], set[str]]:
    schema = onnx.defs.get_schema(op, opset)
    wanted = f"tensor({FORMATS[precision].dtype})"
    allowed = {each.type_param_str for each in schema.type_constraints if wanted in each.allowed_type_strs}
    return [each.type_str for each in schema.inputs], [each.type_str for each in schema.outputs], allowed


def cast(source: str, target: str, to: int, name: str | None = None) -> NodeProto:
    return helper.make_node("Cast", [source], [target], name or target, to=to)


def lifted(graph: Graph, rounding: bool = False, elems: Collection[int] = HALVES) -> Graph:
    """The graph with all arithmetic of the types `elems` in FP32. Inputs and outputs keep their types.

    With `rounding`, each result is still rounded to the type that it had, and overflows where that type would.
    """
    declared = [*graph.inputs, *graph.outputs]
    if not has_any(graph, elems):
        return graph
    types, namer = protos.infer_types(graph), names.Namer.of(graph)
    half = {name: elem for name, kind in types.items() if (elem := kind.tensor_type.elem_type) in elems}
    nodes = []
    for original in graph.nodes:
        node = edited(original)
        _lift_attributes(all_nodes([node]), elems)
        nodes.append(node)
        for index, name in enumerate(original.output):
            if rounding and name in half and node.op_type not in _EXACT_OPS:
                exact, rounded = namer(f"{name}/exact"), namer(f"{name}/rounded")
                node.output[index] = exact
                nodes += [cast(exact, rounded, half[name]), cast(rounded, name, FLOAT, namer(f"{name}/widened"))]
    narrow = (each.name for each in declared if each.name in half and not _is_widened(graph, each.name))
    inside = {name: namer(name + WIDE) for name in narrow}
    names.rename_tensors(nodes, inside)
    given = {each.name for each in graph.inputs}
    entering = [cast(name, inner, FLOAT) for name, inner in inside.items() if name in given]
    leaving = [
        cast(inner, name, half[name], namer(f"{name}/cast")) for name, inner in inside.items() if name not in given
    ]
    weights = {inside.get(n, n): converted(w, np.float32) if n in half else w for n, w in graph.weights.items()}
    hints = [_lifted_info(each, inside.get(each.name, each.name), elems) for each in graph.hints]
    return graph.with_(nodes=[*entering, *nodes, *leaving], weights=weights, hints=hints)


def _is_widened(graph: Graph, port: str) -> bool:
    """Whether it has the very cast that `lifted` would give it, as the `io` edit writes."""
    reader = graph.only_consumer(port)
    return reader is not None and reader.op_type == "Cast" and reader.output[0] == port + WIDE


# They only move or choose values, so their results need no rounding.
_EXACT_OPS = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Relu", "Reshape", "Slice", "Split", "Squeeze",
     "Transpose", "Unsqueeze", "Where"}
)  # fmt: skip


def has_any(graph: Graph, elems: Collection[int]) -> bool:
    return (
        any(each.type.tensor_type.elem_type in elems for each in (*graph.inputs, *graph.outputs))
        or any(protos.elem_type(weight) in elems for weight in graph.weights.values())
        or any(node.op_type == "Cast" and attribute(node, "to") in elems for node in all_nodes(graph.nodes))
    )


def _lifted_info(info: ValueInfoProto, name: str, elems: Collection[int]) -> ValueInfoProto:
    copy = helper.make_value_info(name, info.type)
    if copy.type.tensor_type.elem_type in elems:
        copy.type.tensor_type.elem_type = FLOAT
    return copy


def _lift_attributes(nodes: Iterable[NodeProto], elems: Collection[int]) -> None:
    for node in nodes:
        tensors = [each.t for each in node.attribute if each.type == AttributeProto.TENSOR]
        for each in node.attribute:
            if each.name in _TYPE_ATTRIBUTES and each.i in elems and not is_custom(node):
                each.i = FLOAT
        for body in subgraphs(node):
            tensors += body.initializer
            for info in (*body.input, *body.output, *body.value_info):
                info.CopyFrom(_lifted_info(info, info.name, elems))
        for tensor in tensors:
            if tensor.data_type in elems:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
