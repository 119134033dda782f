"""The shape of every activation at given input shapes, as far as it can be told without running the model."""

import math
from collections.abc import Mapping, Sequence

from onnx import helper

from trtbuild.graph import protos
from trtbuild.graph.network import Network


def shapes_at(
    network: Network, inputs: Mapping[str, Sequence[int | None]], seen: Mapping[str, list[int]]
) -> dict[str, list[int]]:
    """Where inference gives no shape: that `seen` in a sample, grown as the inputs are; else that of the node's input.

    Only the number of values and the last axes of such a shape can be relied on.
    """
    graph = network.graph
    declared = [
        helper.make_tensor_value_info(e.name, e.type.tensor_type.elem_type, inputs[e.name]) if e.name in inputs else e
        for e in graph.inputs
    ]
    inferred = {name: protos.dims(kind) for name, kind in protos.infer_types(graph.with_(inputs=declared)).items()}
    known = {name: [size or 0 for size in shape] for name, shape in inferred.items() if shape and all(shape)}
    growths = (
        math.prod(known[name]) / max(math.prod(seen[name]), 1) for name in seen if name in known and all(seen[name])
    )
    growth = max(growths, default=1)
    shapes = {name: shape for name, shape in known.items() if network.is_activation(name)}
    for node in graph.nodes:
        for name in filter(network.is_activation, node.output):
            if name not in shapes and seen.get(name):
                shapes[name] = [max(round(seen[name][0] * growth), 1), *seen[name][1:]]
            elif name not in shapes and (read := [shapes[each] for each in node.input if each in shapes]):
                layer, shape = network.layers.get(node.name), max(read, key=math.prod)
                shapes[name] = [*shape[:-1], layer.outputs] if layer and layer.op == "MatMul" else shape
    return shapes
