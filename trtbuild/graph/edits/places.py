"""Where in a tensor the samples of a batch lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.graph.edits.bench import difference


@dataclass(frozen=True)
class Place:
    """`axis` counts [outer, sample, inner], as it does where heads or tokens are merged with the batch."""

    axis: int
    outer: int = 1

    def _apart(self, value: np.ndarray, count: int) -> np.ndarray:
        before, length, after = value.shape[: self.axis], value.shape[self.axis], value.shape[self.axis + 1 :]
        return value.reshape(*before, self.outer, count, length // self.outer // count, *after)

    def _merged(self, apart: np.ndarray) -> np.ndarray:
        shape, end = apart.shape, self.axis + 3
        return apart.reshape(*shape[: self.axis], math.prod(shape[self.axis : end]), *shape[end:])

    def joined(self, calls: Sequence[np.ndarray]) -> np.ndarray:
        """What one call on all the samples of `calls` should give."""
        return self._merged(np.concatenate([self._apart(each, 1) for each in calls], self.axis + 1))

    def taken(self, value: np.ndarray, count: int, samples: Sequence[int]) -> np.ndarray:
        """Some of the `count` samples of `value`."""
        return self._merged(self._apart(value, count).take(samples, self.axis + 1))

    @classmethod
    def of(cls, calls: Sequence[np.ndarray], joint: np.ndarray, size: int, likely: Sequence[int]) -> "Place | None":
        """None unless `joint` holds just what `calls` do, each of which had `size` samples. `likely` are outers."""
        shape = calls[0].shape
        if joint.ndim != len(shape) or any(each.shape != shape for each in calls):
            return None
        grown = [axis for axis, length in enumerate(shape) if joint.shape[axis] != length]
        if len(grown) != 1 or joint.shape[axis := grown[0]] != len(calls) * shape[axis] or shape[axis] % size:
            return None
        each = shape[axis] // size
        for outer in dict.fromkeys([*likely, *range(1, each + 1)]):
            if each % outer == 0 and not difference(cls(axis, outer).joined(calls), joint):
                return cls(axis, outer)
        return None

    def axis_after_reshape(self, before: Sequence[int], after: Sequence[int], size: int) -> int:
        """The axis of `after` that has to grow with the batch."""
        ahead = math.prod(before[: self.axis]) * self.outer
        starts = [math.prod(after[:axis]) for axis in range(len(after))]
        own = [axis for axis, start in enumerate(starts) if start == ahead and after[axis] == size]
        within = [axis for axis, start in enumerate(starts) if start <= ahead < start * after[axis]]
        if own or not within:
            return own[0] if own else len(after) - 1
        # [token, batch, feature] becomes [token * batch, feature], for the last axis is the one that layers read.
        is_last = within[0] == len(after) - 1 and starts[-1] == ahead > 1
        return within[0] - is_last
