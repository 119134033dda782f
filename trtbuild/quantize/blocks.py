"""The arithmetic of weights that are quantized in blocks along the axis that their layer sums over.

A weight is seen here as columns: [input, output]. Its scales are [block, output].
"""

import math

import numpy as np

from trtbuild.formats import FP8, NumberFormat
from trtbuild.graph.layers import Layer
from trtbuild.graph.model import attribute

_LEAST_BLOCK = 32
_LEAST_SCALE = np.float32(2.0**-24)  # FP16's smallest number.
_LEAST_FP8 = 2.0**-9


def block_size(layer: Layer, form: NumberFormat, wanted: int) -> int | None:
    """The largest, up to `wanted`, of which the layer has whole blocks. None where it can have no blocks."""
    is_plain = attribute(layer.node, "beta", 1.0) == 1 and not attribute(layer.node, "transA", 0)
    if not (layer.is_product and layer.is_matrix and layer.weight_index and is_plain):
        return None
    if form.has_block_inputs:  # The hardware knows one size.
        return None if layer.depth % form.block else form.block
    size = math.gcd(layer.depth, wanted)
    return size if size >= _LEAST_BLOCK else None


def columns(layer: Layer, array: np.ndarray) -> np.ndarray:
    """From the layout of the layer's weight, and back to it."""
    return array if layer.output_axis else array.T


def peaks(matrix: np.ndarray, size: int) -> np.ndarray:
    split = matrix.reshape(-1, size, matrix.shape[1])
    return np.maximum(split.max(axis=1), -split.min(axis=1))


def unit_for(largest_scale: float) -> np.float32:
    """NVFP4's scales are FP8 numbers times this. It is a power of two, so that dividing by it is exact."""
    fraction, exponent = math.frexp(max(largest_scale, 1e-20) / FP8.largest_code)
    return np.float32(math.ldexp(1, exponent - (fraction == 0.5)))


def storable(scales: np.ndarray, form: NumberFormat, largest: float) -> np.ndarray:
    """The nearest scales that the graph can hold. `largest` bounds all that the weight has."""
    if form.has_block_inputs:
        unit = unit_for(largest)
        return (scales / unit).clip(_LEAST_FP8, FP8.largest_code).astype(FP8.dtype).astype(np.float32) * unit
    return np.maximum(scales.astype("bfloat16").astype(np.float32), _LEAST_SCALE)  # FP16 holds those too.


def plain_scales(matrix: np.ndarray, size: int, form: NumberFormat) -> np.ndarray:
    """Those that clip nothing."""
    scales = peaks(matrix, size) / np.float32(form.largest_code)
    return storable(scales, form, float(scales.max()))


def dequantized(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    values = np.array(codes, np.float32, order="C").reshape(len(scales), -1, codes.shape[1])
    values *= scales[:, None]
    return values.reshape(codes.shape)
