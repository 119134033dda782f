"""Comparing outputs with the float model's, one sample at a time.

The signal of an output is what varies between samples, so a build that gives one answer to everything scores 0 dB at
best, however close that answer is to the mean.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from trtbuild.records.interface import Feed
from trtbuild.records.interface import batch_of as batch_of
from trtbuild.records.roles import PLAIN, Role
from trtbuild.validation import kinds
from trtbuild.validation.kinds.classes import ClassScores
from trtbuild.validation.measure import CEILING_DB, Measure

_MOST_CHANNELS = 1 << 16
_GROUP_RATIO = 8  # Channels whose spreads are further apart than this are judged apart.
_STILL_POSITION = 0.1  # Of the spread among a position's own values: the least that counts as its signal.
_NEGLIGIBLE = 1e-10  # Of the strongest channel's signal.


def decibels(signal: float, noise: float) -> float:
    if not math.isfinite(noise):
        return -CEILING_DB
    if noise <= 0:
        return CEILING_DB
    return float(np.clip(10 * math.log10(max(signal, 1e-300) / noise), -CEILING_DB, CEILING_DB))


def _axes(shape: tuple[int, ...]) -> list[int]:
    """Where channels may be, in an array whose first axis is the batch: models put them second or last."""
    return [axis for axis in dict.fromkeys((1, len(shape) - 1)) if 1 < shape[axis] <= _MOST_CHANNELS]


def _per_channel(values: np.ndarray, axis: int | None) -> np.ndarray:
    if axis is None:
        return values.sum(dtype=np.float64, keepdims=True).reshape(1)
    return values.sum(axis=tuple(other for other in range(values.ndim) if other != axis), dtype=np.float64)


def as_rows(values: np.ndarray, batch: int) -> np.ndarray:
    """With at least two axes, the first of which counts samples."""
    rows = values if values.ndim and len(values) == batch else values[None]
    return rows[:, None] if rows.ndim == 1 else rows


class _Spread:
    """How a stream of arrays varies: at each position while their shapes agree, and within each channel."""

    def __init__(self, first: np.ndarray) -> None:
        self.origin = first[0].astype(np.float32)  # Subtracted, so that a large mean costs no precision.
        self.sum: np.ndarray | None = np.zeros(first.shape[1:], np.float64)
        self.squares = np.zeros(first.shape[1:], np.float64)
        self.rows = 0

    def add(self, rows: np.ndarray) -> None:
        self.rows += len(rows)
        if self.sum is None or rows.shape[1:] != self.sum.shape:
            self.sum = None
            return
        for row in rows:
            shifted = row - self.origin
            self.sum += shifted
            self.squares += np.square(shifted, dtype=np.float64)

    def variation(self) -> np.ndarray | None:
        """The sum of squares about each position's mean, as it would be about the true mean."""
        if self.sum is None or self.rows < 2:
            return None
        return np.maximum(self.squares - self.sum**2 / self.rows, 0)[None] * (self.rows / (self.rows - 1))


@dataclass
class _Sums:
    """Per channel along one axis."""

    values: np.ndarray
    squares: np.ndarray
    noise: np.ndarray
    low: np.ndarray
    high: np.ndarray
    count: int = 0


@dataclass(frozen=True)
class Group:
    axis: int | None  # None for the whole output.
    channels: np.ndarray
    signal: float  # Mean over the group's values.
    noise: float
    is_probability: bool = False

    @property
    def sqnr(self) -> float:
        return decibels(self.signal, self.noise)

    def __str__(self) -> str:
        if self.axis is None:
            return "as a whole"
        first, last, count = int(self.channels[0]), int(self.channels[-1]), len(self.channels)
        if count == 1:
            return f"channel {first} of axis {self.axis}"
        return f"{'' if last - first + 1 == count else f'{count} of '}channels {first}-{last} of axis {self.axis}"

    def noise_in(self, error: np.ndarray) -> float:
        """The mean square of `error` over this group, relative to the group's signal."""
        part = error if self.axis is None else error.take(self.channels, self.axis)
        return float(np.square(part, dtype=np.float64).mean()) / max(self.signal, 1e-300) if part.size else 0.0


class OutputComparison:
    def __init__(self, kind: str | None = None) -> None:
        self.sums: dict[int | None, _Sums] = {}
        self.spreads: list[_Spread] = []
        self.not_finite = self.wrong_shapes = self.values = self.equal = 0
        self.is_float = True
        self.tops: list[tuple[float, float]] = []  # Each sample's largest value, in the truth and there in the build.
        self.classes = ClassScores(None if kind is None else kind == "classes")

    def add(self, truth: np.ndarray, got: np.ndarray, batch: int) -> None:
        if truth.shape != got.shape:
            self.wrong_shapes += 1
            return
        if not truth.size:
            return
        self.values += truth.size
        self.is_float = truth.dtype.kind not in "iub"
        if not self.is_float:
            self.equal += int(np.count_nonzero(truth == got))
            return
        truth, got = (as_rows(each.astype(np.float32, copy=False), batch) for each in (truth, got))
        if not (np.isfinite(truth).all() and np.isfinite(got).all()):
            counted = np.isfinite(truth)  # A model may mean its infinities, as in masked logits.
            self.not_finite += int(np.count_nonzero(counted & ~np.isfinite(got)))
            counted &= np.isfinite(got)
            truth, got = np.where(counted, truth, 0), np.where(counted, got, 0)
        if not self.spreads:
            self.spreads = [_Spread(truth), _Spread(got)]
            for axis in (None, *_axes(truth.shape)):
                width = 1 if axis is None else truth.shape[axis]
                self.sums[axis] = _Sums(
                    np.zeros(width), np.zeros(width), np.zeros(width), np.full(width, np.inf), np.full(width, -np.inf)
                )
        for spread, rows in zip(self.spreads, (truth, got), strict=True):
            spread.add(rows)
        self._add_sums(truth, got)
        flat_truth, flat_got = truth.reshape(len(truth), -1), got.reshape(len(got), -1)
        self.tops += zip(flat_truth.max(axis=1).tolist(), flat_got.max(axis=1).tolist(), strict=True)
        if flat_truth.shape[1] == truth.shape[1] > 1:
            self.classes.add(flat_truth, flat_got)

    @property
    def is_sound(self) -> bool:
        return not (self.not_finite or self.wrong_shapes)

    def _add_sums(self, truth: np.ndarray, got: np.ndarray) -> None:
        squares, noise = np.square(truth, dtype=np.float64), np.square(got - truth, dtype=np.float64)
        for axis, sums in list(self.sums.items()):
            if axis is not None and (axis >= truth.ndim or truth.shape[axis] != len(sums.values)):
                del self.sums[axis]  # It counts tokens or boxes, not channels.
                continue
            others = tuple(other for other in range(truth.ndim) if other != axis)
            sums.values += _per_channel(truth, axis)
            sums.squares += _per_channel(squares, axis)
            sums.noise += _per_channel(noise, axis)
            sums.low, sums.high = np.minimum(sums.low, truth.min(others)), np.maximum(sums.high, truth.max(others))
            sums.count += truth.size // len(sums.values)

    def channels(self, axis: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean signal and mean noise."""
        sums, variation = self.sums[axis], self.spreads[0].variation()
        power = sums.squares / sums.count
        signal = np.maximum(power - (sums.values / sums.count) ** 2, 0)
        if variation is not None:
            # The longer of two axes counts positions. One that hardly varies, as in padding, is in no other unit.
            is_positions = len(self.sums) > 2 and axis == max(self.sums, key=lambda each: len(self.sums[each].values))
            signal = np.maximum(_per_channel(variation, axis) / sums.count, _STILL_POSITION * signal * is_positions)
        # What does not vary in the float model either must only keep its value.
        signal = np.where(signal <= 1e-12 * power, power, signal)
        # Trained models have channels that are all but zero, such as 1e-9 beside 1. Those need only stay small.
        return np.maximum(signal, min(_NEGLIGIBLE * signal.max(), 1e-8)), sums.noise / sums.count

    def groups(self) -> Iterator[Group]:
        """The whole output, then the channels of each axis in groups of like kind and spread."""
        for axis, sums in self.sums.items():
            signal, noise = self.channels(axis)
            is_probability = (sums.low >= 0) & (sums.high <= 1)
            # Among probabilities, and after a ReLU, a small spread means a rare event and not another unit.
            is_rectified, live = sums.low == 0, np.flatnonzero(signal > 0)
            sets = [live[is_rectified[live]], live[(is_probability & ~is_rectified)[live]]]
            rest = live[~(is_probability | is_rectified)[live]]
            rest = rest[np.argsort(-signal[rest], kind="stable")]
            while rest.size:
                alike = signal[rest] * _GROUP_RATIO**2 >= signal[rest[0]]
                sets, rest = [*sets, np.sort(rest[alike])], rest[~alike]
            sets = [channels for channels in sets if channels.size]
            if axis is None:
                yield Group(None, live, max(float(signal[0]), 1e-12), float(noise[0]), bool(is_probability[0]))
            elif len(sets) > 1:
                for channels in sets:
                    means = float(signal[channels].mean()), float(noise[channels].mean())
                    yield Group(axis, channels, *means)

    def variation_kept(self) -> float:
        """How much the build's output varies between samples, as a share of the float model's spread."""
        truth, got = (spread.variation() for spread in self.spreads)
        return 1.0 if truth is None or got is None or not truth.sum() else math.sqrt(got.sum() / truth.sum())


@dataclass
class Comparison:
    roles: Sequence[Role] = ()
    outputs: dict[str, OutputComparison] = field(default_factory=dict)
    samples: int = 0
    late: "Comparison | None" = None  # Of the last calls of long sequences alone, where drift has had its time.
    _measures: dict[int, Measure] = field(default_factory=dict)  # By the place of their role.

    def add(
        self, truth: Feed, got: Feed, batch: int, feed: Feed | None = None, unordered: Collection[str] = ()
    ) -> None:
        """Of the `unordered` outputs only their measure sees anything."""
        self.samples += batch
        got = {name: each.astype(np.float32) if each.dtype.name == "bfloat16" else each for name, each in got.items()}
        for name in (name for name in got if name not in unordered):
            if name not in self.outputs:
                self.outputs[name] = OutputComparison(self.kind_of(name))
            self.outputs[name].add(truth[name], got[name], batch)
        for index, role in enumerate(self.roles):
            is_sound = all(name in got and (name in unordered or self.outputs[name].is_sound) for name in role.outputs)
            if is_sound and role.kind not in PLAIN:
                self._measures.setdefault(index, kinds.measure_for(role)).add(truth, got, feed or {})

    def kind_of(self, name: str) -> str | None:
        return next((role.kind for role in self.roles if name in role.outputs), None)

    @property
    def measures(self) -> list[Measure]:
        """Those that have seen enough to tell."""
        return [each for each in self._measures.values() if each.is_telling]

    @property
    def plain(self) -> dict[str, OutputComparison]:
        """The outputs that none of `measures` judges."""
        measured = {name for each in self.measures for name in each.role.outputs}
        return {name: output for name, output in self.outputs.items() if name not in measured}
