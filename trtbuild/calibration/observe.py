"""Reducing one sample's activations to statistics, on the CPU."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trtbuild import native
from trtbuild.calibration.statistics import WINDOW, Observation, Watch
from trtbuild.errors import InputError


@dataclass(frozen=True)
class Reduced:
    peak: float
    shape: tuple[int, ...]
    first: int = 0
    counts: np.ndarray | None = None
    moments: np.ndarray | None = None


def split_at(shape: tuple[int, ...], axis: int | None) -> tuple[int, int, int]:
    """`shape` as [outer, channel, inner]."""
    if axis is None or not shape:
        return 1, 1, math.prod(shape)
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def not_finite(tensor: str, sample: str) -> InputError:
    return InputError(
        f"Cannot calibrate {tensor!r}: the sample {sample} makes it NaN or infinite in the float model. "
        "Check that sample, and that the recipe's preprocessing matches the model's training."
    )


class Recorder:
    """An executor's observer for one sample."""

    def __init__(self, watch: Watch, sample: str) -> None:
        self.watch, self.sample = watch, sample
        self.seen: dict[str, Reduced] = {}

    def __call__(self, name: str, tensor: np.ndarray) -> None:
        values = np.asarray(tensor, np.float32, order="C")
        if name not in self.watch.histograms:
            self.seen[name] = Reduced(_as_float(native.call("peak_bits", values, values.size)), values.shape)
            return
        axis = self.watch.histograms[name]
        sizes = split_at(values.shape, axis)
        moments = np.zeros((3, sizes[1]), np.float32)
        top = native.call("channel_moments", values, values, *sizes, moments, moments)
        if not math.isfinite(peak := _as_float(top)):
            raise not_finite(name, self.sample)
        floor = max((top >> 16) - WINDOW, 0)
        counts = np.empty((top >> 16) - floor + 1, np.uint32)
        first = native.call("count_bins", values, values.size, floor, len(counts), counts)
        self.seen[name] = Reduced(peak, values.shape, floor + first, counts[first:], None if axis is None else moments)

    def observation(self) -> Observation:
        return observation_of(self.watch, self.seen)


def observation_of(watch: Watch, seen: Mapping[str, Reduced]) -> Observation:
    every = [seen[name] for name in (*watch.peaks, *watch.histograms)]
    sizes, counts, moments = [], [np.zeros(0, np.uint32)], [np.zeros((3, 0), np.float32)]
    for each in every[len(watch.peaks) :]:
        assert each.counts is not None
        width = 0 if each.moments is None else each.moments.shape[1]
        sizes.append((each.first, len(each.counts), width, math.prod(each.shape) // max(width, 1)))
        counts.append(each.counts)
        moments += [] if each.moments is None else [each.moments]
    return Observation(
        np.array([each.peak for each in every], np.float32),
        np.array(sizes, np.int64).reshape(-1, 4),
        np.concatenate(counts),
        np.concatenate(moments, axis=1),
        [list(each.shape) for each in every],
    )


def _as_float(bits: int) -> float:
    return struct.unpack("f", struct.pack("I", bits))[0]
