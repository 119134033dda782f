"""A tensor's histogram after smoothing, with no second pass over the samples.

Its largest values follow exactly from each channel's extremes, and all the others are estimated from a sketch.
"""

import numpy as np

from trtbuild.calibration.statistics import BINS, WINDOW, Channels, Histogram, bin_of
from trtbuild.quantize.plan import Multiplier

_TELLING = 16  # Sketched values above a magnitude: with fewer, their number is mostly chance.


def extremes(seen: Channels, multiplier: Multiplier) -> np.ndarray:
    """Magnitudes that the tensor is known to have after `multiplier`, the largest among them."""
    factors = multiplier.factors.reshape(-1)
    if multiplier.offsets is None:
        return np.concatenate([seen.peaks * factors, seen.runners_up * factors])
    offsets = multiplier.offsets.reshape(-1)  # Only a channel whose peak is positive has one.
    lows = (offsets - seen.dips * factors)[(offsets != 0) & (seen.dips > 0)]
    highs = [(each * factors + offsets)[each > seen.dips * (offsets != 0)] for each in (seen.peaks, seen.runners_up)]
    return np.abs(np.concatenate([lows, *highs]))


def histogram(sketch: np.ndarray, seen: Channels, multiplier: Multiplier) -> Histogram:
    """`sketch` is [row, channel], from before `multiplier`."""
    offsets = None if multiplier.offsets is None else multiplier.offsets.reshape(-1)
    values, known = np.abs(Multiplier(multiplier.factors.reshape(-1), offsets)(sketch)), extremes(seen, multiplier)
    peak = float(max(values.max(initial=0), known.max(initial=0)))
    least, weight = max(bin_of(peak) - WINDOW, 0) + 1, seen.count / max(len(sketch), 1)
    sketched, certain = _at_or_above(values), _at_or_above(known)
    above = sketched * weight
    if weight > 1:
        above = np.maximum(above, certain)
        # Between the last bin that the sketch can tell of and the peak, tails fall about as a power of the magnitude.
        start, end = max(int(np.count_nonzero(sketched >= _TELLING)) - 1, least), bin_of(peak) + 1
        if start < end:
            above[start:end] = np.maximum(np.geomspace(above[start], above[end - 1], end - start), certain[start:end])
    return Histogram.of(-np.diff(np.rint(above), append=0), least, peak)


def _at_or_above(magnitudes: np.ndarray) -> np.ndarray:
    """For each bin."""
    bins = np.asarray(magnitudes, np.float32).reshape(-1).view(np.uint32) >> 16
    return np.cumsum(np.bincount(bins, minlength=BINS)[::-1])[::-1]
