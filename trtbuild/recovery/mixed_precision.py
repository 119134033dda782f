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
from trtbuild.recovery.moves import Choices, Moves, Offers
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
_FAR_DB = 3
_LIGHT = 150e6  # Multiply-accumulates of a sample. With fewer, a whole ranking takes a second or so.
_LITTLE_CHANGE = 0.8  # With more than this share of its noise left, a plan is taken to be as predicted.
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
            if state.passes(least) or not state.mend(least):
                break
        return Recovered(state.plan, first)

    def _ladder(self) -> list[Rung]:
        layers = self.simulator.network.layers.values()
        is_mobile = sum(each.groups > 1 and each.is_thin for each in layers) > len(layers) / 5
        return [replace(rung, share=MOBILE_SHARE, disagreement=0) if is_mobile else rung for rung in LADDER]


def _quality(comparison: Comparison, rung: Rung) -> float:
    quality = gate.quality(comparison, rung.leading_aim - rung.aim)
    scores = [each.classes for each in comparison.outputs.values()]
    if rung.disagreement and math.isfinite(quality) and all(each.are_recognised for each in scores):
        worst = max(max(each.rough_disagreement for each in scores), 1e-9)
        return max(quality, rung.aim + 20 * math.log10(rung.disagreement / worst))
    return quality


class _State:
    """A plan on its way. Parts' noises add, so the last measurement and the probe predict what each step gains."""

    def __init__(self, search: Search) -> None:
        self.search, self.choices, self._sensitivity = search, Choices(), Sensitivity(search.simulator)
        self._plan: Plan | None = None
        self._tried, self._has_moved, self._relief = self._try(), False, 1.0  # The share of its noise that is left.
        self.fastest, self.time, self.share = max(search.costs.of(self.plan), 1e-9), 0.0, 0.0
        self._rank()

    @property
    def plan(self) -> Plan:
        self._plan = self._plan or self.search.plan_with(self.choices)
        return self._plan

    def _try(self, until: Callable[[Comparison], bool] | None = None) -> Comparison:
        simulator = self.search.simulator
        return simulator.compare(typed_graph(simulator.network.graph, self.plan), "Trying a plan", until)

    def measured(self) -> Comparison:
        if self._has_moved:
            self._tried, self._has_moved, self._relief = self._try(self._is_hopeless), False, 1.0
        return self._tried

    def _is_hopeless(self, so_far: Comparison) -> bool:
        """More samples would not save a plan that is far from passing the gate."""
        is_judged_alike = len(so_far.measures) == len(self._tried.measures)
        return is_judged_alike and gate.quality(so_far, 0) < self.search.min_sqnr - _FAR_DB

    def passes(self, least: float) -> bool:
        """Steps only take noise away, so a plan that passed by far need not be tried after them."""
        is_safe = not self.search.effort and gate.verdict_on(self._tried, least + _FAR_DB).passed
        return bool(is_safe or gate.verdict_on(self.measured(), least).passed)

    def _rank(self) -> None:
        search, comparison = self.search, self.measured()
        is_hard = search.effort or not math.isfinite(gate.quality(comparison, 0))  # The fault may be in few samples.
        is_quick = not is_hard and sum(search.macs.values()) > _LIGHT
        self.diagnosis = self._sensitivity.of(self.plan, comparison, PROBE_PASSES, is_quick)
        self.moves = Moves(self.plan, self.diagnosis, search.costs, search.macs, search.gains)
        self._is_ranked = True

    def _take(self, step: int, time: float, share: float, why: str = "") -> None:
        before = self.moves.noises.sum()
        self.moves.take(step, self.choices, self.search.floating, why)
        self._relief *= self.moves.noises.sum() / before if before else 1
        self.time, self.share = self.time + time / self.fastest, self.share + share
        self._plan, self._has_moved, self._is_ranked = None, True, False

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
        """The plan is tried only if that may change what is done."""
        slowdown, ranks_anew = self.search.max_slowdown, ranks_anew and not self._is_ranked
        limits = rung.time * slowdown, rung.share, WORTH / max(slowdown, _LEAST_PRICE)
        if (quality := _quality(self._tried, rung)) >= rung.aim:
            return
        if math.isfinite(quality) and not (ranks_anew or self._open(self.moves.offers(), *limits).any()):
            return
        if math.isfinite(quality) and self._relief > _LITTLE_CHANGE and not ranks_anew:
            quality -= 10 * math.log10(self._relief)
        elif (quality := _quality(self.measured(), rung)) < rung.aim and ranks_anew:
            self._rank()
        self._buy(quality, rung.aim, *limits)

    def mend(self, least: float) -> bool:
        """Take steps towards the gate, whatever they cost. False if there are none."""
        noise = self.moves.noises.sum()
        if (not self._is_ranked and not (self.moves.offers().noise > noise * 1e-3).any()) or not noise:
            self._rank()  # What is left is FP16's.
        quality = gate.quality(self.measured(), 0)
        self._buy(quality, max(least + 0.5, quality + 1.5), math.inf, math.inf, 0)
        return self._has_moved

    def _prices(self, offers: Offers) -> np.ndarray:
        return np.maximum(offers.time / self.fastest, 0) + _LEAST_PRICE

    def _open(self, offers: Offers, time: float, share: float, worth: float) -> np.ndarray:
        """Which of them can be afforded, and are worth their price."""
        least = self.moves.noises.sum() * np.maximum(worth * (self._prices(offers) + _SHARE_PRICE * offers.share), 1e-6)
        is_quick = (self.time + offers.time / self.fastest <= time) | (offers.time <= 0)
        return is_quick & (self.share + offers.share <= share) & (offers.noise > least)

    def _buy(self, quality: float, aim: float, time: float, share: float, worth: float) -> None:
        noise = self.moves.noises.sum()
        if math.isfinite(quality):
            enough = noise * 10 ** ((quality - aim) / 10)
        else:  # The parts that make it so, or else the worst one.
            enough, time, share, worth = min(WORST / 100, noise * 0.999), math.inf, math.inf, 0
        while (left := self.moves.noises.sum()) > enough:
            offers = self.moves.offers()
            if not (open_ := self._open(offers, time, share, worth)).any():
                return
            gains = np.minimum(offers.noise, left - enough) if not worth else offers.noise
            step = int(np.argmax(np.where(open_, gains / (self._prices(offers) + offers.share), 0)))
            self._take(step, offers.time[step], offers.share[step])
