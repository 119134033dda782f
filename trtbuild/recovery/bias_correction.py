"""Bias correction: a layer's bias takes up the mean error that rounding its weights and its input leaves."""

import numpy as np

from trtbuild.kernels import loader
from trtbuild.quantize.plan import BiasShift


def drift(centred: np.ndarray, factors: np.ndarray, mean: np.ndarray, step: float, top: int) -> np.ndarray:
    """How far rounding moves the mean of the rows `centred * factors + mean`, with codes of `step` up to `top`."""
    totals, unit = np.zeros(mean.shape, np.float32), np.float32(1 / step)
    loader.call("rounding_errors", centred, len(centred), mean.size, factors * unit, mean * unit, top, totals)
    return totals * np.float32(step / len(centred))


def shifts(
    site: tuple[str, int, float],
    exact: np.ndarray,
    codes: np.ndarray,
    scales: np.ndarray,
    mean: np.ndarray,
    offsets: np.ndarray,
    drifts: list[np.ndarray],
) -> tuple[BiasShift, list[np.ndarray]]:
    """For the weights, `exact` before rounding, and for the `offsets` of the input; then for each of its `drifts`.

    `site` is the layer's `bias_site`, and `mean` that of its input before the offsets.
    """
    node, index, gain = site
    missing = (exact - codes) @ (mean + offsets)[:, :, None] - exact @ offsets[:, :, None]
    for_inputs = [-(exact @ each[:, :, None]).reshape(-1) * scales * np.float32(gain) for each in drifts]
    return BiasShift(node, index, missing.reshape(-1) * scales * np.float32(gain)), for_inputs
