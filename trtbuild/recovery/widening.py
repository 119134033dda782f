"""Recovery for 4-bit weights: the layers that suffer most get 8 or 16 bits, until the gate is passed.

At one token a step the time goes into reading weights, so a step's price is the bytes that it adds.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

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


@dataclass
class _Ladder:
    """One part's steps, of which the first are taken."""

    cost: float
    steps: list[_Step]
    taken: int = 0

    def noise(self, more: int = 0) -> float:
        return self.cost * math.prod(each.left for each in self.steps[: self.taken + more])

    def worth(self) -> float:
        """Of the next step: the noise that it removes for each byte."""
        return (self.noise() - self.noise(1)) / self.steps[self.taken].bytes if self.steps[self.taken :] else 0


@dataclass(frozen=True)
class Widening:
    simulator: Simulator
    plan_with: Callable[[Choices], Plan]
    floating: str
    min_sqnr: float
    effort: int = 0  # As for `Search`.

    def run(self) -> Recovered:
        """Layers are ranked once. A plan that falls short lowers the noise to aim at, and all is chosen anew."""
        plan, least, ranking = self.plan_with(Choices()), least_for(self.min_sqnr, self.effort), Diagnosis()
        ladders = list[_Ladder]()
        for _ in range(_ROUNDS):
            comparison = self.simulator.compare(typed_graph(self.simulator.network.graph, plan), "Trying a plan")
            if gate.verdict_on(comparison, least).passed:
                break
            if not ladders:
                ranking = Sensitivity(self.simulator).of(plan, comparison, PROBE_PASSES)
                ladders = [_Ladder(part.cost, list(self._steps(plan, part.nodes))) for part in ranking.parts]
            noise, quality = sum(each.noise() for each in ladders), gate.quality(comparison, 0)
            if math.isfinite(quality):
                enough = noise * 10 ** (min(quality - least - 0.25, -0.5) / 10)
            else:  # The parts that make it so, or else the worst one.
                enough = min(WORST / 100, noise * 0.999)
            before = [each.taken for each in ladders]
            _climb(ladders, enough)
            if before == [each.taken for each in ladders]:
                break
            plan = self.plan_with(_choices(ladders))
        return Recovered(plan, ranking)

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


def _climb(ladders: list[_Ladder], enough: float) -> None:
    """Take the steps that are worth most until the noise is `enough`, and give back those that were then not needed."""
    order = list[_Ladder]()
    for each in ladders:
        each.taken = 0
    while sum(each.noise() for each in ladders) > enough and (best := max(ladders, key=_Ladder.worth)).worth():
        best.taken += 1
        order.append(best)
    spare = enough - sum(each.noise() for each in ladders)
    for each in reversed(order):
        if (back := each.noise(-1) - each.noise()) <= spare:
            each.taken, spare = each.taken - 1, spare - back


def _choices(ladders: list[_Ladder]) -> Choices:
    choices, total = Choices(), sum(each.cost for each in ladders)
    for each in ladders:
        why = f"it caused {each.cost / total:.1%} of the error at the outputs"
        for step in each.steps[: each.taken]:
            if step.precision:
                choices.demotions |= dict.fromkeys(step.nodes, (step.precision, f"recovery: {why}"))
            else:
                choices.widened |= dict.fromkeys(step.nodes, f"recovery: 8 bits, because {why}")
    return choices
