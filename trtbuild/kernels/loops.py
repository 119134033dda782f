"""The loops that touch every value, for Numba to compile. Call them through `loader`.

They take pointers, allocate nothing and raise nothing, so their machine code runs without Numba and without the
interpreter's lock.
"""

from typing import Any

import numba
import numpy as np
from numba.types import CPointer, float32, int16, int64, uint16, uint32

_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_LANES = 4  # Neighbours often share a bin, and would wait for each other's increment in one histogram.
_STRIDE = 3096  # At least the number of bins, and no power of two, so that lanes do not collide in the cache.
_BLOCK = 2048
_GAP = 1 << 31  # See `Observation.counts`.
_BITS, _FLOATS, _INTEGERS = CPointer(uint32), CPointer(float32), CPointer(int64)
_ANY_ORDER = {"reassoc", "contract"}
_inlined = numba.njit(inline="always")


def _on_stack(kind: Any, count: int) -> Any:
    """A compiled function that gives a pointer to `count` values."""

    @numba.extending.intrinsic
    def allocate(_: Any) -> Any:
        def emit(context: Any, builder: Any, *_: Any) -> Any:
            return numba.core.cgutils.alloca_once(builder, context.get_data_type(kind), count)

        return CPointer(kind)(), emit

    return allocate


def _at(kind: Any) -> Any:
    """A compiled function that makes a pointer of an address."""

    @numba.extending.intrinsic
    def convert(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(kind))

        return kind(address), emit

    return convert


_lanes, _block = _on_stack(uint32, _LANES * _STRIDE), _on_stack(uint16, _BLOCK)
_bits_at, _floats_at = _at(_BITS), _at(_FLOATS)


@_inlined
def _peak(bits: Any, size: int) -> Any:
    """The bits of the largest finite magnitude. Float32 magnitudes sort as their bits do."""
    top = np.uint32(0)
    for index in range(size):
        magnitude = np.uint32(bits[index] & np.uint32(_MAGNITUDE))
        top = max(top, magnitude if magnitude < np.uint32(_INFINITY) else np.uint32(0))
    return top


@_inlined
def _moments(bits: Any, values: Any, outer: int, channels: int, inner: int, tops: Any, dips: Any, sums: Any) -> Any:
    """For [outer, channel, inner]: each channel's largest magnitude, deepest dip below 0 and sum of squares.

    Returns the peak's bits.
    """
    for first in range(outer):
        start = first * channels * inner
        if inner == 1:
            for channel in range(channels):
                tops[channel] = max(tops[channel], np.uint32(bits[start + channel] & np.uint32(_MAGNITUDE)))
            for channel in range(channels):  # With its sign bit, the most negative value has the largest bits.
                dips[channel] = max(dips[channel], bits[start + channel])
            for channel in range(channels):
                sums[channel] += values[start + channel] * values[start + channel]
            continue
        for channel in range(channels):
            top, dip, total = tops[channel], dips[channel], np.float32(0)
            for index in range(start + channel * inner, start + (channel + 1) * inner):
                top = max(top, np.uint32(bits[index] & np.uint32(_MAGNITUDE)))
                dip = max(dip, bits[index])
                total += values[index] * values[index]
            tops[channel], dips[channel] = top, dip
            sums[channel] += total
    top = np.uint32(0)
    for channel in range(channels):
        top, dip = max(top, tops[channel]), dips[channel]
        dips[channel] = dip & _MAGNITUDE if dip > _MAGNITUDE else 0
    return top


@_inlined
def _count(bits: Any, size: int, floor: int, last: int, counts: Any) -> Any:
    """Count the top 16 bits of each magnitude above `floor`. Returns the first occupied bin, and the entries."""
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
    for index in range(last - floor + 1):
        lanes[index] += lanes[index + _STRIDE] + lanes[index + 2 * _STRIDE] + lanes[index + 3 * _STRIDE]
    first = floor + 1
    while first <= last and not lanes[first - floor]:
        first += 1
    entries = gap = 0
    for index in range(first - floor, last - floor + 1):
        if lanes[index] and gap:
            counts[entries], entries, gap = _GAP + gap, entries + 1, 0
        counts[entries] = lanes[index]
        entries, gap = entries + (lanes[index] != 0), gap + (lanes[index] == 0)
    return first, entries


@numba.cfunc(int64(_INTEGERS, int64, int64, int64, int64, _INTEGERS, int64), error_model="numpy", fastmath=_ANY_ORDER)
def summarize(tensors: Any, count: int, moments: int, width: int, counts: int, found: Any, window: int) -> Any:
    """Each row of `tensors` is the address of float32 values and their [outer, channel, inner].

    Its row of `found` gets the peak's bits, the first bin and the number of entries. Those follow each other at the
    address `counts`, and the channels at `moments`, which holds [3, width] zeros. 0 channels ask for a peak alone.
    """
    for row in range(count):
        address, bits = tensors[4 * row], _bits_at(tensors[4 * row])
        outer, channels, inner = tensors[4 * row + 1], tensors[4 * row + 2], tensors[4 * row + 3]
        if not channels:
            found[3 * row] = _peak(bits, outer * inner)
            continue
        tops, dips, sums = _bits_at(moments), _bits_at(moments + 4 * width), _floats_at(moments + 8 * width)
        top = np.int64(_moments(bits, _floats_at(address), outer, channels, inner, tops, dips, sums))
        last = top >> 16
        first, entries = _count(bits, outer * channels * inner, max(last - window, 0), last, _bits_at(counts))
        found[3 * row], found[3 * row + 1], found[3 * row + 2] = top, first, entries
        moments, counts = moments + 4 * channels, counts + 4 * entries
    return 0


@numba.cfunc(int64(_INTEGERS, int64, _INTEGERS, int64, _BITS), error_model="numpy")
def add_counts(totals: Any, bins: int, spans: Any, count: int, counts: Any) -> Any:
    """Add `counts` to `totals`, which is [count, bins]. `spans` has each row's first bin and number of entries."""
    start = 0
    for row in range(count):
        first, length = row * bins + spans[2 * row], spans[2 * row + 1]
        for index in range(start, start + length):
            is_gap = counts[index] >= _GAP
            totals[first] += 0 if is_gap else counts[index]
            first += counts[index] - _GAP if is_gap else 1
        start += length
    return 0


@numba.cfunc(int64(_FLOATS, _INTEGERS, int64, int64, int64, _FLOATS), error_model="numpy")
def gather(values: Any, places: Any, count: int, channels: int, stride: int, found: Any) -> Any:
    """Fill `found`, [place, channel]. `places` are in the first channel, or -1 to skip; channels are `stride` apart."""
    for index in range(count):
        place, start = places[index], index * channels
        for channel in range(channels if place >= 0 else 0):
            found[start + channel] = values[place + channel * stride]
    return 0


@numba.cfunc(int64(int64, int64, int64, int64, CPointer(int16), int64), error_model="numpy")
def narrow(address: int, rows: int, taps: int, channels: int, codes: Any, peaks: int) -> Any:
    """From floats of [row, tap, channel] to `codes` of [row, channel, tap], where 32767 is each channel's peak.

    `peaks` is the address of the least that they may be, and gets them.
    """
    values, bits, tops, units = _floats_at(address), _bits_at(address), _bits_at(peaks), _floats_at(peaks)
    for index in range(rows * taps):
        start = index * channels
        for channel in range(channels):
            tops[channel] = max(tops[channel], np.uint32(bits[start + channel] & np.uint32(_MAGNITUDE)))
    for index in range(rows * taps):
        start, first = index * channels, (index - index % taps) * channels + index % taps
        for channel in range(channels):
            values[start + channel] = np.rint(values[start + channel] / units[channel] * np.float32(32767))
        for channel in range(channels):
            codes[first + channel * taps] = np.int32(values[start + channel])
    return 0


@numba.cfunc(int64(_FLOATS, int64, int64, _FLOATS, _FLOATS, int64, _FLOATS), error_model="numpy")
def rounding_errors(rows: Any, count: int, width: int, factors: Any, offsets: Any, top: int, totals: Any) -> Any:
    """Add to `totals` each column's error in rounding `rows * factors + offsets` to codes from -128 to `top`."""
    for row in range(count):
        for column in range(width):
            value = rows[row * width + column] * factors[column] + offsets[column]
            totals[column] += min(max(np.rint(value), np.float32(-128)), np.float32(top)) - value
    return 0


@_inlined
def _nearest(value: Any, low: Any, high: Any, step: Any, knee: Any, splitter: Any) -> Any:
    """The nearest code. Under `knee` codes are `step` apart. Over it, Veltkamp's splitting keeps a float's bits."""
    value = min(max(value, low), high)
    large = value * splitter
    return np.rint(value * (np.float32(1) / step)) * step if abs(value) < knee else large - (large - value)


@numba.cfunc(int64(_FLOATS, _FLOATS, _FLOATS, _FLOATS, _FLOATS, int64, int64, int64), error_model="numpy")
def round_panel(
    targets: Any, errors: Any, feedback: Any, scales: Any, grid: Any, groups: int, inputs: int, outputs: int
) -> Any:
    """Round each input's weights in turn, and pass their errors on to the later inputs by `feedback`.

    `targets`, `errors` and `scales` are [group, input, output]. The first two come as the weights, with and without
    the feedback of earlier panels, and leave as the codes and what those miss. `grid` holds the operands of `_nearest`.
    """
    low, high, step, knee, splitter = grid[0], grid[1], grid[2], grid[3], grid[4]
    for group in range(groups):
        for first in range(inputs):
            row = (group * inputs + first) * outputs
            for output in range(row, row + outputs):
                targets[output] = _nearest(targets[output] / scales[output], low, high, step, knee, splitter)
                errors[output] -= targets[output] * scales[output]
            for later in range(first + 1, inputs):
                share, other = feedback[(group * inputs + first) * inputs + later], (group * inputs + later) * outputs
                for output in range(outputs):
                    targets[other + output] += share * errors[row + output]
    return 0


@numba.cfunc(int64(_FLOATS, _FLOATS, _FLOATS, _FLOATS, _FLOATS, int64, int64, int64, int64), error_model="numpy")
def block_errors(
    weights: Any, energies: Any, scales: Any, errors: Any, grid: Any, tries: int, blocks: int, outputs: int, size: int
) -> Any:
    """Add to `errors` what rounding `weights`, [input, output], costs with each of `scales`, [try, block, output]."""
    low, high, step, knee, splitter = grid[0], grid[1], grid[2], grid[3], grid[4]
    for block in range(blocks):
        for tried in range(tries):
            own = (tried * blocks + block) * outputs
            for row in range(block * size, (block + 1) * size):
                energy, start = energies[row], row * outputs
                for output in range(outputs):
                    weight, scale = weights[start + output], scales[own + output]
                    error = weight - scale * _nearest(weight / scale, low, high, step, knee, splitter)
                    errors[own + output] += energy * error * error
    return 0
