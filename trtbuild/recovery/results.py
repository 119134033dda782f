"""What tuning found, apart from the code that finds it so that a cached build need not import that."""

from dataclasses import dataclass, replace

import numpy as np

from trtbuild.calibration.statistics import Histogram, Statistics
from trtbuild.quantize.plan import Multiplier, Rescale, Tuned

Rounding = dict[str, dict[str, Tuned]]  # For each layer with a weight in blocks: in each precision that it may get.


@dataclass(frozen=True)
class Rounded:
    tuned: Tuned
    steps: list[float]  # Those that `auto` may give the layer's input.
    shifts: list[np.ndarray]  # For each, a further shift of the bias that makes up for rounding the input to it.

    def at(self, step: float) -> Tuned:
        bias = self.tuned.bias
        if bias is None or step not in self.steps:
            return self.tuned
        return replace(self.tuned, bias=replace(bias, values=bias.values + self.shifts[self.steps.index(step)]))


@dataclass(frozen=True)
class Tuning:
    rescales: list[Rescale]
    multipliers: dict[str, Multiplier]
    multiplied: dict[str, Histogram]  # Of each tensor after its multiplier.
    gains: dict[str, float]  # For the multipliers that take time: how many times less noise they leave.
    layers: dict[str, Rounded]  # For inputs as they are, but where a multiplier is free.
    multiplied_layers: dict[str, Rounded]
    statistics: Statistics  # Of the graph after `rescales`.
    outputs: dict[str, dict[str, np.ndarray]]  # The float model's, by digest, for samples that plans are tried on.
