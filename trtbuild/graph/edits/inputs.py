"""Starting the graph at named tensors. An input that is still read stays."""

from trtbuild.graph.edits import ports
from trtbuild.graph.edits.bench import SEEDS, Bench, Case, Edited
from trtbuild.graph.model import Graph
from trtbuild.support.errors import InputError, listed


def apply(graph: Graph, wanted: list[str], bench: Bench) -> Edited:
    names = [name for name in ports.tensors_named(graph, wanted) if name in graph.producer]
    if not names or not set(names).isdisjoint(graph.output_names):
        raise InputError("name tensors from within the model, which are neither its inputs nor its outputs.")
    run, feeds = bench.runner(graph, [*names, *graph.output_names]), [bench.feed(graph, seed) for seed in SEEDS]
    runs = [{**feed, **run(feed)} for feed in feeds]
    rest = graph.keeping(graph.upstream(graph.output_names, names))
    for name in names:
        if name not in runs[0]:
            raise InputError(f"{name!r} follows a node that cannot be run here, so its shape is not known.")
        if name in rest.producer or not rest.consumers[name]:
            raise InputError(f"the graph cannot start at {name!r}, which is still computed or no longer read.")
    added = [ports.declared(n, runs[0][n].dtype, ports.dims_seen(graph, n, runs[0][n])) for n in names]
    cut = ports.without_idle(rest.with_(inputs=[*added, *graph.inputs]))
    cases = [Case(each, {name: each[name] for name in graph.output_names if name in each}) for each in runs]
    starts = listed([each.name for each in cut.inputs], 4)
    return Edited(cut, f"starts at {starts}, without {len(graph.nodes) - len(cut.nodes)} nodes", cases)
