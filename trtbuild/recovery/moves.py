"""The steps that recovery can take from a plan, each with the noise that it removes and the time that it adds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from trtbuild.graph.model import is_custom
from trtbuild.quantize import regions
from trtbuild.quantize.cost_model import Costs
from trtbuild.quantize.plan import Plan
from trtbuild.records.diagnosis import Diagnosis

_LONGEST_RUN = 8  # Of parts that leave INT8 in one step, unless the run begins or ends the graph.


@dataclass
class Choices:
    """What recovery has decided so far."""

    demotions: dict[str, tuple[str, str]] = field(default_factory=dict)  # Node to its precision and the reason.
    multiplied: set[str] = field(default_factory=set)  # Tensors that are smoothed by a multiply that takes time.
    widened: dict[str, str] = field(default_factory=dict)  # 4-bit layers that get 8 bits, each with the reason.


@dataclass(frozen=True)
class Offers:
    """With an entry for each step."""

    noise: np.ndarray  # That it removes.
    time: np.ndarray  # That it adds, in microseconds.
    share: np.ndarray  # Of the multiply-accumulates, that it takes out of INT8.


class Moves:
    """A step takes a run of neighbouring parts out of INT8, multiplies one tensor, or takes one part from FP16 to FP32.

    A run has one way in and one way out, so it often costs little more time than any one of its parts.
    """

    def __init__(
        self, plan: Plan, diagnosis: Diagnosis, costs: Costs, macs: Mapping[str, int], gains: Mapping[str, float]
    ) -> None:
        """`gains` has the factor by which each tensor's multiplier would lessen the noise of its readers."""
        self.costs, network, parts = costs, costs.regions.network, diagnosis.parts
        self.noises = np.array([part.cost for part in parts])
        self._shares_of_error = self.noises / max(self.noises.sum(), 1e-300)
        moving = {name for name, each in plan.layers.items() if each.reason == regions.MOVES}
        free = [[name for name in part.nodes if not plan.layers[name].pinned and name not in moving] for part in parts]
        self._quantized = [[name for name in names if plan.layers[name].quantized] for names in free]
        has_pairs = [any(plan.layers[name].quantized for name in part.nodes) for part in parts]
        in_float = ([] if is_quantized else names for names, is_quantized in zip(free, has_pairs, strict=True))
        self._halves = [[name for name in names if plan.layers[name].format.is_half] for names in in_float]
        self._flags: dict[str, np.bool_] = {
            name: np.True_ for name, each in plan.layers.items() if each.format.is_quantized
        }
        self._multiplied = set(plan.multipliers)
        total = max(sum(macs.values()), 1)
        self._shares = np.array([sum(macs.get(name, 0) for name in names) / total for names in self._quantized])
        self._left = np.array([bool(names) for names in self._quantized], bool)
        self._tensors = [name for name in gains if name not in plan.multipliers]
        reading = [{network.layers[n].activation for n in part.nodes if n in plan.tuned} for part in parts]
        self._relief = np.array(
            [[(name in read) * (1 - 1 / gains[name]) / max(len(read), 1) for read in reading] for name in self._tensors]
        ).reshape(len(self._tensors), len(parts))
        self._widened = [index for index, names in enumerate(self._halves) if names]
        units = np.flatnonzero(self._left)
        spans = [
            (first, last)
            for i, first in enumerate(units)
            for j, last in enumerate(units[i:], i)
            if j - i < _LONGEST_RUN or i == 0 or j == len(units) - 1
        ]
        ends, at = np.array(spans, int).reshape(-1, 2), np.arange(len(parts))
        self._runs = (ends[:, :1] <= at) & (at <= ends[:, 1:])
        # A plugin may have no float form, so it leaves INT8 only alone, and only for its own noise.
        self._is_plugin = np.array(
            [any(is_custom(network.graph.by_name[n]) for n in each) for each in self._quantized], bool
        )
        self._runs &= ~self._is_plugin | (ends[:, :1] == ends[:, 1:])

    def offers(self) -> Offers:
        """For the runs, then the tensors, then the parts in half precision."""
        runs, count = self._runs & self._left, len(self._runs) + len(self._tensors)
        stays = np.ones((len(self._left), count + 1), bool)  # The last column is the plan as it is.
        stays[:, : len(runs)] = ~runs.T
        flags = self._flags | {n: stays[i] for i in np.flatnonzero(self._left) for n in self._quantized[i]}
        multiplied = {name: np.arange(count + 1) == len(runs) + i for i, name in enumerate(self._tensors)}
        times = self.costs.time(flags, multiplied | dict.fromkeys(self._multiplied, np.True_)) + np.zeros(count + 1)
        added = times[:-1] - times[-1]
        added[: len(runs)] = np.where(runs @ self._is_plugin, np.abs(added[: len(runs)]), added[: len(runs)])
        widening = [sum(map(self.costs.half_time, self._halves[i])) + self.costs.rates.launch for i in self._widened]
        return Offers(
            np.concatenate([runs @ self.noises, self._relief @ self.noises, self.noises[self._widened]]),
            np.concatenate([added, widening]),
            np.concatenate([runs @ self._shares, np.zeros(len(self._tensors) + len(self._widened))]),
        )

    def take(self, step: int, choices: Choices, floating: str, why: str = "") -> None:
        if step < len(self._runs):
            for index in np.flatnonzero(self._runs[step] & self._left).tolist():
                self._demote(index, self._quantized[index], floating, why, choices)
                self._left[index] = False
                self._flags |= dict.fromkeys(self._quantized[index], np.False_)
        elif (step := step - len(self._runs)) < len(self._tensors):
            self.noises = self.noises * (1 - self._relief[step])
            self._relief[step] = 0
            self._multiplied.add(self._tensors[step])
            choices.multiplied.add(self._tensors[step])
        else:
            index = self._widened[step - len(self._tensors)]
            self._demote(index, self._halves[index], "fp32", why, choices)

    def _demote(self, index: int, nodes: list[str], precision: str, why: str, choices: Choices) -> None:
        why = why or f"it caused {self._shares_of_error[index]:.1%} of the error at the outputs"
        choices.demotions |= dict.fromkeys(nodes, (precision, f"recovery: {why}"))
        self.noises[index] = 0
