"""Changes to a graph's inputs: axes that get names of their own, and inputs that become constants."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper

from trtbuild.graph.model import Graph, all_nodes, reads
from trtbuild.support.errors import InputError

# Op to the inputs whose values decide the shape of its result.
_SHAPE_OPERANDS = {
    "ConstantOfShape": (0,), "Expand": (1,), "OneHot": (1,), "Pad": (1,), "Range": (0, 1, 2), "Reshape": (1,),
    "Resize": (2, 3), "Slice": (1, 2, 3, 4), "Split": (1,), "Squeeze": (1,), "Tile": (1,), "TopK": (1,),
    "Unsqueeze": (1,), "Upsample": (1,),
}  # fmt: skip


def deciding_shapes(graph: Graph) -> list[str]:
    """The inputs on whose values some shape depends."""
    return _deciding(graph, _SHAPE_OPERANDS)


def deciding_branches(graph: Graph) -> list[str]:
    return _deciding(graph, {"If": (0,)})


def _deciding(graph: Graph, operands: Mapping[str, tuple[int, ...]]) -> list[str]:
    nodes = list(all_nodes(graph.nodes))
    producer = {name: node for node in nodes for name in node.output}
    waiting = [n for node in nodes for i, n in enumerate(node.input) if i in operands.get(node.op_type, ())]
    reached = set[str]()
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            if name in producer and producer[name].op_type not in ("Shape", "Size"):
                waiting += reads(producer[name])
    return [each.name for each in graph.inputs if each.name in reached]


def with_constants(graph: Graph, values: Mapping[str, Any]) -> Graph:
    """The graph without the inputs of `values`."""
    weights = dict(graph.weights)
    for each in (each for each in graph.inputs if each.name in values):
        tensor, given = each.type.tensor_type, values[each.name]
        shape = [dim.dim_value if dim.dim_value > 0 else -1 for dim in tensor.shape.dim]
        try:
            array = np.asarray(given).astype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
            if array.dtype.kind != "f" and not np.array_equal(array, given):
                raise ValueError(f"they are not all {array.dtype}")
            weights[each.name] = array.reshape(shape) if array.ndim else np.full(np.abs(shape).astype(int), array)
        except (ValueError, TypeError) as error:
            raise InputError(f"inputs.{each.name}.constant: the values do not fit the input: {error}.") from None
    return graph.with_(inputs=[each for each in graph.inputs if each.name not in values], weights=weights)


def with_axes_apart(graph: Graph, names: set[str]) -> Graph:
    """Each axis that has one of `names` gets a name of its own. TensorRT takes equal names for equal sizes."""

    def renamed(info: ValueInfoProto) -> ValueInfoProto:
        copy = ValueInfoProto.FromString(info.SerializeToString())
        for axis, dim in enumerate(copy.type.tensor_type.shape.dim):
            if dim.dim_param in names:
                dim.dim_param = f"{info.name}_axis_{axis}"
        return copy

    return graph.with_(**{key: list(map(renamed, getattr(graph, key))) for key in ("inputs", "outputs", "hints")})
