"""What one pass over the data learns about each tensor. None of it depends on the algorithm.

Magnitudes are counted by the top 16 bits of their float32: 128 bins to an octave. That needs no range in advance,
and histograms merge by addition, in any order.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

WINDOW = 24 * 128  # Bins counted below a tensor's largest: 24 octaves. Smaller values count as zero.


def trimmed(counts: np.ndarray, floor: int) -> tuple[int, np.ndarray]:
    """The first occupied bin above `floor`, and the counts from there to the last."""
    occupied = np.flatnonzero(counts[1:]) + 1
    return (floor + int(occupied[0]), counts[occupied[0] : occupied[-1] + 1]) if occupied.size else (0, counts[:0])


@dataclass(frozen=True)
class Histogram:
    """The magnitudes of a tensor's nonzero values."""

    first: int  # The bin of `counts[0]`.
    counts: np.ndarray
    peak: float

    @property
    def edges(self) -> np.ndarray:
        bins = np.arange(self.first, self.first + len(self.counts) + 1, dtype=np.uint32)
        return np.minimum((bins << 16).view(np.float32).astype(np.float64), self.peak)

    def __add__(self, other: "Histogram") -> "Histogram":
        if not len(self.counts) or not len(other.counts):
            return self if len(self.counts) else other
        first = min(self.first, other.first)
        counts = np.zeros(max(each.first + len(each.counts) for each in (self, other)) - first, np.int64)
        for each in (self, other):
            counts[each.first - first :][: len(each.counts)] += each.counts
        return Histogram(first, counts, max(self.peak, other.peak))


@dataclass(frozen=True)
class Channels:
    peaks: np.ndarray  # The largest magnitude of each channel.
    runners_up: np.ndarray  # The same without the sample that holds it: how far an unseen sample may reach past.
    dips: np.ndarray  # How far each channel goes below 0.
    squares: np.ndarray  # Sums of squares.
    count: int  # Values in each channel.

    def __add__(self, other: "Channels") -> "Channels":
        second = np.maximum(np.minimum(self.peaks, other.peaks), np.maximum(self.runners_up, other.runners_up))
        squares = np.add(self.squares, other.squares, dtype=np.float64)
        peaks, dips = np.maximum(self.peaks, other.peaks), np.maximum(self.dips, other.dips)
        return Channels(peaks, second, dips, squares, self.count + other.count)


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


@dataclass(frozen=True)
class Observation:
    """One sample's statistics, in a few flat arrays that are quick to store. Tensors are in the Watch's order."""

    peaks: np.ndarray  # Of `Watch.peaks`, then of `Watch.histograms`.
    sizes: np.ndarray  # For each histogram: its first bin, its bins, its channels, and the values in a channel.
    counts: np.ndarray
    moments: np.ndarray  # Peaks, dips and sums of squares, [3, all channels].
    shapes: list[list[int]]


def merge(watch: Watch, observations: Iterable[Observation]) -> Statistics:
    """Floats are summed in the order given."""
    histograms: dict[str, Histogram] = {}
    channels: dict[str, Channels] = {}
    shapes: dict[str, list[int]] = {}
    peaks = np.zeros(len(watch.peaks) + len(watch.histograms), np.float32)
    for seen in observations:
        np.maximum(peaks, seen.peaks, out=peaks)
        shapes = shapes or dict(zip([*watch.peaks, *watch.histograms], seen.shapes, strict=True))
        bin_at = channel_at = 0
        rows = zip(watch.histograms, seen.sizes.tolist(), seen.peaks[len(watch.peaks) :].tolist(), strict=True)
        for name, (first, bins, width, count), peak in rows:
            histogram = Histogram(first, seen.counts[bin_at : (bin_at := bin_at + bins)], peak)
            histograms[name] = histograms[name] + histogram if name in histograms else histogram
            if width:
                tops, dips, squares = seen.moments[:, channel_at : (channel_at := channel_at + width)]
                each = Channels(tops, np.zeros_like(tops), dips, squares, count)
                channels[name] = channels[name] + each if name in channels else each
    return Statistics(
        dict(zip([*watch.peaks, *watch.histograms], peaks.tolist(), strict=True)), histograms, channels, shapes
    )
