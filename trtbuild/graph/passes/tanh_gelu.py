"""GELU in FP16 by its Tanh form, which a GPU has an instruction for. It is within one FP16 step of the Erf form."""

import numpy as np
from onnx import NodeProto, TensorProto, helper

from trtbuild.graph import protos
from trtbuild.graph.builder import Builder
from trtbuild.graph.model import Graph, edited, is_custom
from trtbuild.graph.names import Namer

_LINEAR, _CUBIC = np.float16(1.128379), np.float16(0.100911)


def rewrite(graph: Graph) -> Graph:
    if not (found := [node for node in graph.nodes if node.op_type in ("Erf", "Gelu") and not is_custom(node)]):
        return graph
    types, namer, weights = protos.infer_types(graph), Namer.of(graph), dict(graph.weights)
    replaced: dict[str, list[NodeProto]] = {}
    for node in found:
        if (x := node.input[0]) not in types or types[x].tensor_type.elem_type != TensorProto.FLOAT16:
            continue
        if node.op_type == "Gelu":
            replaced[node.name] = [edited(node, approximate="tanh")]
        else:
            add = Builder(namer, node.name)
            inner = add("Mul", add("Add", add("Mul", add("Mul", x, x), _CUBIC), _LINEAR), x)
            replaced[node.name] = [*add.nodes, helper.make_node("Tanh", [inner], node.output, node.name)]
            weights |= add.weights
    return graph.with_(
        nodes=[each for node in graph.nodes for each in replaced.get(node.name, [node])], weights=weights
    )
