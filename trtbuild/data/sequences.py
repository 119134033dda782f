"""For a model with state: from a record to the calls of one sequence, each without that state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.data import arrays
from trtbuild.data.feeding import Feeder
from trtbuild.data.records import ARRAY_SUFFIXES, Record, Source, StoredArray
from trtbuild.data.state import Loop
from trtbuild.recipe.schema import Recipe
from trtbuild.records.interface import Feed, Interface, Port
from trtbuild.support.errors import InputError

_TOKENS = ("decoder_input_ids", "input_ids")
_POSITIONS = ("position_ids", "cache_position")
_SINGLE_TOKENS = 4  # Calls of one token. Each takes as long as a whole prompt, and a cache gives both the same result.


@dataclass(frozen=True)
class Steps:
    count: int
    at: Callable[[int], Feed]

    def __iter__(self) -> Iterator[Feed]:
        return map(self.at, range(self.count))


def feeder_for(recipe: Recipe, interface: Interface, source: Source, verbatim: bool) -> Feeder:
    if not interface.states:
        return Feeder(recipe, interface, source, verbatim)
    loop, ports = Loop.of(recipe, interface), [p for p in interface.inputs if not recipe.input(p.name).state_of]
    rows = [p for p in ports if len(p.shape or ()) == 2 and (p.name in _TOKENS or recipe.input(p.name).tokens == "ids")]
    if rows:
        tokens = next((port for port in rows if port.name == _TOKENS[0]), rows[0])
        return _TextFeeder(recipe, replace(interface, inputs=ports), source, loop, tokens)
    return SequenceFeeder(recipe, replace(interface, inputs=ports), source, loop)


class SequenceFeeder(Feeder):
    """The first axis of each array counts steps. A scalar, or an array of one step, is the same in all."""

    def __init__(self, recipe: Recipe, interface: Interface, source: Source, loop: Loop) -> None:
        super().__init__(recipe, interface, source)
        self.loop = loop

    def identity(self) -> Any:
        return [super().identity(), self.loop]

    def first_call(self, record: Record) -> Feed:
        return {**(step := self.steps(record, False).at(0)), **self.loop.start(step)}

    def stored_shape(self, record: Record, port: Port) -> tuple[int, ...] | None:
        return shape[1:] if (shape := super().stored_shape(record, port)) else shape

    def steps(self, record: Record, is_stepwise: bool) -> Steps:
        """Without `is_stepwise`, in as few calls as the model allows."""
        found = {column: self._array(record, column) for column in self.bound.values()}
        stepped = {column: each for column, each in found.items() if each is not None and each.ndim}
        counts = {column: len(each) for column, each in stepped.items()}
        if not counts or len(set(counts.values()) - {1}) > 1 or not all(counts.values()):
            raise InputError(
                f"{record.where}: with state_of a sample is a sequence, so the first axis of its arrays must count "
                f"the same steps, or be 1. They count {counts}."
            )

        def at(step: int) -> Feed:
            items = {key: StoredArray(partial(each.take, step % len(each), 0)) for key, each in stepped.items()}
            return self.feed(Record(f"step {step} of {record.where}", record.cells | items))

        return Steps(max(counts.values()), at)

    @staticmethod
    def _array(record: Record, column: str) -> np.ndarray | None:
        if not isinstance(cell := record.cells[column], Path):
            return cell.read() if isinstance(cell, StoredArray) else None
        if cell.suffix.lower() not in ARRAY_SUFFIXES:
            raise InputError(f"{cell} is one picture, and with state_of a sample is a sequence. Save frames as arrays.")
        return arrays.read_file(cell, column)


class _TextFeeder(SequenceFeeder):
    """A text is cut into calls, which get their own mask and positions. Other inputs are the same in each."""

    def __init__(self, recipe: Recipe, interface: Interface, source: Source, loop: Loop, tokens: Port) -> None:
        self.tokens, self.mask = tokens, tokens.name.replace("input_ids", "attention_mask")
        self.mask = next((name for name, each in recipe.inputs.items() if each.tokens == "mask"), self.mask)
        made = (self.mask, *_POSITIONS, "token_type_ids")
        self.made = [p for p in interface.inputs if p.name in made and p is not tokens]
        self.others = [port for port in interface.inputs if port is not tokens and port not in self.made]
        has_mask = self.mask != tokens.name and source.column(self.mask)  # Whether or not the model takes one.
        whole = [Port(name, tokens.dtype, [1, ""]) for name in (tokens.name, self.mask)[: 1 + bool(has_mask)]]
        super().__init__(recipe, replace(interface, inputs=[*whole, *self.others]), source, loop)
        size, given = (tokens.shape or [])[1], recipe.input(tokens.name).shape
        spans = [(each.min[1], each.max[1]) for each in given] or [(1, 1 << 30)]
        self.span = (size, size) if isinstance(size, int) else (min(spans)[0], max(most for _, most in spans))

    def identity(self) -> Any:
        return [super().identity(), self.span, self.made]

    def steps(self, record: Record, is_stepwise: bool) -> Steps:
        whole = self.feed(record)
        text = whole[self.tokens.name][:, self._unpadded(record, whole)]
        if not (ends := self._ends(text.shape[1], is_stepwise))[1:]:
            raise InputError(f"{record.where} has {text.shape[1]} tokens, too few for one call. Remove that sample.")

        def at(step: int) -> Feed:
            start, end = ends[step : step + 2]
            made = {port.name: self._made(port, start, end) for port in self.made}
            others = {port.name: whole[port.name] for port in self.others}
            return {self.tokens.name: text[:, start:end], **made, **others}

        return Steps(len(ends) - 1, at)

    def _unpadded(self, record: Record, whole: Feed) -> np.ndarray | slice:
        if self.tokens.name not in self.bound and (tokens := self.tokenized(record)):
            return tokens["mask"] != 0
        return whole[self.mask][0] != 0 if self.mask in whole.keys() - {self.tokens.name} else slice(None)

    def _ends(self, length: int, is_stepwise: bool) -> list[int]:
        """Half of the text as a prompt, then the shortest calls, then the rest in the longest."""
        least, most = max(self.span[0], 1), self.span[1]
        ends, sizes = [0], iter([length // 2, *[least] * _SINGLE_TOKENS] if is_stepwise else [])
        while length - ends[-1] >= least:
            ends.append(min(ends[-1] + min(max(next(sizes, most), least), most), length))
        return ends

    def _made(self, port: Port, start: int, end: int) -> np.ndarray:
        if port.name == self.mask:
            return np.ones((1, end if self.loop.grows else end - start), port.dtype)
        values = np.arange(start, end) * (port.name in _POSITIONS)
        return values.astype(port.dtype).reshape(*[1] * (len(port.shape or ()) - 1), -1)
