"""A vision transformer's patch embedding as the matrix product that it is.

TensorRT's convolutions pad three channels to eight and have no quick kernel for a window of 16 by 16.
"""

import numpy as np
from onnx import NodeProto

from trtbuild.graph.builder import Builder
from trtbuild.graph.model import Graph, attribute
from trtbuild.graph.names import Namer

_LEAST_WINDOW = 8


def rewrite(graph: Graph) -> Graph:
    namer, nodes, weights = Namer.of(graph), list[NodeProto](), dict(graph.weights)
    for node in graph.nodes:
        if sides := _grid(graph, node):
            _write_product(add := Builder(namer, node.name), graph, node, *sides)
            nodes += add.nodes
            weights |= add.weights
        else:
            nodes.append(node)
    return graph.with_(nodes=nodes, weights=weights).pruned() if len(nodes) > len(graph.nodes) else graph


def _grid(graph: Graph, node: NodeProto) -> tuple[int, int] | None:
    """The rows and columns of patches, where `node` cuts an input of a fixed size into them."""
    if node.op_type != "Conv" or not all(name in graph.weights for name in node.input[1:] if name):
        return None
    maker, window = graph.producer.get(node.input[0]), list(graph.weights[node.input[1]].shape[2:])
    source = maker.input[0] if maker and maker.op_type == "Cast" else node.input[0]
    shape = next((each.type.tensor_type.shape.dim for each in graph.inputs if each.name == source), ())
    sides = [each.dim_value for each in shape][2:]
    is_plain = attribute(node, "group", 1) == 1 and not any(attribute(node, "pads", ()))
    is_plain = (
        is_plain and set(attribute(node, "dilations", [1])) == {1} and list(attribute(node, "strides", ())) == window
    )
    if not is_plain or len(sides) != 2 or min(window) < _LEAST_WINDOW or not all(sides) or any(np.mod(sides, window)):
        return None
    return sides[0] // window[0], sides[1] // window[1]


def _write_product(add: Builder, graph: Graph, node: NodeProto, rows: int, columns: int) -> None:
    weight = graph.array(node.input[1])
    width, channels, high, wide = weight.shape
    cut = add("Reshape", node.input[0], [0, channels, rows, high, columns, wide])
    patches = add("Reshape", add("Transpose", cut, perm=[0, 2, 4, 1, 3, 5]), [0, rows * columns, weight[0].size])
    tokens = add("MatMul", patches, np.ascontiguousarray(weight.reshape(width, -1).T))
    add.nodes[-1].name = node.name
    if any(node.input[2:]):
        tokens = add("Add", tokens, node.input[2])
    add("Reshape", add("Transpose", tokens, perm=[0, 2, 1]), [0, width, rows, columns], output=node.output[0])
