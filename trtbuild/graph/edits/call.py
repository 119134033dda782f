"""Taking the graph that a user's function made. It may add to the model, but what was an output must stay as it was."""

from trtbuild.graph import protos
from trtbuild.graph.edits.bench import Bench, Edited
from trtbuild.graph.model import Graph
from trtbuild.support.errors import InputError, listed

_REMEDY = "A change that cannot be checked belongs in model.export."


def apply(graph: Graph, made: Graph, bench: Bench) -> Edited:
    inputs = {each.name: protos.loose_info(each.name, each.type) for each in graph.inputs}
    if new := [each.name for each in made.inputs if protos.loose_info(each.name, each.type) != inputs.get(each.name)]:
        raise InputError(
            f"it adds or changes the input {new[0]!r}, so the model cannot be run as before. The edits `batch`, "
            f"`inputs`, `rename` and `io` change inputs. {_REMEDY}"
        )
    kept = [name for name in graph.output_names if name in made.producer]
    cut = [name for name in made.output_names if name in graph.producer and name not in kept]
    checked = [*kept, *cut]
    after = {name for node in made.downstream(checked) for name in node.output}.union(checked, made.weights)
    if loose := [name for name in made.output_names if name not in after]:
        raise InputError(
            f"its output {loose[0]!r} is neither a tensor of the model before nor computed from one of that model's "
            f"outputs. Keep those names, and use `rename` afterwards. {_REMEDY}"
        )
    summary = f"{len(graph.nodes)} nodes became {len(made.nodes)}, and {listed(checked, 4)} stayed the same"
    return Edited(made, summary, bench.as_before(graph, checked))
