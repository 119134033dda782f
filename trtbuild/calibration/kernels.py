"""The loops that touch every activation value. Compiled, and run outside the interpreter's lock."""

import numba
import numpy as np

_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_LANES = 4  # Neighbours often share a bin, and would wait for each other's increment in one histogram.
_STRIDE = 3096  # At least the number of bins, and no power of two, so that lanes do not collide in the cache.


@numba.njit(nogil=True, cache=True)
def peak_bits(bits: np.ndarray) -> int:
    """The bits of the largest finite magnitude. Float32 magnitudes sort as their bits do."""
    top = np.uint32(0)
    for index in range(bits.size):
        magnitude = np.uint32(bits[index] & np.uint32(_MAGNITUDE))
        top = max(top, magnitude if magnitude < np.uint32(_INFINITY) else np.uint32(0))
    return int(top)


@numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def channel_moments(values: np.ndarray) -> np.ndarray:
    """For [outer, channel, inner] float32: each channel's largest magnitude, deepest dip below 0 and sum of squares."""
    outer, channels, inner = values.shape
    bits, moments = values.view(np.uint32), np.zeros((3, channels), np.float32)
    # With its sign bit, the most negative value has the largest bits.
    peaks, dips, squares = moments[0].view(np.uint32), moments[1].view(np.uint32), moments[2]
    for first in range(outer):
        if inner == 1:
            row_bits, row = bits[first].reshape(channels), values[first].reshape(channels)
            for channel in range(channels):
                peaks[channel] = max(peaks[channel], np.uint32(row_bits[channel] & np.uint32(_MAGNITUDE)))
                dips[channel] = max(dips[channel], row_bits[channel])
                squares[channel] += row[channel] * row[channel]
            continue
        for channel in range(channels):
            row_bits, row = bits[first, channel], values[first, channel]
            top, dip, total = peaks[channel], dips[channel], np.float32(0)
            for index in range(inner):
                top = max(top, np.uint32(row_bits[index] & np.uint32(_MAGNITUDE)))
                dip = max(dip, row_bits[index])
                total += row[index] * row[index]
            peaks[channel], dips[channel] = top, dip
            squares[channel] += total
    for channel in range(channels):
        moments[1, channel] = max(-moments[1, channel], np.float32(0))
    return moments


@numba.njit(nogil=True, cache=True)
def count_bins(bits: np.ndarray, floor: int, bins: int) -> np.ndarray:
    """Counts of the top 16 bits of each magnitude, less `floor`. Index 0 holds all at or below `floor`."""
    lanes = np.zeros(_LANES * _STRIDE, np.uint32)
    block = np.empty(2048, np.uint16)
    low = np.uint16(floor)
    for start in range(0, bits.size, block.size):
        chunk = bits[start : start + block.size]
        for index in range(chunk.size):
            top = np.uint16(np.uint16(chunk[index] >> np.uint32(16)) & np.uint16(0x7FFF))
            block[index] = np.uint16(max(top, low) - low)
        whole = chunk.size // _LANES
        for index in range(whole):
            for lane in range(_LANES):
                lanes[np.uint64(block[index * _LANES + lane]) + np.uint64(lane * _STRIDE)] += 1
        for index in range(whole * _LANES, chunk.size):
            lanes[block[index]] += 1
    counts = np.zeros(bins, np.uint32)
    for lane in range(_LANES):
        for index in range(counts.size):
            counts[index] += lanes[lane * _STRIDE + index]
    return counts
