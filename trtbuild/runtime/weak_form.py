"""A typed graph as a weakly typed TensorRT takes it: TensorRT 8, and DLA before 11."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from trtbuild.device.weak import Weak
from trtbuild.graph import protos
from trtbuild.graph.fusion import ELEMENTWISE
from trtbuild.graph.model import DQ, Graph, Q, all_nodes, attribute
from trtbuild.graph.passes import older
from trtbuild.graph.simulate import float_twin, without_casts
from trtbuild.records import manifest

# TensorRT moves a Q up through these.
_COMMUTING = ("Cast", "Concat", "Flatten", "Identity", "MaxPool", "Relu", "Reshape", "Resize", "Slice", "Split",
              "Squeeze", "Transpose", "Unsqueeze")  # fmt: skip


def weak_form(typed: Graph, pins: Mapping[str, str], release: tuple[int, ...], from_table: bool) -> tuple[Graph, Weak]:
    """With `from_table`, the graph loses its Q/DQ pairs, and a calibration table gives their scales."""
    nodes = list(all_nodes(typed.nodes))
    is_int8 = any(node.op_type == DQ for node in nodes)
    has_half = any(node.op_type == "Cast" and attribute(node, "to") == TensorProto.FLOAT16 for node in nodes)
    has_half = has_half or any(weight.dtype == np.float16 for weight in typed.weights.values())
    graph, exact = older.for_parser(float_twin(typed) if from_table else typed, release)
    pinned = older.pins_for(graph, pins) | dict.fromkeys(exact, "fp32")
    if not from_table:  # Beside Q/DQ pairs, a layer that has none is in float already.
        pinned = {name: each for name, each in pinned.items() if each == "fp32"}
        graph, pinned = _constrained(graph, pinned, is_int8) if pinned and has_half else (graph, pinned)
    table = manifest.TABLE if from_table and is_int8 else None
    return graph, {"half": has_half or is_int8, "int8": is_int8, "pins": pinned, "implicit": from_table, "table": table}


def _constrained(graph: Graph, in_fp32: dict[str, str], is_int8: bool) -> tuple[Graph, dict[str, str]]:
    """A pin makes TensorRT take casts strictly too, and 8.5 then has no kernel for one that it moved a Q up through.

    So beside Q/DQ pairs, pins stand in for the casts.
    """
    wanted = dict.fromkeys(_in_half(graph), "fp16") | in_fp32
    graph = without_casts(graph) if is_int8 else graph
    near = _before_int8(graph) | _after_int8(graph)
    free = {name for name, is_inside in near.items() if is_inside or wanted.get(name) == "fp16"}
    return graph, {name: each for name, each in wanted.items() if name in graph.by_name and name not in free}


def _in_half(graph: Graph) -> list[str]:
    """Left free, each would be compiled and timed in every type, which takes several times as long."""
    kinds = {name: each.tensor_type.elem_type for name, each in protos.infer_types(graph).items()}
    return [node.name for node in graph.nodes if {kinds.get(name) for name in node.output} == {TensorProto.FLOAT16}]


def _before_int8(graph: Graph) -> dict[str, bool]:
    """The nodes that TensorRT may join with a Q after them, each with whether it then only moves INT8 values."""
    found, moved, computed = dict[str, bool](), set[str](), set[str]()
    for node in reversed(graph.nodes):
        if node.op_type == Q or (node.op_type in _COMMUTING and moved.intersection(node.output)):
            found[node.name] = True
            moved.update(node.input)
        elif any(name in moved or name in computed for name in node.output):
            found[node.name] = False
            computed.update(node.input if node.op_type in ELEMENTWISE else ())
    return found


def _after_int8(graph: Graph) -> dict[str, bool]:
    """The nodes that TensorRT may join with an INT8 layer before them, each with whether it is a Conv's activation.

    Such an activation is computed in FP32 whatever its pin says.
    """
    found, given = dict[str, bool](), dict[str, bool]()
    dequantized = {node.output[0] for node in graph.nodes if node.op_type == DQ}
    for node in graph.nodes:
        read = [name for name in node.input if name and name not in graph.weights]
        if dequantized.intersection(read):
            given[node.output[0]] = node.op_type == "Conv"
        elif node.op_type in ELEMENTWISE and any(name in given for name in read):
            found[node.name] = given[node.output[0]] = all(given.get(name, False) for name in read)
    return found
