"""What one pass over the data learns about each tensor. None of it depends on the algorithm.

Magnitudes are counted by the top 16 bits of their float32: 128 bins to an octave. That needs no range in advance,
and histograms merge by addition, in any order.
"""

import itertools
import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

PASSING = "/passing"  # After the name of a skip connection: the part of it that matters. See `skips`.
BINS = 1 << 15
INFINITY_BIN = 0x7F80
WINDOW = 24 * 128  # Bins counted below a tensor's largest: 24 octaves. Smaller values count as zero.


def bin_of(magnitude: float) -> int:
    return int(np.float32(magnitude).view(np.uint32) >> 16)


@dataclass(frozen=True)
class Histogram:
    """The magnitudes of a tensor's nonzero values."""

    first: int  # The bin of `counts[0]`.
    counts: np.ndarray
    peak: float

    @classmethod
    def of(cls, counts: np.ndarray, least: int, peak: float) -> "Histogram":
        """From the counts of all BINS, of which those from `least` on are kept: as a view, if they are int64."""
        occupied = least + np.flatnonzero(counts[least : bin_of(peak) + 1])
        first, end = (int(occupied[0]), occupied[-1] + 1) if occupied.size else (0, 0)
        return cls(first, counts[first:end].astype(np.int64, copy=False), peak)

    @property
    def edges(self) -> np.ndarray:
        bins = np.arange(self.first, self.first + len(self.counts) + 1, dtype=np.uint32)
        return np.minimum((bins << 16).view(np.float32).astype(np.float64), self.peak)


@dataclass(frozen=True)
class Channels:
    peaks: np.ndarray  # The largest magnitude of each channel.
    runners_up: np.ndarray  # The same without the sample that holds it: how far an unseen sample may reach past.
    dips: np.ndarray  # How far each channel goes below 0.
    squares: np.ndarray  # Sums of squares.
    count: int  # Values in each channel.


@dataclass(frozen=True)
class Statistics:
    peaks: dict[str, float]  # The largest finite magnitude of every observed tensor.
    histograms: dict[str, Histogram]
    channels: dict[str, Channels]
    shapes: dict[str, list[int]]  # In the first sample.


@dataclass(frozen=True)
class Watch:
    """What to record: a peak for each tensor of `peaks`, and more for those of `histograms`."""

    peaks: list[str]
    histograms: dict[str, int | None]  # Tensor to the axis of its channels, where they are wanted.

    @cached_property
    def observed(self) -> set[str]:
        return {*self.peaks, *self.histograms}

    @property
    def key(self) -> list[object]:
        return [self.peaks, list(self.histograms.items())]  # Observations are stored in this order.


@dataclass(frozen=True)
class Observation:
    """One sample's statistics, in a few flat arrays that are quick to store. Tensors are in the order of `shapes`."""

    shapes: dict[str, list[int]]
    peaks: np.ndarray
    spans: np.ndarray  # For each histogram: its first bin, and how many entries it has in `counts`.
    counts: np.ndarray  # An entry with the top bit set stands for that many empty bins.
    widths: np.ndarray  # For each histogram: how many channels it has in `moments`, and the values in one.
    moments: np.ndarray  # Peaks, dips and sums of squares, [3, all channels].


def merge(watch: Watch, observations: Iterable[Observation]) -> Statistics:
    """Floats are summed in the order given."""
    from trtbuild.kernels import loader

    # A bare map takes memory only where it is written, which is a tenth of the bins.
    counts = np.frombuffer(mmap.mmap(-1, 8 * BINS * len(watch.histograms) + 8), np.int64)[1:].reshape(-1, BINS)
    least = np.full(len(counts), BINS)
    first = next(observations := iter(observations))
    peaks, values = np.zeros_like(first.peaks), np.zeros(len(counts), np.int64)
    (tops, seconds, dips), squares = np.zeros_like(first.moments), np.zeros(first.moments.shape[1])
    for seen in itertools.chain([first], observations):
        np.maximum(peaks, seen.peaks, out=peaks)
        seconds = np.maximum(seconds, np.minimum(tops, seen.moments[0]))
        tops, dips = np.maximum(tops, seen.moments[0]), np.maximum(dips, seen.moments[1])
        squares += seen.moments[2]
        values += seen.widths[:, 1]
        least = np.where(seen.spans[:, 1], np.minimum(least, seen.spans[:, 0]), least)
        loader.call("add_counts", counts, BINS, seen.spans, len(counts), seen.counts)
    peak_of = dict(zip(first.shapes, peaks.tolist(), strict=True))
    rows = {name: row for row, name in enumerate(filter(watch.histograms.__contains__, first.shapes))}
    by_tensor = (np.split(each, np.cumsum(first.widths[:, 0]))[:-1] for each in (tops, seconds, dips, squares))
    channels = list(itertools.starmap(Channels, zip(*by_tensor, values.tolist(), strict=True)))
    return Statistics(
        {name: peak_of[name] for name in (*watch.peaks, *watch.histograms)},
        {name: Histogram.of(counts[rows[name]], least[rows[name]], peak_of[name]) for name in watch.histograms},
        {name: channels[rows[name]] for name, axis in watch.histograms.items() if axis is not None},
        first.shapes,
    )
