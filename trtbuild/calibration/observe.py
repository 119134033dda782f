"""Reducing one sample's activations to statistics, on the CPU."""

import math
from collections.abc import Mapping

import numpy as np

from trtbuild.calibration.skips import with_passing
from trtbuild.calibration.statistics import INFINITY_BIN, WINDOW, Observation, Watch
from trtbuild.graph.executor import Executor
from trtbuild.graph.network import Network
from trtbuild.graph.plugins.custom_ops import Reference
from trtbuild.kernels import loader
from trtbuild.support.errors import InputError


def split_at(shape: tuple[int, ...], axis: int | None) -> tuple[int, int, int]:
    """`shape` as [outer, channel, inner]."""
    if axis is None or not shape:
        return 1, 1, math.prod(shape)
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def executor_for(network: Network, watch: Watch, references: Mapping[str, Reference]) -> Executor:
    """It gives the model's outputs too, unless that would take a selection or a plugin."""
    is_plain = not (network.selections or network.plugins)
    graph = with_passing(network, network.graph)
    return Executor(graph if is_plain else graph.with_(outputs=[]), references, watch.observed)


class Recorder:
    """An executor's observer for one sample.

    A part's tensors go to the kernel together, because after each call a thread must win back the interpreter's lock.
    """

    def __init__(self, watch: Watch, sample: str) -> None:
        self.axes, self.sample = watch.histograms, sample
        self.shapes: dict[str, list[int]] = {}
        self._rows, self._counts, self._moments = list[np.ndarray](), list[np.ndarray](), list[np.ndarray]()

    def __call__(self, tensors: Mapping[str, np.ndarray]) -> None:
        if self._rows and not tensors:
            return
        arrays = {name: np.asarray(each, np.float32, order="C") for name, each in tensors.items()}
        rows = [
            (each.ctypes.data, *(split_at(each.shape, self.axes[name]) if name in self.axes else (1, 0, each.size)))
            for name, each in arrays.items()
        ]
        given = np.array(rows, np.int64).reshape(-1, 4)
        moments = np.zeros((3, width := sum(row[2] for row in rows)), np.float32)
        counts, found = np.empty(len(rows) * WINDOW, np.uint32), np.zeros((len(rows), 3), np.int64)
        loader.call("summarize", given, len(rows), moments, width, counts, found, WINDOW)
        for name, peak in zip(arrays, found[:, 0].tolist(), strict=True):
            if peak >> 16 >= INFINITY_BIN:
                raise InputError(
                    f"Cannot calibrate {name!r}: the sample {self.sample} makes it NaN or infinite in the float model. "
                    "Check that sample, and that the recipe's preprocessing matches the model's training."
                )
            self.shapes[name] = list(arrays[name].shape)
        self._rows.append(np.concatenate([given, found], axis=1))
        self._counts.append(counts[: found[:, 2].sum()].copy())
        self._moments.append(moments)

    def observation(self) -> Observation:
        _, outer, channels, inner, peaks, first, bins = np.concatenate(self._rows).T
        spans, widths = (np.column_stack(each)[channels > 0] for each in ([first, bins], [channels, outer * inner]))
        counts, moments = np.concatenate(self._counts), np.concatenate(self._moments, axis=1)
        return Observation(self.shapes, peaks.astype(np.uint32).view(np.float32), spans, counts, widths, moments)
