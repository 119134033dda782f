"""Starting the graph at named tensors. An input that is still read stays."""

from onnx import ValueInfoProto, helper

from trtbuild.graph import protos
from trtbuild.graph.edits import ports
from trtbuild.graph.edits.bench import Bench, Case, Edited
from trtbuild.graph.model import Graph
from trtbuild.support.errors import InputError, listed


def apply(graph: Graph, wanted: list[str], bench: Bench) -> Edited:
    names = [name for name in ports.tensors_named(graph, wanted) if name in graph.producer]
    if not names or not set(names).isdisjoint(graph.output_names):
        raise InputError("name tensors from within the model, which are neither its inputs nor its outputs.")
    rest = graph.keeping(graph.upstream(graph.output_names, names))
    if idle := [name for name in names if name in rest.producer or not rest.consumers[name]]:
        raise InputError(f"the graph cannot start at {idle[0]!r}, which would be computed too, or never read.")
    can_run = bench.computable(graph, names) == names
    runs = list(bench.as_before(graph, [*names, *graph.output_names])) if can_run else []
    added = [
        ports.declared(name, runs[0].expected[name].dtype, ports.dims_seen(graph, name, runs[0].expected[name]))
        if runs
        else _inferred(graph, name, bench)
        for name in names
    ]
    cut, compared = (
        ports.without_idle(rest.with_(inputs=[*added, *graph.inputs])),
        bench.computable(graph, graph.output_names),
    )
    cases = [Case({**each.feed, **each.expected}, {n: each.expected[n] for n in compared}) for each in runs if compared]
    starts = listed([each.name for each in cut.inputs], 4)
    return Edited(cut, f"starts at {starts}, without {len(graph.nodes) - len(cut.nodes)} nodes", cases)


def _inferred(graph: Graph, name: str, bench: Bench) -> ValueInfoProto:
    """After a node that cannot be run. An axis is dynamic where the recipe gives it a range."""
    if not (profiles := bench.input(name).shape):
        raise InputError(f"{name!r} follows a node that cannot be run here. Give its shape in inputs.{name}.shape.")
    sizes = zip(*(shape for each in profiles for shape in (each.min, each.max)), strict=False)
    dims = [each[0] if len(set(each)) == 1 else None for each in sizes]
    return helper.make_tensor_value_info(name, protos.infer_types(graph)[name].tensor_type.elem_type, dims)
