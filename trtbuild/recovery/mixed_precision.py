"""The last step of recovery: choosing the regions that go back to float, and the multiplies that are worth their time.

Passing the gate is the least that a build must do. Beyond that, accuracy is bought where it is cheap: the noisier the
model, the more time it may cost.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from trtbuild.quantize.cost_model import Costs
from trtbuild.quantize.plan import Plan
from trtbuild.quantize.writer import typed_graph
from trtbuild.records.diagnosis import WORST, Diagnosis
from trtbuild.recovery.moves import Choices, Moves
from trtbuild.recovery.sensitivity import Sensitivity
from trtbuild.validation import gate
from trtbuild.validation.comparison import Comparison
from trtbuild.validation.simulator import Simulator


@dataclass(frozen=True)
class Rung:
    """What recovery may spend while the outputs are short of an aim."""

    aim: float  # In dB.
    leading_aim: float  # For the leading classes of class scores, where a near tie is enough to change an answer.
    disagreement: float  # Class scores need no more than to keep the top class in all but this share of samples.
    time: float  # The part of `recovery.max_slowdown`.
    share: float  # Of the multiply-accumulates, that may leave INT8.


LADDER = (Rung(22, 30, 0.012, 1, 0.295), Rung(26, 40, 0.009, 0.2, 0.095), Rung(28, 44, 0, 0.05, 0.095))
MOBILE_SHARE = 0.48  # In their place where depthwise layers take the time, and arithmetic says little of it.
WORTH = 0.5  # A step must remove this much of the noise for each `max_slowdown` of time that it adds.
MARGIN_DB = 1.5  # Over the gate, because the gate sees other samples.
PROBE_PASSES = 200
LEAST_SAVING = 0.005  # Of the time. For less, a layer stays quantized as the recipe asks.
_SHORTEST = 50  # Microseconds. An engine that takes less is not worth changing for speed.
_ROUNDS = 8
_THIN_SHARE = 0.02  # Of the multiply-accumulates: what may leave INT8 for speed before accuracy has had its turn.
_SHARE_PRICE = 0.25  # Arithmetic that leaves INT8 counts as this much time too, so that it is not given away.
_LEAST_PRICE = 0.001


def least_for(min_sqnr: float, effort: int) -> float:
    return min_sqnr + MARGIN_DB + 2 * effort**2


@dataclass(frozen=True)
class Recovered:
    plan: Plan
    diagnosis: Diagnosis  # Of the plan before any layer went back to float.


@dataclass(frozen=True)
class Search:
    simulator: Simulator
    plan_with: Callable[[Choices], Plan]
    costs: Costs
    macs: Mapping[str, int]
    gains: Mapping[str, float]  # By tensor: how many times less noise its readers have with its multiplier.
    floating: str  # The precision of layers that leave INT8.
    min_sqnr: float
    max_slowdown: float
    effort: int = 0  # How many plans the gate has failed. Each raises the aim; the gate's samples are not looked at.

    def run(self) -> Recovered:
        state = _State(self)
        first, least = state.diagnosis, least_for(self.min_sqnr, self.effort)
        rungs = [Rung(60, 60, 0, self.effort, 0.3 * self.effort)] if self.effort else self._ladder()
        state.save_time(min(_THIN_SHARE, rungs[-1].share))
        state.climb(rungs[0])
        state.climb(rungs[0], ranks_anew=True)  # With the worst layers gone, finer faults show.
        for rung in rungs[1:]:
            state.climb(rung)
        state.save_time(rungs[-1].share)
        for _ in range(_ROUNDS):
            if gate.verdict_on(state.measured(), least).passed or not state.mend(least):
                break
        return Recovered(state.plan, first)

    def _ladder(self) -> list[Rung]:
        layers = self.simulator.network.layers.values()
        is_mobile = sum(each.groups > 1 and each.is_thin for each in layers) > len(layers) / 5
        return [replace(rung, share=MOBILE_SHARE, disagreement=0) if is_mobile else rung for rung in LADDER]


class _State:
    """A plan on its way. Parts' noises add, so the last measurement and the probe predict what each step gains."""

    def __init__(self, search: Search) -> None:
        self.search, self.choices, self._sensitivity = search, Choices(), Sensitivity(search.simulator)
        self.plan = search.plan_with(self.choices)
        self._comparison: Comparison | None = None
        self.fastest, self.time, self.share = max(search.costs.of(self.plan), 1e-9), 0.0, 0.0
        self._rank()

    def measured(self) -> Comparison:
        if self._comparison is None:
            simulator, self.plan = self.search.simulator, self.search.plan_with(self.choices)
            self._comparison = simulator.compare(typed_graph(simulator.network.graph, self.plan), "Trying a plan")
        return self._comparison

    def _rank(self) -> None:
        search, comparison = self.search, self.measured()
        self.diagnosis = self._sensitivity.of(self.plan, comparison, PROBE_PASSES)
        self.moves = Moves(self.plan, self.diagnosis, search.costs, search.macs, search.gains)
        self._is_ranked = True

    def _take(self, step: int, time: float, share: float, why: str = "") -> None:
        self.moves.take(step, self.choices, self.search.floating, why)
        self.time, self.share = self.time + time / self.fastest, self.share + share
        self._comparison, self._is_ranked = None, False

    def save_time(self, share: float) -> None:
        """Take out of INT8 what is faster in float, as a thin layer between two float ones is."""
        while self.fastest > _SHORTEST:
            offers = self.moves.offers()
            savings = -offers.time / self.fastest
            open_ = (savings > LEAST_SAVING + _SHARE_PRICE * offers.share) & (self.share + offers.share <= share)
            if not open_.any():
                return
            step = int(np.argmax(np.where(open_, savings / (offers.share + _LEAST_PRICE), 0)))
            self._take(step, offers.time[step], offers.share[step], "it is estimated to be faster in float")

    def climb(self, rung: Rung, ranks_anew: bool = False) -> None:
        quality = gate.quality(comparison := self.measured(), rung.leading_aim - rung.aim)
        scores = [each.classes for each in comparison.outputs.values()]
        if rung.disagreement and math.isfinite(quality) and all(each.are_recognised for each in scores):
            worst = max(max(each.rough_disagreement for each in scores), 1e-9)
            quality = max(quality, rung.aim + 20 * math.log10(rung.disagreement / worst))
        if ranks_anew and quality < rung.aim and not self._is_ranked:
            self._rank()
        slowdown = self.search.max_slowdown
        self._buy(quality, rung.aim, rung.time * slowdown, rung.share, WORTH / max(slowdown, _LEAST_PRICE))

    def mend(self, least: float) -> bool:
        """Take steps towards the gate, whatever they cost. False if there are none."""
        noise = self.moves.noises.sum()
        if (not self._is_ranked and not (self.moves.offers().noise > noise * 1e-3).any()) or not noise:
            self._rank()  # What is left is FP16's.
        quality = gate.quality(self.measured(), 0)
        self._buy(quality, max(least + 0.5, quality + 1.5), math.inf, math.inf, 0)
        return self._comparison is None

    def _buy(self, quality: float, aim: float, time: float, share: float, worth: float) -> None:
        noise = self.moves.noises.sum()
        if math.isfinite(quality):
            enough = noise * 10 ** ((quality - aim) / 10)
        else:  # The parts that make it so, or else the worst one.
            enough, time, share, worth = min(WORST / 100, noise * 0.999), math.inf, math.inf, 0
        while (left := self.moves.noises.sum()) > enough:
            offers = self.moves.offers()
            times = offers.time / self.fastest
            prices = np.maximum(times, 0) + _LEAST_PRICE
            open_ = (self.time + times <= time) | (times <= 0)
            open_ &= (self.share + offers.share <= share) & (
                offers.noise > left * np.maximum(worth * (prices + _SHARE_PRICE * offers.share), 1e-6)
            )
            if not open_.any():
                return
            gains = np.minimum(offers.noise, left - enough) if not worth else offers.noise
            step = int(np.argmax(np.where(open_, gains / (prices + offers.share), 0)))
            self._take(step, offers.time[step], offers.share[step])
