"""The edits that a model seems to need, for `trtbuild init` to offer."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from trtbuild.graph import normalize
from trtbuild.graph.edits import batch, nms, ports
from trtbuild.graph.edits.bench import Bench
from trtbuild.graph.layers import origin
from trtbuild.graph.model import Graph
from trtbuild.recipe.model import Nms
from trtbuild.records.interface import Feed
from trtbuild.support.errors import InputError

_LEAST_ANCHORS = 64
_PLAIN_NAME = re.compile(r"[A-Za-z_]\w*")


class Suggestion(NamedTuple):
    edit: dict[str, Any]
    reason: str


def suggestions(graph: Graph, kinds: Mapping[str, str]) -> list[Suggestion]:
    """In an order in which they can all be made. `kinds` are those of the outputs, as far as they are known."""
    found = list[Suggestion]()
    with suppress(InputError):  # `check` says what is wrong with such a model.
        graph = normalize.in_order(graph).pruned()
        cut = list(_before_selection(graph))
        found += [*cut, *_dynamic(graph)]
        found += () if cut else [*_softmax(graph, kinds), *_nms(graph)]
        found += _plain_names(graph, with_outputs=all("batch" in each.edit for each in found))
    return found


def _before_selection(graph: Graph) -> Iterator[Suggestion]:
    if node := next((each for each in graph.nodes if each.op_type == "NonMaxSuppression"), None):
        yield Suggestion({"outputs": list(node.input[:2])}, "for TensorRT-RTX, which has no NonMaxSuppression")


def _dynamic(graph: Graph) -> Iterator[Suggestion]:
    if any(len(ports.dims_of(each)) > 1 for each in graph.inputs) and isinstance(
        size := batch.of_inputs(graph)[0], int
    ):
        yield Suggestion({"batch": "dynamic"}, f"it is fixed at {size}; each input then needs a `shape`")


def _softmax(graph: Graph, kinds: Mapping[str, str]) -> Iterator[Suggestion]:
    for name in (name for name in graph.output_names if kinds.get(name) == "classes"):
        last = graph.producer.get(origin(graph, name, ("Cast", "Flatten", "Identity", "Reshape", "Squeeze")))
        if last is not None and last.op_type not in ("Softmax", "LogSoftmax", "Sigmoid"):
            yield Suggestion({"softmax": name}, f"for probabilities; `outputs` then has {name}_softmax")


def _nms(graph: Graph) -> Iterator[Suggestion]:
    """It runs the model once, since only the values tell one head from another."""
    heads = [each.name for each in graph.outputs if len(ports.dims_of(each)) == 3]
    if heads and any(len(ports.dims_of(each)) == 4 for each in graph.inputs):
        with suppress(InputError):
            bench = Bench({}, {}, {})
            seen = bench.runner(graph, heads)(bench.feed(graph))
            for names, settings in _layouts(seen, len(graph.outputs) > 1):
                if not nms.misfit(Nms(**settings), [seen[name] for name in names]):
                    yield Suggestion(
                        {"nms": settings}, f"final boxes; `outputs` then has no {' or '.join(map(repr, names))}"
                    )
                    return


def _layouts(seen: Feed, is_named: bool) -> Iterator[tuple[list[str], dict[str, Any]]]:
    tables = {name: each for name, each in seen.items() if each.ndim == 3 and max(each.shape[1:]) >= _LEAST_ANCHORS}
    for name, head in tables.items():
        for decoder in ("yolov8",) if head.shape[1] < head.shape[2] else ("yolox", "yolov5"):
            yield [name], {"decoder": decoder} | ({"output": name} if is_named else {})
        for boxes in (other for other in tables if other != name):
            has_background = head.shape[2] > 1 and np.allclose(head.sum(axis=2), 1, atol=1e-3)
            background = {"background": int(head.mean(axis=(0, 1)).argmax())} if has_background else {}
            yield [boxes, name], {"boxes": boxes, "scores": name, **background}


def _plain_names(graph: Graph, with_outputs: bool) -> Iterator[Suggestion]:
    """Hydra cannot address a name such as `input.1`, and one such as `443` changes with the next export."""
    new: dict[str, str] = {}
    for stem, side in (("input", graph.inputs), ("output", graph.outputs if with_outputs else [])):
        numbered = enumerate(each.name for each in side)
        new |= {
            n: f"{stem}_{index}" if len(side) > 1 else stem for index, n in numbered if not _PLAIN_NAME.fullmatch(n)
        }
    if new:
        yield Suggestion({"rename": new}, "plainer names, which `inputs` and `outputs` then use")
