"""Recovery for 4-bit weights: the layers that suffer most get 8 or 16 bits, until the gate is passed.

At one token a step the time goes into reading weights, so a step's price is the bytes that it adds.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from trtbuild.quantize.plan import Plan
from trtbuild.quantize.writer import typed_graph
from trtbuild.records.diagnosis import WORST, Diagnosis
from trtbuild.recovery.mixed_precision import PROBE_PASSES, Recovered, least_for
from trtbuild.recovery.moves import Choices
from trtbuild.recovery.sensitivity import Sensitivity
from trtbuild.validation import gate
from trtbuild.validation.simulator import Simulator

_ROUNDS = 8
_LEFT_AT_8_BITS, _LEFT_AT_16_BITS = 0.06, 0.001  # Of a layer's noise at the width before.
_LEAST_BYTES = 4096  # For nodes without weights.


@dataclass(frozen=True)
class _Step:
    nodes: list[str]
    precision: str | None  # None for 8 bits, whose form depends on the format.
    bytes: float
    left: float


@dataclass(frozen=True)
class Widening:
    simulator: Simulator
    plan_with: Callable[[Choices], Plan]
    floating: str
    min_sqnr: float
    effort: int = 0  # As for `Search`.

    def run(self) -> Recovered:
        choices, least, first = Choices(), least_for(self.min_sqnr, self.effort), Diagnosis()
        plan, noises, steps = self.plan_with(choices), np.zeros(0), list[list[_Step]]()
        sensitivity, shares = Sensitivity(self.simulator), noises
        for _ in range(_ROUNDS):
            comparison = self.simulator.compare(typed_graph(self.simulator.network.graph, plan), "Trying a plan")
            if gate.verdict_on(comparison, least).passed:
                break
            if not first.parts:
                first = sensitivity.of(plan, comparison, PROBE_PASSES)
                noises = np.array([part.cost for part in first.parts])
                shares = noises / max(noises.sum(), 1e-300)
                steps = [list(self._steps(plan, part.nodes)) for part in first.parts]
            quality = gate.quality(comparison, 0)
            if math.isfinite(quality):
                enough = noises.sum() * 10 ** (min(quality - least - 0.25, -0.5) / 10)
            else:  # The parts that make it so, or else the worst one.
                enough = min(WORST / 100, noises.sum() * 0.999)
            if not _buy(steps, noises, enough, shares, choices):
                break
            plan = self.plan_with(choices)
        return Recovered(plan, first)

    def _steps(self, plan: Plan, nodes: list[str]) -> Iterator[_Step]:
        """Those that are open to one part, in order."""
        layers, free = self.simulator.network.layers, [name for name in nodes if not plan.layers[name].pinned]
        narrow = [name for name in free if name in plan.blocks]
        if count := sum(math.prod(layers[name].shape) for name in narrow):
            yield _Step(narrow, None, count / 2, _LEFT_AT_8_BITS)
            yield _Step(narrow, self.floating, count, _LEFT_AT_16_BITS)
        halves = [name for name in free if plan.layers[name].format.is_half]
        if self.floating != "fp32" and (wide := narrow + halves):
            count = sum(math.prod(layers[name].shape) for name in wide if name in layers)
            yield _Step(wide, "fp32", 2 * count + _LEAST_BYTES, 0)


def _buy(steps: list[list[_Step]], noises: np.ndarray, enough: float, shares: np.ndarray, choices: Choices) -> bool:
    """Take steps, each part's in order, until `noises` add up to `enough`. False if there are none to take."""
    has_bought = False
    while (excess := noises.sum() - enough) > 0:
        pairs = zip(noises, steps, strict=True)
        worths = [min(noise * (1 - own[0].left), excess) / own[0].bytes if own else 0 for noise, own in pairs]
        if not worths[index := int(np.argmax(worths))]:
            break
        step, why = steps[index].pop(0), f"it caused {shares[index]:.1%} of the error at the outputs"
        if step.precision:
            choices.demotions |= dict.fromkeys(step.nodes, (step.precision, f"recovery: {why}"))
        else:
            choices.widened |= dict.fromkeys(step.nodes, f"recovery: 8 bits, because {why}")
        noises[index], has_bought = noises[index] * step.left, True
    return has_bought
