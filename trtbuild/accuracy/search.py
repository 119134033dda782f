"""The last step of recovery: the fewest, cheapest layers back to float.

Passing the gate is the least that a build must do. Short of that, accuracy is bought where it is cheap: the noisier the
model, the larger the share of its arithmetic that may leave INT8.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from trtbuild.accuracy import gate
from trtbuild.accuracy.comparison import Comparison
from trtbuild.accuracy.judge import Judge
from trtbuild.accuracy.diagnosis import Diagnosis, PartError
from trtbuild.graph.network import Network
from trtbuild.graph.writer import typed_graph
from trtbuild.plan import Plan
from trtbuild.planning.precision import Demotions

# (dB that recovery aims for, the most of the multiply-accumulates that may go back to float for it)
LADDER = ((34.0, 0.095), (26.0, 0.195), (21.0, 0.295))
MARGIN_DB = 1.5  # Over the gate, because the gate sees other samples.
PROBE_PASSES = 200
_ROUNDS = 8
_LAYER_OVERHEAD = 0.001  # Of all multiply-accumulates: what the casts around a float layer cost.
_MACS_PER_SKIP_VALUE = 32  # What a residual add that does not fuse costs in memory traffic.


@dataclass(frozen=True)
class Recovered:
    plan: Plan
    diagnosis: Diagnosis  # Of the plan before any layer went back to float.


@dataclass(frozen=True)
class _Move:
    part: PartError
    demotions: dict[str, tuple[str, str]]
    share: float  # Of the multiply-accumulates.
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
        ladder = ((math.inf, 0.3 * self.effort),) if self.effort else LADDER
        demotions: dict[str, tuple[str, str]] = {}
        plan = self.plan_with(demotions)
        comparison = self._measure(plan)
        first = diagnosis = self.judge.diagnose(plan, comparison, PROBE_PASSES)
        moves, spent = self._moves(plan, diagnosis), 0.0
        for _ in range(_ROUNDS):
            passes = self._passes(comparison)
            chosen = self._choose(moves, diagnosis, gate.quality(comparison), spent, ladder, passes)
            if not chosen and not passes and not moves and demotions:
                diagnosis = self.judge.diagnose(plan, comparison, PROBE_PASSES)  # What is left comes from FP16.
                moves = self._moves(plan, diagnosis)
                chosen = self._choose(moves, diagnosis, gate.quality(comparison), spent, (), passes)
            if not chosen:
                break
            for move in chosen:
                demotions |= move.demotions
                spent += move.share
                moves.remove(move)
            done = {id(move.part) for move in chosen}
            diagnosis = Diagnosis([part for part in diagnosis.parts if id(part) not in done], diagnosis.samples)
            plan = self.plan_with(demotions)
            comparison = self._measure(plan)
            ladder = tuple(rung for rung in ladder if rung[1] > spent + 0.02)
        return Recovered(plan, first)

    def _measure(self, plan: Plan) -> Comparison:
        return self.judge.compare(typed_graph(self.judge.network.graph, plan), "Trying a plan")

    def _passes(self, comparison: Comparison) -> bool:
        return bool(gate.judge(comparison, self._least).passed)

    def _moves(self, plan: Plan, diagnosis: Diagnosis) -> list[_Move]:
        """One step up in precision for each part that has any to give, best value first."""
        network, total = self.judge.network, max(sum(self.macs.values()), 1)
        all_costs = max(sum(part.cost for part in diagnosis.parts), 1e-300)
        moves = []
        for part in diagnosis.parts:
            free = [name for name in part.nodes if not plan.layers[name].pinned]
            quantized = [name for name in free if plan.layers[name].quantized]
            reason = f"recovery: it caused {part.cost / all_costs:.1%} of the error at the outputs"
            if quantized:
                share = sum(self.macs.get(name, 0) for name in quantized) / total
                price = sum(self._price(name, plan) for name in quantized) / total + _LAYER_OVERHEAD
                moves.append(_Move(part, dict.fromkeys(quantized, (self.floating, reason)), share, price))
            elif halves := [name for name in free if plan.layers[name].precision in ("fp16", "bf16")]:
                if not any(plan.layers[name].quantized for name in part.nodes):
                    price = sum(self.macs.get(name, 0) for name in halves if name in network.layers) / total
                    moves.append(
                        _Move(part, dict.fromkeys(halves, ("fp32", reason)), price, 2 * price + _LAYER_OVERHEAD)
                    )
        return sorted(moves, key=lambda move: -move.part.cost / move.price)

    def _price(self, name: str, plan: Plan) -> float:
        network = self.judge.network
        if name in network.layers:
            return self.macs[name] * (1 if gains_from_int8(network, name) else 0.5)
        read = [network.graph.by_name[name].input[index] for index in plan.layers[name].quantized]
        return _MACS_PER_SKIP_VALUE * sum(math.prod(self.shapes.get(tensor, ())) for tensor in read)

    def _choose(
        self,
        moves: list[_Move],
        diagnosis: Diagnosis,
        quality: float,
        spent: float,
        ladder: tuple[tuple[float, float], ...],
        passes: bool,
    ) -> list[_Move]:
        """Parts' noises add, so the measured quality and the probe's shares predict what each move gains."""
        total = left = sum(part.cost for part in diagnosis.parts)
        if not math.isfinite(quality):
            return sorted(moves, key=lambda move: -move.part.cost)[: max(sum(m.part.cost >= 1e3 for m in moves), 1)]
        chosen: list[_Move] = []
        must_reach = [] if passes else [(max(self._least + 0.5, quality + 1.5), math.inf)]
        for aim, budget in [*ladder, *must_reach]:
            for move in moves:
                if not total or quality + 10 * math.log10(total / max(left, total * 1e-9)) >= aim:
                    break
                is_worth_it = move.part.cost / left > (0.5 * move.price if budget < 1 else 1e-6)
                if spent + move.share <= budget and is_worth_it and move not in chosen:
                    chosen.append(move)
                    spent, left = spent + move.share, left - move.part.cost
        return chosen
