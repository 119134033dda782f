"""New names for inputs and outputs."""

from collections.abc import Mapping

from trtbuild.graph import names
from trtbuild.graph.edits import ports
from trtbuild.graph.edits.bench import Bench, Case, Edited
from trtbuild.graph.model import Graph
from trtbuild.records.interface import Feed
from trtbuild.support.errors import InputError, listed, nearest


def apply(graph: Graph, new: Mapping[str, str], bench: Bench) -> Edited:
    known = [each.name for each in (*graph.inputs, *graph.outputs)]
    for name in new:
        if name not in known:
            raise InputError(f"the model has no input or output {name!r}.{nearest(name, known)}")
    if len(set(new.values()) - {""}) < len(new):
        raise InputError("each needs a new name of its own.")
    ports.require_free(graph, [name for name in new.values() if name not in new])

    def moved(feed: Feed) -> Feed:
        return {new.get(name, name): value for name, value in feed.items()}

    before = bench.as_before(graph) if bench.computable(graph, graph.output_names) else ()
    cases = (Case(moved(each.feed), moved(each.expected)) for each in before)
    return Edited(names.renamed(graph, new), listed([f"{old} is {name}" for old, name in new.items()], 4), cases)
