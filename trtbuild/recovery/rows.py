"""A tensor's channels at a few positions of each sample: what a layer multiplies, and a sketch of the tensor itself."""

import math
import zlib

import numpy as np

from trtbuild.calibration.observe import split_at
from trtbuild.graph.layers import Layer
from trtbuild.kernels import loader
from trtbuild.quantize.plan import Multiplier

Shape = tuple[int, ...]


class Rows:
    """About `wanted` rows, spread evenly over the samples and within each. A row is a patch of any `window`."""

    def __init__(self, tensor: str, axis: int, channels: int, window: Layer | None, wanted: int, samples: int) -> None:
        self._axis, self._window, samples = axis, window, min(samples, wanted)
        self._draws = np.random.default_rng(zlib.crc32(tensor.encode())).random((samples, -(-wanted // samples)))
        self._codes = np.empty((*self._draws.shape, channels, window.taps if window else 1), np.int16)
        self._peaks = np.full((samples, channels), 1e-30, np.float32)  # What the largest code stands for.
        self._counts = np.zeros(samples, int)  # The rows that each sample had.
        self._usual: tuple[Shape, np.ndarray] | None = None  # The first shape met, and each sample's places in it.

    @property
    def size(self) -> int:
        return int(self._counts.sum()) * math.prod(self._codes.shape[2:])

    def _places(self, shape: Shape, draws: np.ndarray) -> np.ndarray:
        """Where each value of the first channel is in the flat tensor, as [sample, row, tap]."""
        outer, channels, inner = split_at(shape, self._axis)
        positions = self._window.positions(shape) if self._window else outer * inner
        count = min(positions, draws.shape[1])
        edges = np.arange(count + 1) * positions // max(count, 1)
        chosen = edges[:-1] + (draws[:, :count] * np.diff(edges)).astype(np.int64)
        if self._window:
            return self._window.patches(shape, chosen)
        return (chosen // inner * channels * inner + chosen % inner)[..., None]

    def record(self, sample: int, values: np.ndarray) -> None:
        if sample >= len(self._draws):
            return
        values = np.asarray(values, np.float32, order="C")
        shape, usual = self._usual = self._usual or (values.shape, self._places(values.shape, self._draws))
        places = usual[sample] if shape == values.shape else self._places(values.shape, self._draws[sample, None])[0]
        (_, channels, inner), (count, taps) = split_at(values.shape, self._axis), places.shape
        if channels == self._peaks.shape[1]:
            self._counts[sample], found = count, np.zeros((count, taps, channels), np.float32)
            loader.call("gather", values, places, places.size, channels, inner, found)
            loader.call("narrow", found, count, taps, channels, self._codes[sample], self._peaks[sample])

    def floats(self, most: float = np.inf, room: np.ndarray | None = None) -> np.ndarray:
        """As [row, channel, tap], thinned to about `most` values. They are put into `room`, if it is given."""
        shape, stride = self._codes.shape[2:], int(self.size // most) + 1
        kept = [self._codes[sample, sample % stride : count : stride] for sample, count in enumerate(self._counts)]
        size, start = sum(each.size for each in kept), 0
        rows = (np.empty(size, np.float32) if room is None else room[:size]).reshape(-1, *shape)
        for codes, steps in zip(kept, self._peaks / np.float32(32767), strict=True):
            np.multiply(codes, steps.repeat(shape[1]).reshape(shape), out=rows[start : (start := start + len(codes))])
        return rows


def by_column(layer: Layer, multiplier: Multiplier | None) -> tuple[np.ndarray, np.ndarray]:
    """The factor and the offset for each input of the layer's matrix, as [group, input]."""
    factors = multiplier.factors if multiplier else np.ones(layer.channels, np.float32)
    offsets = np.zeros_like(factors) if multiplier is None or multiplier.offsets is None else multiplier.offsets
    return factors.repeat(layer.taps).reshape(layer.groups, -1), offsets.repeat(layer.taps).reshape(layer.groups, -1)
