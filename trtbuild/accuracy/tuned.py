"""What tuning found, apart from the code that finds it so that a cached build need not import that."""

from dataclasses import dataclass

import numpy as np

from trtbuild.calibration.statistics import Histogram, Statistics
from trtbuild.plan import Multiplier, Rescale, Tuned


@dataclass(frozen=True)
class Tuning:
    rescales: list[Rescale]
    multipliers: dict[str, Multiplier]
    multiplied: dict[str, Histogram]  # Of each tensor after its multiplier.
    layers: dict[str, Tuned]
    input_shifts: dict[str, np.ndarray]  # A further bias shift for each layer, if `auto` chooses its input's scale.
    statistics: Statistics  # Of the graph after `rescales`.
