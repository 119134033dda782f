"""Putting in the place of an If the branch that it always takes, so that the layers inside can be typed."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from trtbuild.graph import names, protos
from trtbuild.graph.model import Graph, Weight, attribute, edited


def settled(graph: Graph, sizes: Mapping[str, Sequence[int | None]], fold: Callable[[Graph], Graph]) -> Graph:
    """`sizes` are those that inputs always have. `fold` computes what depends on constants alone."""
    while any(node.op_type == "If" for node in graph.nodes):
        graph = fold(_with_known_sizes(graph := fold(graph), sizes))
        if not (forks := [node for node in graph.nodes if node.op_type == "If" and node.input[0] in graph.weights]):
            break
        for fork in forks:
            graph = _inlined(graph, fork)
        graph = graph.pruned()
    return graph


def _with_known_sizes(graph: Graph, sizes: Mapping[str, Sequence[int | None]]) -> Graph:
    """With constants for the sizes and ranks that conditions ask for, as far as they are known."""
    declared = [
        helper.make_tensor_value_info(e.name, e.type.tensor_type.elem_type, sizes[e.name]) if e.name in sizes else e
        for e in graph.inputs
    ]
    types, known = protos.infer_types(graph.with_(inputs=declared, hints=[])), dict[str, Weight]()
    for node in graph.upstream(each.input[0] for each in graph.nodes if each.op_type == "If"):
        source = graph.producer.get(node.input[0]) if node.op_type in ("Gather", "Size") else None
        if source is None or source.op_type != "Shape" or source.attribute:
            continue
        if (dims := protos.dims(types[source.input[0]])) is None:
            continue
        if node.op_type == "Size":
            known[node.output[0]] = np.array(len(dims), np.int64)
        elif node.input[1] in graph.weights:
            taken = np.asarray(np.array([size or 0 for size in dims], np.int64)[graph.array(node.input[1])])
            known |= {node.output[0]: taken} if taken.all() else {}
    nodes = [node for node in graph.nodes if node.output[0] not in known]
    return graph.with_(nodes=nodes, weights=graph.weights | known)


def _inlined(graph: Graph, fork: NodeProto) -> Graph:
    body = attribute(fork, "then_branch" if graph.array(fork.input[0]).all() else "else_branch")
    at, nodes = graph.position[fork.name], [edited(node) for node in body.node]
    others = graph.with_(nodes=[*graph.nodes[:at], *graph.nodes[at + 1 :]])
    namer = names.Namer([*names.names_in(others.nodes), *graph.weights, *fork.output, fork.name])
    own = [*(each.name for each in body.initializer), *(name for node in nodes for name in node.output if name)]
    new = {name: namer(name) for name in own}  # Two branches may each have a tensor of one name.
    names.rename_tensors(nodes, new)
    weights = graph.weights | {new[each.name]: numpy_helper.to_array(each) for each in body.initializer}
    constants = [node for node in nodes if node.op_type == "Constant" and node.attribute[0].name == "value"]
    weights |= {node.output[0]: numpy_helper.to_array(node.attribute[0].t) for node in constants}
    nodes = [node for node in nodes if node.output[0] not in weights]
    for given, name in zip(body.output, fork.output, strict=True):
        nodes.append(helper.make_node("Identity", [new.get(given.name, given.name)], [name], namer(f"{name}/taken")))
    return graph.with_(nodes=[*graph.nodes[:at], *nodes, *graph.nodes[at + 1 :]], weights=weights)
