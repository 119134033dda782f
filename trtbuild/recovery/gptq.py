"""Error-compensating weight rounding: each weight's rounding error is made up for by those not yet rounded.

This is GPTQ (Frantar et al., 2022) in its LDL form (Chee et al., 2023), which needs no matrix inverse.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from trtbuild.formats import INT8, NumberFormat
from trtbuild.kernels import loader
from trtbuild.quantize import weights

BLOCK = 1152  # Most inputs whose correlations are used together. Cost grows with it, and so does overfitting.
_PANEL = 96
_DAMPING = 0.01


@dataclass(frozen=True)
class Products:
    """The sums of products of a layer's inputs, within even blocks of whole channels."""

    blocks: list[tuple[slice, np.ndarray]]  # Which inputs, and [group, input, input].
    count: int

    @classmethod
    def of(cls, rows: np.ndarray, taps: int) -> "Products":
        """`rows` are inputs that the weights were seen to multiply, as [row, group, input]."""
        depth = rows.shape[2]
        size = -(-depth // taps // -(-depth // BLOCK)) * taps
        spans = [slice(start, start + size) for start in range(0, depth, size)]
        inputs = (rows[:, :, span].transpose(1, 0, 2) for span in spans)
        return cls(list(zip(spans, (each.transpose(0, 2, 1) @ each for each in inputs), strict=True)), len(rows))

    def feedbacks(self, factors: np.ndarray, mean: np.ndarray | None = None) -> list["Feedback"]:
        """For the inputs `(rows + mean) * factors`, where the rows' own mean is 0. Both are [group, input]."""
        found = []
        for span, sums in self.blocks:
            if mean is not None:
                sums = sums + self.count * mean[:, span, None] * mean[:, None, span]
            found.append(Feedback.of(sums * factors[:, span, None] * factors[:, None, span], self.count))
        return found


def compensated_codes(steps: np.ndarray, feedbacks: Sequence["Feedback"], form: NumberFormat = INT8) -> np.ndarray:
    """Stored codes for `steps`, the weights over their scales, as [group, output, input]."""
    blocks = np.split(steps.transpose(0, 2, 1), np.cumsum([len(each.order) for each in feedbacks])[:-1], axis=1)
    codes = [feedback.codes(block, form) for feedback, block in zip(feedbacks, blocks, strict=True)]
    return np.concatenate(codes, axis=1).transpose(0, 2, 1)


@cache
def grid_of(form: NumberFormat) -> np.ndarray:
    """The format's codes, as the kernels take them: see `loops._nearest`."""
    if form.is_integer:
        return np.array([form.least_code, form.largest_code, 1, np.inf, 0], np.float32)
    kind = ml_dtypes.finfo(form.dtype)
    steps = [kind.smallest_subnormal, kind.smallest_normal, 2 ** (23 - kind.nmant) + 1]
    return np.array([form.least_code, form.largest_code, *steps], np.float32)


@dataclass(frozen=True)
class Feedback:
    """How the errors of each input's weights are passed on. It depends on the inputs alone."""

    order: np.ndarray
    shares: np.ndarray  # [group, earlier input, later input], in that order of rounding.
    energies: np.ndarray  # [group, input], in the inputs' own order.

    @classmethod
    def of(cls, hessian: np.ndarray, count: int) -> "Feedback":
        """From the sums of products of `count` rows of inputs, as [group, input, input]."""
        depth, energies = hessian.shape[1], np.einsum("gii->gi", hessian).copy()
        # The inputs that matter most are rounded first, while many others can still make up for them.
        order = np.argsort(-np.einsum("gii->i", hessian), kind="stable")
        hessian = hessian.take(order[::-1], 1).take(order[::-1], 2).astype(np.float64)
        diagonal = np.einsum("gii->gi", hessian)
        # With few rows most correlations are chance, so they are shrunk.
        diagonal += diagonal * (0.25 * depth / count) + _DAMPING * np.median(diagonal, axis=1, keepdims=True)
        diagonal += 1e-4 * diagonal.mean(axis=1, keepdims=True) + 1e-30
        factor = np.linalg.cholesky(hessian)
        factor /= np.einsum("gii->gi", factor)[:, None].copy()
        return cls(order, factor[:, ::-1, ::-1].astype(np.float32, order="C"), energies)

    def codes(self, matrix: np.ndarray, form: NumberFormat, scales: np.ndarray | None = None) -> np.ndarray:
        """Stored codes for weights of [group, input, output], each of which has its own of `scales`, or else 1."""
        order, shares, ordered = self.order, self.shares, np.ascontiguousarray(matrix[:, self.order])
        errors, codes = np.empty_like(ordered), np.empty(matrix.shape, np.int8)
        for start in range(0, len(order), _PANEL):
            panel = slice(start, start + _PANEL)
            own = ordered[:, panel].astype(np.float32, order="C")
            earlier = shares[:, :start, panel].transpose(0, 2, 1) @ errors[:, :start]
            targets, within = np.add(own, earlier, order="C", dtype="f4"), np.ascontiguousarray(shares[:, panel, panel])
            steps = np.ones_like(own) if scales is None else np.ascontiguousarray(scales[:, order[panel]])
            loader.call("round_panel", targets, own, within, steps, grid_of(form), *own.shape)
            errors[:, panel] = own
            codes[:, order[panel]] = targets if form.is_integer else weights.stored(targets.astype(form.dtype))
        return codes
