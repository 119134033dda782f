"""Another batch, fixed or dynamic, in which every sample gets the result that it had in the source model."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from onnx import ValueInfoProto, helper

from trtbuild.graph.edits import ports
from trtbuild.graph.edits.bench import Bench, Case, Edited
from trtbuild.graph.edits.mending import Mender
from trtbuild.graph.edits.places import Place
from trtbuild.graph.model import Graph
from trtbuild.graph.passes.inputs import deciding_shapes
from trtbuild.records.interface import Dim, Feed
from trtbuild.support.errors import InputError, listed

AXIS = "batch"
_CALLS = 3
_ODD, _MOST_TRIED = 5, 16  # Batches of the whole graph's check.


def apply(source: Graph, wanted: str | int, bench: Bench) -> Edited:
    graph, (was, places) = bench.modern(source), of_inputs(source)
    size, first = was if isinstance(was, int) else 1, bench.feed(graph)
    own = ({name: value for name, value in bench.feed(graph, seed).items() if name in places} for seed in range(_CALLS))
    calls = [first | {n: value.take(range(size), places[n].axis) for n, value in each.items()} for each in own]
    others = (
        dim
        for each in graph.inputs
        for axis, dim in enumerate(ports.dims_of(each))
        if places.get(each.name) != Place(axis)
    )
    mender = Mender(graph, bench, calls, places, size, all(isinstance(dim, int) for dim in others))
    mended = mender.run()

    def resized(info: ValueInfoProto, dims: list[Dim]) -> ValueInfoProto:
        value, place = {**calls[0], **mender.alone[0]}.get(info.name), mender.places.get(info.name)
        if value is None or place is None:
            return info
        share = value.shape[place.axis] // size
        dims[place.axis] = share * wanted if isinstance(wanted, int) else AXIS if share == 1 else ""
        return ports.declared(info.name, value.dtype, dims)

    seen = {name: value for name, value in mender.alone[0].items() if name in graph.output_names}
    made = mended.with_(
        inputs=[resized(each, ports.dims_of(each)) for each in graph.inputs],
        outputs=[
            resized(o, ports.dims_seen(graph, o.name, seen[o.name])) if o.name in seen else o for o in graph.outputs
        ],
        hints=[helper.make_tensor_value_info(each.name, each.type.tensor_type.elem_type, None) for each in graph.hints],
    )
    name, place = next(iter(places.items()))
    largest = [each.max[place.axis] for each in bench.input(name).shape if len(each.max) > place.axis]
    sizes = [wanted] if isinstance(wanted, int) else sorted({1, _ODD, min(max(largest, default=1), _MOST_TRIED)})
    mends = f", with {listed(mender.mended, 3)} mended" if mender.mended else ""
    summary = f"{was if isinstance(was, int) else 'dynamic'} became {wanted}{mends}"
    return Edited(made, summary, _cases(bench.runner(source), calls, mender.places, size, sizes))


def of_inputs(graph: Graph) -> tuple[Dim, dict[str, Place]]:
    """The batch as the first input has it, and the inputs that have it too: first, or second as a state does."""
    sizes = [each.name for each in graph.inputs if len(ports.dims_of(each)) < 2 and each.name in deciding_shapes(graph)]
    shapes = {each.name: ports.dims_of(each) for each in graph.inputs if each.name not in sizes}
    was = next((dims[0] for dims in sorted(shapes.values(), key=lambda dims: len(dims) < 2) if dims), None)
    if was is None:
        raise InputError("no input has an axis that could be the batch. Export the model with its inputs' shapes.")
    places = {name: Place(dims.index(was)) for name, dims in shapes.items() if was in dims[:2]}
    if isinstance(was, str):  # Exporters give each input's batch a name of its own.
        places = {n: Place(0) for n, dims in shapes.items() if dims and isinstance(dims[0], str)} | places
    return was, places


def _cases(
    run: Callable[[Feed], Feed], calls: Sequence[Feed], places: Mapping[str, Place], size: int, sizes: Sequence[int]
) -> Iterator[Case]:
    """The samples of `calls` in batches of other sizes, in another order."""
    results, count = [run(each) for each in calls], size * len(calls)

    def batched(feeds: Sequence[Feed], samples: list[int]) -> Feed:
        return {
            name: at.taken(at.joined([each[name] for each in feeds]), count, samples)
            if (at := places.get(name))
            else first
            for name, first in feeds[0].items()
        }

    for batch in sizes:
        samples = [(count - 1 - index) % count for index in range(batch)]
        yield Case(batched(calls, samples), batched(results, samples))
