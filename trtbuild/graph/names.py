"""Names that come from the graph's structure, so that they are the same in every build."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

from onnx import NodeProto, ValueInfoProto, helper

from trtbuild.graph.model import Graph, all_nodes, edited, subgraphs


class Namer:
    """Hands out names that no node or tensor has."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)

    @classmethod
    def of(cls, graph: Graph) -> "Namer":
        return cls([*names_in(graph.nodes), *graph.weights, *(each.name for each in graph.inputs)])

    def __call__(self, wanted: str) -> str:
        while wanted in self._taken:
            wanted += "_"
        self._taken.add(wanted)
        return wanted


def names_in(nodes: Iterable[NodeProto]) -> set[str]:
    names: set[str] = set()
    for node in all_nodes(nodes):
        names.update(node.input, node.output, [node.name])
        for body in subgraphs(node):
            names.update(each.name for each in (*body.input, *body.initializer))
    return names


def name_nodes(nodes: Sequence[NodeProto]) -> None:
    """Name each unnamed node `<op>_<output>`, and each later holder of a repeated name `<name>/<output>`. In place."""
    every = list(all_nodes(nodes))
    namer, seen = Namer(node.name for node in every), set()
    for node in every:
        output = next(filter(None, node.output), "")
        if not node.name:
            node.name = namer(f"{node.op_type}_{output}")
        elif node.name in seen:
            node.name = namer(f"{node.name}/{output}")
        seen.add(node.name)


def rename_tensors(nodes: Iterable[NodeProto], new: Mapping[str, str]) -> None:
    """In place, subgraphs included."""
    for node in all_nodes(nodes):
        node.input[:] = [new.get(name, name) for name in node.input]
        node.output[:] = [new.get(name, name) for name in node.output]
        for body in subgraphs(node):
            for each in (*body.input, *body.output, *body.initializer, *body.value_info):
                each.name = new.get(each.name, each.name)


def name_additions(nodes: Sequence[NodeProto], before: Sequence[NodeProto], known: set[str]) -> None:
    """Rename what ONNX's inliner or converter added to `before`: they number things with a counter. In place.

    An added tensor is named for the source node that it is part of, and for its path to that node's output.
    """
    owner = {name: node.name for node in all_nodes(before) for name in node.output}
    was = {(node.op_type, tuple(node.output)) for node in all_nodes(before)}
    namer = Namer(known)
    new: dict[str, str] = {}
    route: dict[str, tuple[str, str]] = {}  # Tensor to (source node, path from that node's output).
    for node in reversed(list(all_nodes(nodes))):
        anchor = next((name for name in node.output if name in known or name in route), "")
        root, path = (owner.get(anchor, anchor), anchor) if anchor in known else route.get(anchor, (node.op_type, ""))
        tag = hashlib.sha256(path.encode()).hexdigest()[:6]
        for index, name in enumerate(node.output):
            if name and name not in known:
                new[name] = namer(f"{root}/{node.op_type}_{tag}_output_{index}")
        if anchor in owner and (node.op_type, tuple(node.output)) in was:
            node.name = root
        elif node.name not in known or anchor not in known:
            node.name = root if anchor in owner else namer(f"{root}/{node.op_type}_{tag}")
        inner = [output.name for body in subgraphs(node) for output in body.output]
        for index, name in enumerate([*node.input, *inner]):
            route.setdefault(name, (root, f"{tag}/{node.op_type}/{index}"))
    rename_tensors(nodes, new)
    name_nodes(nodes)


def renamed(graph: Graph, new: Mapping[str, str]) -> Graph:
    def infos(given: list[ValueInfoProto]) -> list[ValueInfoProto]:
        return [helper.make_value_info(new.get(each.name, each.name), each.type) for each in given]

    rename_tensors(nodes := [edited(node) for node in graph.nodes], new)
    weights = {new.get(name, name): weight for name, weight in graph.weights.items()}
    declared = {key: infos(getattr(graph, key)) for key in ("inputs", "outputs", "hints")}
    return graph.with_(nodes=nodes, weights=weights, **declared)
