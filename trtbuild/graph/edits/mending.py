"""Making a graph follow its batch, node by node.

Each node is run on several calls of the source's size, and then on all their samples at once. It is kept if that gives
each sample the result that it had before. Otherwise what holds the batch as a constant is mended and tried again.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from trtbuild.graph.builder import TO_THE_END, Builder
from trtbuild.graph.edits.bench import Bench
from trtbuild.graph.edits.places import Place
from trtbuild.graph.executor import Session, Values
from trtbuild.graph.model import Graph, Weight, attribute, edited, is_custom, reads
from trtbuild.graph.names import Namer
from trtbuild.records.interface import Feed
from trtbuild.support import progress
from trtbuild.support.errors import InputError

_MEASURING = ("Shape", "Size")
_RESHAPING = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_PICKING = ("Gather", "GatherND")
_SIZE_OPERANDS = {"Expand": 1, "Resize": 3}
_ANY_BATCH = 1 << 24
_RECURRENT = ("GRU", "LSTM", "RNN")
_RECURRENT_AXES = {4: 0, 5: 1, 6: 1}  # Of the batch, in their lengths and first states.


class Mender:
    """`calls` each hold `size` samples, at `places` of the inputs. `is_static`: no other axis is dynamic."""

    def __init__(
        self, graph: Graph, bench: Bench, calls: Sequence[Feed], places: Mapping[str, Place], size: int, is_static: bool
    ) -> None:
        self.graph, self.bench, self.size, self.is_static = graph, bench, size, is_static
        self.places = dict(places)
        self.alone: list[Values] = [dict(each) for each in calls]
        self.joint: Values = {**calls[0], **{n: at.joined([each[n] for each in calls]) for n, at in places.items()}}
        self.from_samples = set(places)  # Tensors whose values, and not only shapes, depend on the samples.
        self.mended: list[str] = []
        self.random = np.random.default_rng(0)
        self.namer, (first, place) = Namer.of(graph), next(iter(places.items()))
        self.kept = add = Builder(self.namer, "batch")
        self.batch = add.slice(add("Shape", first), 0, place.axis, place.axis + 1)
        self.joint[self.batch] = np.array([size * len(calls)])

    def run(self) -> Graph:
        graph, unread = self.graph, Counter(name for node in self.graph.nodes for name in reads(node))
        unread.update(graph.output_names)
        with progress.task("Changing the batch", len(graph.nodes)) as advance:
            for node in graph.nodes:
                self._settle(node)
                unread.subtract(reads(node))
                for name in (name for name in (*reads(node), *node.output) if not unread[name]):
                    for values in (*self.alone, self.joint):
                        values.pop(name, None)
                advance()
        return graph.with_(nodes=self.kept.nodes, weights=graph.weights | self.kept.weights).pruned()

    def _settle(self, node: NodeProto) -> None:
        if obstacle := self.bench.obstacle(node):
            raise InputError(f"it cannot be checked, because {obstacle}.")
        is_data = node.op_type not in _MEASURING and not self.from_samples.isdisjoint(reads(node))
        results = self._results([node], {}, [*(self.alone if is_data else self.alone[:1]), self.joint])
        if not all(results[:-1]):
            raise InputError(f"the node {node.name!r} fails on made-up inputs. Check the shapes under `inputs`.")
        alone = results[:-1] if is_data else results[:1] * len(self.alone)
        for values, made in zip(self.alone, alone, strict=True):
            values |= made
        self.from_samples.update(node.output if is_data else ())
        as_given = Builder(self.namer, node.name)
        as_given.nodes.append(node)
        for form in self._forms(node, as_given, results[-1]):
            joint = results[-1] if form is as_given else self._results(form.nodes, form.weights, [self.joint])[0]
            if joint and self._takes(form, joint, is_strict=True):
                self.mended += [] if form is as_given else [node.name]
                return
        if is_data or not results[-1]:
            raise InputError(self._refusal(node, results[-1]))
        self._takes(as_given, results[-1], is_strict=False)  # Shapes and indices need only suit what reads them.

    def _results(self, nodes: list[NodeProto], added: dict[str, Weight], calls: list[Values]) -> list[Values]:
        """The last node's outputs for each call; nothing where it fails."""
        graph, last = self.graph, nodes[-1]
        names = [name for name in last.output if name]
        made = {name for node in nodes for name in node.output}
        read = {name: None for node in nodes for name in reads(node) if name not in made}
        weights = {name: (added if name in added else graph.weights)[name] for name in read if name not in calls[0]}
        inputs = [_loose(name, calls[0][name]) for name in read if name in calls[0]]
        piece = Graph(nodes, weights, inputs, [ValueInfoProto(name=name) for name in names], graph.opsets, graph.hints)
        results, run = list[Values](), None
        for call in calls:
            try:
                run = run or (self.bench.runner(piece) if is_custom(last) else Session(piece))
                results.append(dict(run({each.name: call[each.name] for each in inputs})))
            except InputError:
                results.append({})
        return results

    def _takes(self, form: Builder, joint: Values, is_strict: bool) -> bool:
        arrays = {name: [each[name] for each in self.alone] for name in joint if not isinstance(joint[name], list)}
        likely = [self.places[name].outer for name in reads(form.nodes[-1]) if name in self.places]
        places = {name: Place.of(calls, joint[name], self.size, likely) for name, calls in arrays.items()}
        if is_strict and not all(places.values()):
            return False
        for name, value in joint.items():
            if place := places.get(name):
                self.places[name], value = place, place.joined(self._varied(name))  # So rounding never adds up.
            self.joint[name] = value
        self.kept.nodes += form.nodes
        self.kept.weights |= form.weights
        return True

    def _varied(self, name: str) -> list[np.ndarray]:
        """The tensor in each call. Made-up inputs may leave it constant, as a mask is, which would hide a mix."""
        first, *others = (each[name] for each in self.alone)
        if name in self.from_samples and all(np.array_equal(first, each) for each in others):
            for values in self.alone:
                noise = self.random.random(first.shape)
                values[name] = np.asarray(noise < 0.5 if first.dtype.kind in "iub" else noise).astype(first.dtype)
        return [each[name] for each in self.alone]

    def _value(self, name: str) -> np.ndarray:
        return self.alone[0][name] if name in self.alone[0] else self.graph.array(name)

    def _follows(self, name: str) -> bool:
        """Whether the tensor changes with the batch."""
        return name in self.joint and not np.array_equal(self.joint[name], self.alone[0][name])

    def _is_fixed(self, name: str) -> bool:
        """Whether it is the same for every input that the engine may get."""
        is_computed = self.is_static and name not in self.from_samples and not self._follows(name)
        return name in self.graph.weights or is_computed

    def _forms(self, node: NodeProto, as_given: Builder, joint: Values) -> Iterator[Builder]:
        carrier = next((name for name in reads(node) if name in self.places), None)
        if carrier is None or node.op_type in _MEASURING or is_custom(node):
            yield as_given
        elif node.op_type in _RESHAPING and carrier == node.input[0]:
            yield from self._reshaped(node, as_given, joint)
        elif node.op_type == "Slice" and carrier == node.input[0]:
            yield self._sliced(node) or as_given
        elif node.op_type in _PICKING and carrier == node.input[0] and self.is_static and self._is_fixed(node.input[1]):
            yield as_given
            yield self._picked(node)
        else:
            yield as_given
            if (index := _SIZE_OPERANDS.get(node.op_type, len(node.input))) < len(node.input) and node.input[index]:
                back = self._value(carrier).ndim - self.places[carrier].axis
                if (axis := len(self._value(node.input[index])) - back) >= 0:
                    add = Builder(self.namer, node.name)
                    yield _with(add, node, {index: self._scaled(add, node.input[index], axis)})
            else:
                yield from (self._spread(node, carrier, repeats) for repeats in (False, True))

    def _reshaped(self, node: NodeProto, as_given: Builder, joint: Values) -> Iterator[Builder]:
        """A reshape keeps every value whichever axis grows, so a result that can be placed is not yet a right one."""
        place, before, after = self.places[node.input[0]], self._value(node.input[0]), self._value(node.output[0])
        if not after.ndim:
            return
        axis, shape = place.axis_after_reshape(before.shape, after.shape, self.size), list(after.shape)
        operand = node.input[1] if node.op_type == "Reshape" else None
        got = joint[node.output[0]].shape if joint else ()
        grown = [index for index, length in enumerate(got) if len(got) == after.ndim and length != shape[index]]
        is_meant = grown and (grown == [axis] or shape[grown[0]] == self.size or (operand and self._follows(operand)))
        squeezes_any = node.op_type == "Squeeze" and not any(node.input[1:])  # It would take a batch of 1 too.
        if is_meant and not squeezes_any:
            yield as_given
        add = Builder(self.namer, node.name)
        if not self.is_static and operand is not None:
            shape = self._value(operand).tolist()
        elif not self.is_static:
            return
        is_copied = axis == place.axis and before.shape[axis] == after.shape[axis]
        if operand is None or (self._is_fixed(operand) and (is_copied or -1 not in shape)) or self.is_static:
            target = add.constant([*shape[:axis], 0 if is_copied else -1, *shape[axis + 1 :]])
        else:
            target = self._scaled(add, operand, axis)
        add.nodes.append(helper.make_node("Reshape", [node.input[0], target], node.output, node.name))
        yield add

    def _sliced(self, node: NodeProto) -> Builder | None:
        """A Slice that spans the batch is opened, even if it is wide enough for the batch that is tried here."""
        source, ends, named = node.input[0], node.input[2], [*node.input, ""][3]
        axis, before, limits = self.places[source].axis, self._value(source), self._value(ends)
        axes = self._value(named) % before.ndim if named else np.arange(len(limits))
        is_whole = self._value(node.output[0]).shape[axis] == before.shape[axis]
        closed = (axes == axis) & (limits > 0) & (limits < _ANY_BATCH)
        if not (is_whole and closed.any()) or (self.joint.get(ends, limits) != limits)[closed].any():
            return None
        add, floors = Builder(self.namer, node.name), np.where(closed, TO_THE_END, -TO_THE_END).astype(limits.dtype)
        opened = add.constant(np.where(closed, floors, limits)) if self._is_fixed(ends) else add("Max", ends, floors)
        return _with(add, node, {2: opened})

    def _picked(self, node: NodeProto) -> Builder:
        """Indices that count the samples, as `mask[arange(batch), ...]` has, become the first sample's for each."""
        source, add = self._value(node.input[0]), Builder(self.namer, node.name)
        numbered = {**self.alone[0], node.input[0]: np.arange(source.size).reshape(source.shape)}
        picked = self._results([node], {}, [numbered])[0][node.output[0]]
        rows = add("Reshape", node.input[0], [-1, source.size // self.size])
        taken = add("Gather", rows, picked.reshape(-1)[: picked.size // self.size], axis=1)
        shape = add.constant([-1, *picked.shape[1:]])
        add.nodes.append(helper.make_node("Reshape", [taken, shape], node.output, node.name))
        return add

    def _counts(self, add: Builder, rank: int, axis: int) -> str:
        """Ones, with the batch at `axis`."""
        parts = [[1] * axis, self.batch, [1] * (rank - axis - 1)]
        return add("Concat", *filter(None, parts), axis=0)

    def _scaled(self, add: Builder, sizes: str, axis: int) -> str:
        rank = len(self._value(sizes))
        scaled = add("Mul", sizes, self._counts(add, rank, axis))
        return scaled if self.size == 1 else add("Div", scaled, np.where(np.arange(rank) == axis, self.size, 1))

    def _spread(self, node: NodeProto, carrier: str, repeats: bool) -> Builder:
        """The inputs that were folded with the batch in them, such as a class token, cut to one sample's share."""
        add, changed, held = Builder(self.namer, node.name), {}, self._value(carrier)
        place = self.places[carrier]
        for index, name in enumerate(node.input):
            if not name or name in self.places or name in self.from_samples or self._follows(name):
                continue
            value = self._value(name)
            axis = _RECURRENT_AXES.get(index, -1) if node.op_type in _RECURRENT else place.axis + value.ndim - held.ndim
            if axis < 0 or value.shape[axis] != held.shape[place.axis] or attribute(node, "layout"):
                continue
            share = value.shape[axis] // self.size
            if self.size > 1 and name in self.graph.weights:
                name = add.constant(value.take(range(share), axis))
            elif self.size > 1:
                name = add.slice(name, axis, 0, share)
            spread = "Tile" if share > 1 else "Expand"
            changed[index] = add(spread, name, self._counts(add, value.ndim, axis)) if repeats else name
        return _with(add, node, changed)

    def _refusal(self, node: NodeProto, joint: Values) -> str:
        name = next(filter(None, node.output))
        if not joint:
            fault = "has the batch built in, in a way that cannot be mended"
        elif np.shape(joint[name]) == np.shape(self.alone[0][name]) or joint[name].size % len(self.alone):
            fault = "picks from the samples of a batch or merges them"
        else:
            fault = "mixes the samples of a batch"
        return (
            f"the node {node.name!r} ({node.op_type}) {fault}, so a sample would not get the result that it has in "
            "the source model. End the graph before that node with an `outputs` edit, or export with a dynamic batch."
        )


def _with(add: Builder, node: NodeProto, inputs: Mapping[int, str]) -> Builder:
    add.nodes.append(edited(node, [inputs.get(index, name) for index, name in enumerate(node.input)]))
    return add


def _loose(name: str, value: Any) -> ValueInfoProto:
    if isinstance(value, list):
        elem = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, elem, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
