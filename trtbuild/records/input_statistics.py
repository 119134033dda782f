"""A few statistics of an input's samples, which give none of them away, and inputs that are drawn from those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trtbuild.records import made_up_pictures
from trtbuild.records.interface import Feed, Port
from trtbuild.support.packing import dtype_named

_MOST_CHANNELS = 1024
# Along each long axis, values also drift in this many steps: a network would average plain noise away.
_STRETCHES = (2, 8)


@dataclass(frozen=True)
class InputStatistics:
    low: float = -3.0
    high: float = 3.0
    axis: int = 0  # Of the channels, if there are several means.
    means: list[float] = field(default_factory=lambda: [0.0])
    spreads: list[float] = field(default_factory=lambda: [1.0])
    constant: list[float] | None = None  # One call's values, where the recipe gives them.

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray], is_constant: bool) -> "InputStatistics":
        arrays = [each.astype(np.float32) if each.dtype.name == "bfloat16" else each for each in arrays]
        first, filled = arrays[0], [each for each in arrays if each.size]
        if is_constant:
            return cls(constant=first.astype(float).ravel().tolist())
        if not filled:
            return cls()
        low, high = float(min(each.min() for each in filled)), float(max(each.max() for each in filled))
        if first.dtype.kind != "f":  # Anything finer would spell out tokens.
            return cls(low, high)
        axes = {1, first.ndim - 1} if first.ndim > 1 else set()
        steady = [
            a for a in sorted(axes) if all(1 < each.shape[a] == first.shape[a] <= _MOST_CHANNELS for each in filled)
        ]
        axis = min(steady, key=lambda each: first.shape[each], default=0)
        rows = [
            np.moveaxis(each, axis, -1).reshape(-1, first.shape[axis]) if axis else each.reshape(-1, 1)
            for each in filled
        ]
        values = np.concatenate([each[:: len(each) // 4096 | 1] for each in rows]).astype(np.float64)
        low, high = _rough([low, high])
        return cls(low, high, axis, _rough(values.mean(axis=0)), _rough(values.std(axis=0)))

    def draw(self, shape: tuple[int, ...], dtype: np.dtype, random: "np.random.Generator") -> np.ndarray:
        if self.constant is not None:
            return np.resize(self.constant, shape).astype(dtype)
        channels = made_up_pictures.channel_axis(shape)
        if dtype == np.uint8 and channels and self.high > 1:
            pixels = 0.5 + made_up_pictures.painted(shape, channels, random) / 4
            return np.asarray(self.low + (self.high - self.low) * pixels.clip(0, 1), dtype)
        if dtype.kind in "iub":
            whole = random.integers(int(self.low), int(self.high), shape, endpoint=True)
            is_mask = self.high == 1 and shape
            return np.asarray(np.sort(whole)[..., ::-1] if is_mask else whole, dtype, order="C")
        fits = self.axis and shape[self.axis : self.axis + 1] == (len(self.means),)
        along = [-1 if axis == self.axis else 1 for axis in range(len(shape))]
        mean, spread = (np.reshape(each, along) if fits else np.mean(each) for each in (self.means, self.spreads))
        if channels:
            values = made_up_pictures.painted(shape, channels, random)
        else:
            layers = [random.standard_normal(shape), *(_drift(shape, each, self.axis, random) for each in _STRETCHES)]
            values = sum(layers) / np.sqrt(len(layers))
        return np.asarray((mean + spread * values).clip(self.low, self.high), dtype)


def _rough(values: Sequence[float] | np.ndarray) -> list[float]:
    return [float(f"{value:.3g}") for value in values]


def _drift(shape: tuple[int, ...], steps: int, channels: int, random: "np.random.Generator") -> np.ndarray:
    coarse = [size if axis in (0, channels) else min(size, steps) for axis, size in enumerate(shape)]
    return random.standard_normal(coarse)[
        np.ix_(*(np.arange(size) * few // size for size, few in zip(shape, coarse, strict=True)))
    ]


def made_up_feeds(
    ports: Sequence[Port],
    profile: Mapping[str, Sequence[Sequence[int]]],
    known: Mapping[str, InputStatistics],
    count: int,
) -> list[Feed]:
    """Calls at the profile's best shape, with its smallest batch. Without statistics, integers are 0 or 1."""
    random = np.random.default_rng(0)

    def one(port: Port) -> np.ndarray:
        least, best, _ = profile.get(port.name) or [[int(dim) for dim in port.shape or []]] * 3
        dtype = dtype_named(port.dtype)
        usual = InputStatistics(0, 1) if dtype.kind in "iub" else InputStatistics()
        return known.get(port.name, usual).draw((*least[:1], *best[1:]), dtype, random)

    return [{port.name: one(port) for port in ports} for _ in range(count)]
