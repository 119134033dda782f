"""Where an edit is tried: made-up inputs for a graph, a way to run it, and what counts as the same result."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from trtbuild.graph import normalize, protos
from trtbuild.graph.executor import Executor
from trtbuild.graph.model import Graph, all_nodes, attribute, is_custom
from trtbuild.graph.obstacles import RANDOM_OPS
from trtbuild.graph.plugins.custom_ops import Reference
from trtbuild.recipe.schema import Image, Input, Plugin
from trtbuild.records.interface import Feed
from trtbuild.support.errors import InputError

OPSET = 13  # That the edits' own nodes are written in.
SEEDS = (0, 1)
_UNKNOWN_SIZE = _MOST_INTEGERS = 64
_TOLERANCE = 1e-3  # Of a value, and of its neighbours' size. Two orders of one FP32 sum differ by far less.
_NEGLIGIBLE = 1e-6  # Of a tensor's largest value.
_LEAST_NEIGHBOURS = 8


@dataclass(frozen=True)
class Case:
    feed: Feed
    expected: Feed  # By the edited graph's tensors, from a run of the graph before the edit.


@dataclass(frozen=True)
class Edited:
    graph: Graph
    summary: str
    cases: Iterable[Case]
    classes: int | None = None


@dataclass(frozen=True)
class Bench:
    inputs: Mapping[str, Input]  # The recipe's, by the names that they have at this edit.
    plugins: Mapping[str, Plugin]
    references: Mapping[str, Reference]

    def input(self, name: str) -> Input:
        return self.inputs.get(name) or Input()

    def feed(self, graph: Graph, seed: int = 0, size: str = "opt") -> dict[str, np.ndarray]:
        """One call. A dynamic batch has one sample, and other dynamic axes have the recipe's `size`."""
        random, feed = np.random.default_rng(seed), {}
        for each in graph.inputs:
            entry, dims = self.input(each.name), protos.dims(each.type)
            given = getattr(entry.shape[0], size) if entry.shape else []
            if dims is None and not given:
                raise InputError(f"the input {each.name!r} has no known shape to try. Give inputs.{each.name}.shape.")
            dims = [None] * len(given) if dims is None else dims
            given = given if len(given) == len(dims) else [_UNKNOWN_SIZE] * len(dims)
            shape = [own or (wanted if axis else 1) for axis, (own, wanted) in enumerate(zip(dims, given, strict=True))]
            dtype = helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
            constant = _numbers(entry.constant, each.name)
            if constant is None:
                feed[each.name] = _made_up(shape, dtype, entry.image, _bound(graph, each.name), random)
            else:
                feed[each.name] = np.resize(constant, constant.size if dims == [None] else shape).astype(dtype)
        return feed

    def obstacle(self, node: NodeProto) -> str:
        """Why no run of the node can be compared with another, if that is so."""
        if is_custom(node) and node.op_type not in self.references:
            return f"the node {node.name!r} is a {node.op_type}, which needs plugins.{node.op_type}.reference to be run"
        random = next((each for each in all_nodes([node]) if each.op_type in RANDOM_OPS and not is_custom(each)), None)
        return f"the node {random.name!r} ({random.op_type}) draws random numbers" if random else ""

    def declared(self, graph: Graph) -> dict[str, Plugin]:
        return {node.op_type: self.plugins.get(node.op_type) or Plugin() for node in graph.nodes if is_custom(node)}

    def computable(self, graph: Graph, tensors: Iterable[str]) -> list[str]:
        """Those of `tensors` that no obstacle comes before."""
        stuck = [name for node in graph.nodes if self.obstacle(node) for name in node.output]
        lost = {name for node in graph.downstream(stuck) for name in node.output}.union(stuck)
        return [name for name in tensors if name not in lost]

    def runner(self, graph: Graph, tensors: Iterable[str] | None = None) -> Callable[[Feed], Feed]:
        """Gives what is computable of `tensors`, by default the outputs."""
        wanted = list(graph.output_names if tensors is None else tensors)
        if not (outputs := [ValueInfoProto(name=name) for name in self.computable(graph, wanted)]):
            obstacle = next(filter(None, map(self.obstacle, graph.upstream(wanted))), "no output is left")
            raise InputError(f"it cannot be checked, because {obstacle}.")
        return Executor(normalize.runnable(graph.with_(outputs=outputs), self.declared(graph)), self.references).run

    def as_before(self, graph: Graph, tensors: Iterable[str] | None = None) -> Iterator[Case]:
        """Cases in which the edited graph must give what `graph` does."""
        run = self.runner(graph, tensors)
        for feed in (self.feed(graph, seed) for seed in SEEDS):
            yield Case(feed, run(feed))

    def require(self, graph: Graph, cases: Iterable[Case]) -> bool:
        """Returns whether there was a case. Only edits that change no node may have none."""
        run = None
        for case in list(cases):  # So that the graph before is no longer loaded.
            run = run or self.runner(graph, case.expected)
            for name, got in run(case.feed).items():
                if fault := difference(case.expected[name], got):
                    maker = f", which the node {graph.producer[name].name!r} gives," if name in graph.producer else ""
                    raise InputError(f"it changes the model's results: {name!r}{maker} {fault}. Mend or remove it.")
        return run is not None

    def modern(self, graph: Graph) -> Graph:
        """`graph` in `OPSET` or a later one."""
        if graph.opsets[""] >= OPSET:
            return graph
        self.require(raised := normalize.raised(graph, OPSET), self.as_before(graph))
        return raised


def _numbers(constant: Any, name: str) -> np.ndarray | None:
    try:
        return None if constant is None else np.asarray(constant, float)
    except (ValueError, TypeError):
        raise InputError(f"inputs.{name}.constant must be a number or a list of numbers.") from None


def _bound(graph: Graph, name: str) -> int:
    """Of an integer input's values: a mask has 0 and 1, and an index must lie within each table that it looks up."""
    reached, lengths = {name}, [2 if "mask" in name.lower() else _MOST_INTEGERS]
    for node in graph.downstream([name]):
        if node.op_type == "Gather" and node.input[0] in graph.weights:
            table = graph.weights[node.input[0]].shape[attribute(node, "axis", 0)]
            lengths += [table] if node.input[1] in reached else []
        elif node.op_type not in ("Shape", "Size") and not reached.isdisjoint(node.input):
            reached.update(node.output)
    return min(lengths)


def _made_up(
    shape: list[int], dtype: np.dtype, image: Image | None, bound: int, random: np.random.Generator
) -> np.ndarray:
    """Calls differ in contrast, so that a statistic that is taken across them shows."""
    contrast = random.uniform(0.4, 1)
    if image or dtype == np.uint8:
        pixels = np.rint(random.random(shape, np.float32) * 255 * contrast)
        values = (pixels / image.divide - np.mean(image.mean)) / np.mean(image.std) if image else pixels
    elif dtype.kind in "iub":
        values = random.integers(0, 2 if dtype.kind == "b" else bound, shape)
    else:
        values = random.standard_normal(shape) * contrast
    return np.asarray(values).astype(dtype)


def difference(expected: np.ndarray, got: np.ndarray) -> str:
    """A phrase, if they differ by more than rounding. Scores are not excused by the size of coordinates beside them."""
    if expected.shape != got.shape:
        return f"has the shape {list(got.shape)}, and should have {list(expected.shape)}"
    if np.array_equal(expected, got):
        return ""
    if expected.dtype.kind in "iub":
        return f"differs in {np.count_nonzero(expected != got):,} of {got.size:,} values"
    share = max(_TOLERANCE, 4 * float(np.spacing(np.ones((), got.dtype)))) if got.dtype.kind not in "iub" else 0
    expected, got = expected.astype(np.float32), got.astype(np.float32)
    size = np.nan_to_num(np.abs(expected), nan=0, posinf=0)
    with np.errstate(all="ignore"):
        near = size.mean()
        for axis in (axis for axis, length in enumerate(size.shape) if length >= _LEAST_NEIGHBOURS):
            near = np.minimum(near, size.mean(axis, keepdims=True))
        error = np.abs(got - expected)
        is_same = (error <= share * (size + near) + _NEGLIGIBLE * size.max()) | (got == expected)
    if (is_same | (np.isnan(got) & np.isnan(expected))).all():
        return ""
    worst = np.unravel_index(np.where(is_same, 0, np.nan_to_num(error, nan=np.inf)).argmax(), got.shape)
    return f"has {got[worst]:.6g} where it should have {expected[worst]:.6g}"
