"""The last step of recovery: the fewest, cheapest layers back to float.

Passing the gate is the least that a build must do. Short of that, accuracy is bought where it is cheap: the noisier the
model, the larger the share of its arithmetic that may leave INT8.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from trtbuild.accuracy import gate
from trtbuild.accuracy.comparison import Comparison
from trtbuild.accuracy.diagnosis import WORST, Diagnosis, PartError
from trtbuild.accuracy.judge import Judge
from trtbuild.graph.network import Network
from trtbuild.graph.writer import typed_graph
from trtbuild.plan import Plan
from trtbuild.planning.precision import Demotions

# The dB that recovery aims for; the same for the leading classes of class scores, where a near tie is enough to change
# an answer; and the most of the multiply-accumulates that may go back to float for it.
LADDER = ((28.0, 44.0, 0.095), (23.0, 32.0, 0.195), (22.0, 28.0, 0.295))
WORTH = 1.0  # Short of the gate, a layer must cause this many times its share of the run time in error.
MARGIN_DB = 1.5  # Over the gate, because the gate sees other samples.
PROBE_PASSES = 200
_ROUNDS = 8
_LAYER_OVERHEAD = 0.001  # Of all multiply-accumulates: what the casts around a float layer cost.
_MACS_PER_SKIP_VALUE = 256  # What a residual add that does not fuse costs in memory traffic.


@dataclass(frozen=True)
class Recovered:
    plan: Plan
    diagnosis: Diagnosis  # Of the plan before any layer went back to float.


@dataclass(frozen=True)
class _Move:
    part: PartError
    demotions: dict[str, tuple[str, str]]
    share: float  # Of the multiply-accumulates, that it takes out of INT8.
    price: float  # The share of the run time that it is expected to add.


def gains_from_int8(network: Network, name: str) -> bool:
    """Depthwise and very thin layers are bound by memory, and leave a GPU's INT8 units idle."""
    layer = network.layers[name]
    return layer.channels // layer.groups >= 16 and layer.outputs // layer.groups >= 16 if layer.is_matrix else True


@dataclass(frozen=True)
class Search:
    judge: Judge
    plan_with: Callable[[Demotions], Plan]
    macs: Mapping[str, int]
    shapes: Mapping[str, list[int]]
    floating: str  # The precision of layers that leave INT8.
    min_sqnr: float
    effort: int = 0  # How many plans the gate has failed. Each raises the aim; the gate's samples are not looked at.

    @property
    def _least(self) -> float:
        return self.min_sqnr + MARGIN_DB + 4 * self.effort

    def run(self) -> Recovered:
        demotions: dict[str, tuple[str, str]] = {}
        plan = self.plan_with(demotions)
        comparison = self._measure(plan)
        (first, moves, noise), spent = self._rank(plan, comparison), 0.0
        rungs = [(60.0, 60.0, 0.3 * self.effort)] if self.effort else self._ladder()
        for _ in range(len(rungs) + _ROUNDS):
            if rungs:
                aim, leading_aim, budget = rungs.pop(0)
                quality = gate.quality(comparison, leading_aim - aim)
                if not rungs and demotions and quality < aim:  # With the worst layers gone, finer faults show.
                    moves, noise = self._rank(plan, comparison)[1:]
                chosen = _choose(moves, noise, quality, aim, budget - spent)
            elif gate.judge(comparison, self._least).passed:
                break
            else:
                if not any(move.part.cost > noise * 1e-3 for move in moves) and demotions:  # What is left is FP16's.
                    moves, noise = self._rank(plan, comparison)[1:]
                quality = gate.quality(comparison, 0)
                if not (chosen := _choose(moves, noise, quality, max(self._least + 0.5, quality + 1.5), math.inf)):
                    break
            for move in chosen:
                demotions |= move.demotions
                spent, noise = spent + move.share, noise - move.part.cost
                moves.remove(move)
            if chosen:
                plan = self.plan_with(demotions)
                comparison = self._measure(plan)
        return Recovered(plan, first)

    def _ladder(self) -> list[tuple[float, float, float]]:
        """Depthwise layers gain so little from INT8 that their share widens the first rung, as far as the second."""
        layers = self.judge.network.layers.values()
        idle = sum(
            self.macs[each.name]
            for each in layers
            if each.groups > 1 and not gains_from_int8(self.judge.network, each.name)
        )
        (aim, leading_aim, budget), second = LADDER[:2]
        return [(aim, leading_aim, min(budget + idle / max(sum(self.macs.values()), 1), second[2])), *LADDER[1:]]

    def _rank(self, plan: Plan, comparison: Comparison) -> tuple[Diagnosis, list[_Move], float]:
        """The probe's findings, the moves that they allow, and the noise of all parts together."""
        diagnosis = self.judge.diagnose(plan, comparison, PROBE_PASSES)
        return diagnosis, self._moves(plan, diagnosis), sum(part.cost for part in diagnosis.parts)

    def _measure(self, plan: Plan) -> Comparison:
        return self.judge.compare(typed_graph(self.judge.network.graph, plan), "Trying a plan")

    def _moves(self, plan: Plan, diagnosis: Diagnosis) -> list[_Move]:
        """One step up in precision for each part that has any to give, best value first."""
        total = max(sum(self.macs.values()), 1)
        all_costs = max(sum(part.cost for part in diagnosis.parts), 1e-300)
        moves = []
        for part in diagnosis.parts:
            free = [name for name in part.nodes if not plan.layers[name].pinned]
            quantized = [name for name in free if plan.layers[name].quantized]
            halves = [name for name in free if plan.layers[name].precision in ("fp16", "bf16")]
            reason = f"recovery: it caused {part.cost / all_costs:.1%} of the error at the outputs"
            if quantized:
                share = sum(self.macs.get(name, 0) for name in quantized) / total
                price = sum(self._price(name, plan) for name in quantized) / total + _LAYER_OVERHEAD
                moves.append(_Move(part, dict.fromkeys(quantized, (self.floating, reason)), share, price))
            elif halves and not any(plan.layers[name].quantized for name in part.nodes):
                price = sum(self.macs.get(name, 0) for name in halves) / total + _LAYER_OVERHEAD
                moves.append(_Move(part, dict.fromkeys(halves, ("fp32", reason)), 0.0, 2 * price))
        return sorted(moves, key=lambda move: -move.part.cost / move.price)

    def _price(self, name: str, plan: Plan) -> float:
        network = self.judge.network
        if name in network.layers:
            return self.macs[name] * (1 if gains_from_int8(network, name) else 0.5)
        read = [network.graph.by_name[name].input[index] for index in plan.layers[name].quantized]
        return _MACS_PER_SKIP_VALUE * sum(math.prod(self.shapes.get(tensor, ())) for tensor in read)


def _choose(moves: list[_Move], noise: float, quality: float, aim: float, budget: float) -> list[_Move]:
    """Parts' noises add, so the measured quality and the probe's costs predict what each move gains."""
    if not math.isfinite(quality):
        return [move for move in moves if move.part.cost > WORST / 100] or sorted(
            moves, key=lambda move: -move.part.cost
        )[:1]
    chosen, enough = [], noise * 10 ** ((quality - aim) / 10)
    if math.isinf(budget):  # The gate must be passed, by the fewest layers: first those that it cannot pass with.
        moves = sorted(moves, key=lambda move: move.part.cost <= enough)
    for move in moves:
        if noise <= enough:
            break
        least_share = 1e-6 if math.isinf(budget) else WORTH * move.price
        if move.share <= budget and move.part.cost > least_share * noise:
            chosen.append(move)
            budget, noise = budget - move.share, noise - move.part.cost
    return chosen
