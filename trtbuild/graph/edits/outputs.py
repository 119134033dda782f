"""Ending the graph at named tensors."""

from trtbuild.graph import protos
from trtbuild.graph.edits import ports
from trtbuild.graph.edits.bench import Bench, Edited
from trtbuild.graph.model import Graph
from trtbuild.support.errors import InputError, listed


def apply(graph: Graph, wanted: list[str], bench: Bench) -> Edited:
    names = ports.tensors_named(graph, wanted)
    if given := [name for name in names if name not in graph.producer]:
        raise InputError(f"{given[0]!r} is an input, and TensorRT takes none as an output. Name a later tensor.")
    cases = list(bench.as_before(graph, names)) if bench.computable(graph, names) else []
    seen, inferred = cases[0].expected if cases else {}, protos.giving(graph, names)
    outputs = [
        ports.declared(name, seen[name].dtype, ports.dims_seen(graph, name, seen[name])) if name in seen else info
        for name, info in zip(names, inferred.outputs, strict=True)
    ]
    cut = ports.without_idle(inferred.with_(outputs=outputs))
    return Edited(cut, f"ends at {listed(names, 4)}, without {len(graph.nodes) - len(cut.nodes)} nodes", cases)
