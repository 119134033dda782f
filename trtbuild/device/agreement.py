"""Holding an engine's outputs to limits that were worked out for it beforehand."""

from __future__ import annotations

import math
import struct
from array import array
from collections import defaultdict
from typing import Any, Mapping, Sequence, TypedDict

from trtbuild.device.wire import Tensor

_CODES = {"float32": "f", "float16": "e", "int64": "q", "int32": "i", "int8": "b", "uint8": "B", "bool": "?"}


class Limit(TypedDict):
    output: str
    part: str  # In words.
    axis: int | None  # From the end. None for the whole output.
    channels: list[int]
    signal: float
    noise: float  # The largest mean squared error, or for integers the largest share that may differ.
    is_unordered: bool


def values_of(tensor: Tensor) -> Sequence[float]:
    if tensor["dtype"] == "bfloat16":
        return array("f", array("I", (each << 16 for each in array("H", tensor["data"]))).tobytes())
    return struct.unpack(f"<{math.prod(tensor['shape'])}{_CODES[tensor['dtype']]}", tensor["data"])


def retyped(tensor: Tensor, dtype: str) -> Tensor:
    """TensorRT 8 takes INT32 for INT64, and another tool's engine may take FP16."""
    if tensor["dtype"] == dtype or dtype not in _CODES:
        return tensor
    values = values_of(tensor)
    return {"dtype": dtype, "shape": tensor["shape"], "data": struct.pack(f"<{len(values)}{_CODES[dtype]}", *values)}


class Agreement:
    def __init__(self, limits: Sequence[Limit]) -> None:
        self._limits = limits
        self._faults: dict[str, str] = {}
        self._sums: dict[int, list[float]] = defaultdict(lambda: [0.0, 0])

    def add(self, truth: Mapping[str, Tensor], got: Mapping[str, Tensor]) -> None:
        values: dict[str, Any] = {}
        for index, limit in enumerate(self._limits):
            name, shape = limit["output"], truth[limit["output"]]["shape"]
            if name not in got or (got[name]["shape"] != shape and not limit["is_unordered"]):
                self._faults[name] = f"{name} is missing, or has another shape than the graph's"
                continue
            pair = values[name] = values.get(name) or (values_of(truth[name]), values_of(got[name]))
            for expected, found in _runs(limit, shape, *pair):
                self._sums[index][0] += _error(expected, found, truth[name]["dtype"] == "float32")
                self._sums[index][1] += len(expected)

    def faults(self) -> list[str]:
        faults = dict(self._faults)
        for limit, noise in self._noises():
            if not noise <= limit["noise"]:
                faults.setdefault(limit["output"], f"{limit['output']}{limit['part']} {_shortfall(limit, noise)}")
        return list(faults.values())

    def least_decibels(self) -> float | None:
        whole = (_decibels(each, noise) for each, noise in self._noises() if each["signal"] and each["axis"] is None)
        return min(whole, default=None)

    def _noises(self) -> list[tuple[Limit, float]]:
        return [(self._limits[index], total / count) for index, (total, count) in self._sums.items() if count]


def _runs(limit: Limit, shape: list[int], *pair: Sequence[float]) -> list[list[Sequence[float]]]:
    """The values that the limit is about: pairs of stretches, of the truth and of the engine's."""
    if limit["is_unordered"]:
        return [[_quantiles(each) for each in pair]]
    if limit["axis"] is None:
        return [list(pair)]
    width, inner = shape[limit["axis"]], math.prod(shape[limit["axis"] :][1:])
    if inner == 1:
        return [[each[channel::width] for each in pair] for channel in limit["channels"]]
    starts = (row + channel * inner for row in range(0, len(pair[0]), width * inner) for channel in limit["channels"])
    return [[each[start : start + inner] for each in pair] for start in starts]


def _quantiles(values: Sequence[float]) -> list[float]:
    ordered = sorted(values) or [0.0]
    return [ordered[round(step * (len(ordered) - 1) / 32)] for step in range(33)]


def _error(truth: Sequence[float], got: Sequence[float], is_float: bool) -> float:
    if not is_float:
        return sum(a != b for a, b in zip(truth, got))
    if math.isfinite(distance := math.dist(truth, got)):
        return distance * distance
    return sum((a - b) * (a - b) for a, b in zip(truth, got) if math.isfinite(a))  # A model may mean its infinities.


def _decibels(limit: Limit, noise: float) -> float:
    return 10 * math.log10(limit["signal"] / max(noise, 1e-20 * limit["signal"])) if math.isfinite(noise) else -math.inf


def _shortfall(limit: Limit, noise: float) -> str:
    if not math.isfinite(noise):
        return "has NaN or infinite values"
    if not limit["signal"]:
        return f"equals the graph's in only {1 - noise:.0%} of its values"
    found, needed = (_decibels(limit, each) for each in (noise, limit["noise"]))
    return f"is {found:.1f} dB from the graph in float, and needs {needed:.1f}"
