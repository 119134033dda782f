"""The loops that touch every value, for Numba to compile. Call them through `native`.

They take pointers, allocate nothing and raise nothing, so their machine code runs without Numba and without the
interpreter's lock.
"""

from typing import Any

import numba
import numpy as np
from numba.types import CPointer, float32, int64, uint16, uint32

_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_LANES = 4  # Neighbours often share a bin, and would wait for each other's increment in one histogram.
_STRIDE = 3096  # At least the number of bins, and no power of two, so that lanes do not collide in the cache.
_BLOCK = 2048
_BITS, _FLOATS = CPointer(uint32), CPointer(float32)


def _on_stack(kind: Any, count: int) -> Any:
    """A compiled function that gives a pointer to `count` values."""

    @numba.extending.intrinsic
    def allocate(_: Any) -> Any:
        def emit(context: Any, builder: Any, *_: Any) -> Any:
            return numba.core.cgutils.alloca_once(builder, context.get_data_type(kind), count)

        return CPointer(kind)(), emit

    return allocate


_lanes, _block = _on_stack(uint32, _LANES * _STRIDE), _on_stack(uint16, _BLOCK)


@numba.cfunc(int64(_BITS, int64), error_model="numpy")
def peak_bits(bits: Any, size: int) -> Any:
    """The bits of the largest finite magnitude. Float32 magnitudes sort as their bits do."""
    top = np.uint32(0)
    for index in range(size):
        magnitude = np.uint32(bits[index] & np.uint32(_MAGNITUDE))
        top = max(top, magnitude if magnitude < np.uint32(_INFINITY) else np.uint32(0))
    return top


@numba.cfunc(
    int64(_BITS, _FLOATS, int64, int64, int64, _BITS, _FLOATS), error_model="numpy", fastmath={"reassoc", "contract"}
)
def channel_moments(bits: Any, values: Any, outer: int, channels: int, inner: int, extremes: Any, sums: Any) -> Any:
    """For [outer, channel, inner] float32: each channel's largest magnitude, deepest dip below 0 and sum of squares.

    `bits` and `values` are one array, and so are `extremes` and `sums`: [3, channel] zeros. Returns the peak's bits.
    """
    for first in range(outer):
        start = first * channels * inner
        if inner == 1:
            for channel in range(channels):
                extremes[channel] = max(extremes[channel], np.uint32(bits[start + channel] & np.uint32(_MAGNITUDE)))
            for channel in range(channels):  # With its sign bit, the most negative value has the largest bits.
                extremes[channels + channel] = max(extremes[channels + channel], bits[start + channel])
            for channel in range(channels):
                sums[2 * channels + channel] += values[start + channel] * values[start + channel]
            continue
        for channel in range(channels):
            top, dip, total = extremes[channel], extremes[channels + channel], np.float32(0)
            for index in range(start + channel * inner, start + (channel + 1) * inner):
                top = max(top, np.uint32(bits[index] & np.uint32(_MAGNITUDE)))
                dip = max(dip, bits[index])
                total += values[index] * values[index]
            extremes[channel], extremes[channels + channel] = top, dip
            sums[2 * channels + channel] += total
    top = np.uint32(0)
    for channel in range(channels):
        top, dip = max(top, extremes[channel]), extremes[channels + channel]
        extremes[channels + channel] = dip & _MAGNITUDE if dip > _MAGNITUDE else 0
    return top


@numba.cfunc(int64(_BITS, int64, int64, int64, _BITS), error_model="numpy")
def count_bins(bits: Any, size: int, floor: int, bins: int, counts: Any) -> Any:
    """Count the top 16 bits of each magnitude, less `floor`. Index 0 holds all at or below `floor`.

    Returns the first occupied index after 0, or `bins` if there is none.
    """
    lanes, block, low = _lanes(), _block(), np.uint16(floor)
    for index in range(_LANES * _STRIDE):
        lanes[index] = 0
    for start in range(0, size, _BLOCK):
        length = min(size - start, _BLOCK)
        for index in range(length):
            top = np.uint16(np.uint16(bits[start + index] >> np.uint32(16)) & np.uint16(0x7FFF))
            block[index] = np.uint16(max(top, low) - low)
        for index in range(length // _LANES):
            for lane in range(_LANES):
                lanes[block[index * _LANES + lane] + lane * _STRIDE] += 1
        for index in range(length - length % _LANES, length):
            lanes[block[index]] += 1
    for index in range(bins):
        counts[index] = lanes[index] + lanes[index + _STRIDE] + lanes[index + 2 * _STRIDE] + lanes[index + 3 * _STRIDE]
    first = 1
    while first < bins and not counts[first]:
        first += 1
    return first


@numba.cfunc(int64(_FLOATS, _FLOATS, _FLOATS, int64, int64, int64), error_model="numpy")
def round_panel(targets: Any, errors: Any, feedback: Any, groups: int, inputs: int, outputs: int) -> Any:
    """Round each input's weights in turn, and pass their errors on to the later inputs by `feedback`.

    `targets` and `errors` are [group, input, output]. They come as the weights, with and without the feedback of
    earlier panels, and leave as the codes and what those miss.
    """
    for group in range(groups):
        for first in range(inputs):
            row = (group * inputs + first) * outputs
            for output in range(row, row + outputs):
                targets[output] = min(max(np.rint(targets[output]), np.float32(-127)), np.float32(127))
                errors[output] -= targets[output]
            for later in range(first + 1, inputs):
                share, other = feedback[(group * inputs + first) * inputs + later], (group * inputs + later) * outputs
                for output in range(outputs):
                    targets[other + output] += share * errors[row + output]
    return 0
