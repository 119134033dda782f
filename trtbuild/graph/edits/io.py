"""FP16 inputs and outputs, which halves what is copied to and from the GPU. Pixels stay uint8."""

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from trtbuild.graph import floats
from trtbuild.graph.edits.bench import SEEDS, Bench, Case, Edited
from trtbuild.graph.model import Graph
from trtbuild.graph.names import Namer, renamed
from trtbuild.support.errors import InputError, listed

_LARGEST = float(np.finfo(np.float16).max)


def apply(graph: Graph, _precision: str, bench: Bench) -> Edited:
    def is_wide(info: ValueInfoProto) -> bool:
        image = bench.input(info.name).image
        return info.type.tensor_type.elem_type == floats.FLOAT and not (image and image.in_graph)

    entering, leaving = ([each.name for each in side if is_wide(each)] for side in (graph.inputs, graph.outputs))
    namer = Namer.of(graph)
    inner = {name: namer(name + floats.WIDE) for name in (*entering, *leaving)}

    def narrowed(info: ValueInfoProto) -> ValueInfoProto:
        copy = helper.make_value_info(info.name, info.type)
        if info.name in inner:
            copy.type.tensor_type.elem_type = TensorProto.FLOAT16
        return copy

    body = renamed(graph, inner)
    first = [floats.cast(name, inner[name], floats.FLOAT) for name in entering]
    last = [floats.cast(inner[name], name, TensorProto.FLOAT16, namer(f"{name}/narrowed")) for name in leaving]
    sides = {key: list(map(narrowed, getattr(graph, key))) for key in ("inputs", "outputs")}
    summary = f"{listed(list(inner), 4)} in FP16" if inner else "nothing was FP32"
    return Edited(body.with_(nodes=[*first, *body.nodes, *last], **sides), summary, _cases(graph, [*inner], bench))


def _cases(graph: Graph, narrowed: list[str], bench: Bench) -> Iterator[Case]:
    run = bench.runner(graph)
    for feed in (bench.feed(graph, seed) for seed in SEEDS):
        halves = {name: _half(name, value) if name in narrowed else value for name, value in feed.items()}
        outputs = run({name: value.astype(feed[name].dtype) for name, value in halves.items()})
        yield Case(halves, {name: _half(name, value) if name in narrowed else value for name, value in outputs.items()})


def _half(name: str, values: np.ndarray) -> np.ndarray:
    if (peak := np.abs(values[np.isfinite(values)]).max(initial=0)) > _LARGEST:
        raise InputError(f"{name!r} reaches {peak:.3g}, and FP16 ends at {_LARGEST:.0f}. Remove the edit.")
    return values.astype(np.float16)
