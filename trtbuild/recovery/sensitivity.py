"""Sensitivity analysis: finding the layers that cost accuracy.

The float graph is cut into parts, one layer each. On a few samples, each part in turn is swapped for its quantized
twin and only the parts after it are run again. The samples are fewer for a deeper model, so the whole probe costs about
as much as two passes over the calibration data.
"""

import pickle
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import numpy as np
import xxhash

from trtbuild.graph.executor import Executor, Part, Values, advanced
from trtbuild.graph.model import Graph
from trtbuild.graph.simulate import simulated
from trtbuild.quantize import regions, weights
from trtbuild.quantize.plan import Plan
from trtbuild.quantize.writer import before_passes
from trtbuild.records.diagnosis import WORST, Diagnosis, PartError
from trtbuild.records.interface import Feed
from trtbuild.support import parallel, progress
from trtbuild.validation.comparison import Comparison, decibels
from trtbuild.validation.objective import Objective
from trtbuild.validation.simulator import Simulator

MOST_PARTS = 192  # Beyond this, neighbouring layers share a part.
_PROBED_VALUES = 1 << 20  # Of outputs: with that many, more samples tell no more about a layer's noise.


class Sensitivity:
    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._costs: dict[Hashable, float] = {}  # Kept between plans, so that an unchanged twin costs no more runs.

    def of(self, plan: Plan, comparison: Comparison, passes: float) -> Diagnosis:
        """Rank the layers of `plan`, for the work of about `passes` forward passes."""
        simulator, network, samples = self._simulator, self._simulator.network, self._simulator.samples.samples
        exact = network.guided(weights.rescaled(network.graph, plan.rescales))
        # The pairs of what only moves values repeat those of their readers, whose noise would count twice.
        moving = {n: replace(each, quantized=[]) for n, each in plan.layers.items() if each.reason == regions.MOVES}
        plan = replace(plan, layers=plan.layers | moving)
        rounded = network.guided(simulated(before_passes(network.graph, plan)))
        units = [node.name for node in exact.nodes if node.name in network.layers or plan.layers[node.name].quantized]
        starts = units[:: -(-len(units) // MOST_PARTS) or 1]
        values = sum(each.size for each in simulator.truth(samples[0]).values())
        count = max(min(round(passes * 2 / max(len(starts), 1)), _PROBED_VALUES // max(values, 1) + 1, 32), 2)
        feeds = [simulator.guided_feed(sample, simulator.truth(sample)) for sample in samples[:count]]
        return self._probe(exact, rounded, starts, feeds, Objective(comparison))

    def _probe(
        self, exact: Graph, rounded: Graph, starts: list[str], feeds: list[Feed], cost_of: Objective
    ) -> Diagnosis:
        """`exact` and `rounded` are one graph in float and as planned, with the same names for the same tensors."""
        simulator = self._simulator
        executor = Executor(exact, simulator.references, starts=set(starts))
        truths = list(parallel.ordered_map(executor.run, feeds, simulator.workers))
        states: list[tuple[Values, Values]] = [(dict(feed), dict(feed)) for feed in feeds]  # In float, and as planned.

        loop = simulator.samples.loop  # An error in a state shows in later calls. One in a cache shows in this one too.
        carried = [name for name in loop.unjudged if name in exact.output_names] if loop and not loop.grows else []

        def step(index: int, part: Part, twin: Callable[[Values], Values], sample: int) -> np.ndarray:
            clean, running = states[sample]
            made, alone, so_far = part.run(clean), twin({**feeds[sample], **clean}), twin({**feeds[sample], **running})
            states[sample] = advanced(clean, made, part), advanced(running, so_far, part)
            if (key := (sample, *alone, _digest(alone))) not in self._costs:
                outputs = executor.run(advanced(clean, alone, part), start=index + 1)
                self._costs[key] = cost_of(truths[sample], outputs, feeds[sample]) + sum(
                    _relative_noise(truths[sample], outputs, name) for name in carried
                )
            return np.array([self._costs[key], *_energies(made, alone), _energies(made, so_far)[1]])

        parts = []
        with progress.task("Ranking layers", len(executor.parts)) as advance, np.errstate(all="ignore"):
            for index, part in enumerate(executor.parts):
                # A twin may read an FP16 input itself, where the float part reads it through a cast.
                inputs = list(dict.fromkeys([*part.inputs, *feeds[0]]))
                twin = executor.runner(rounded, rounded.upstream(part.outputs, set(inputs)), inputs, part.outputs)
                figures = parallel.ordered_map(partial(step, index, part, twin), range(len(feeds)), simulator.workers)
                cost, signal, local, running = np.mean(list(figures), axis=0).tolist()
                ratios = (round(decibels(signal, noise), 1) for noise in (local, running))
                parts.append(PartError([node.name for node in part.nodes], cost, *ratios))
                advance()
        return Diagnosis(parts, len(feeds))


def _relative_noise(truth: Values, got: Values, name: str) -> float:
    signal, noise = _energies({name: truth[name].astype(np.float32)}, {name: got[name].astype(np.float32)})
    return min(noise / max(signal, 1e-30), WORST) if np.isfinite(noise) else WORST


def _digest(values: Values) -> bytes:
    return xxhash.xxh3_128_digest(pickle.dumps(list(values.values())))


def _energies(truth: Values, got: Values) -> tuple[float, float]:
    """Signal and noise in the part's last float output."""
    name = next((n for n in reversed(truth) if getattr(truth[n], "dtype", None) == np.float32), None)
    if name is None or truth[name].shape != got[name].shape:
        return 0.0, 0.0
    with np.errstate(all="ignore"):
        values, error = truth[name].reshape(-1), (got[name] - truth[name]).reshape(-1)
        signal, noise = float(np.einsum("i,i", values, values)), float(np.einsum("i,i", error, error))
    return (signal, noise) if np.isfinite(signal) else (0.0, 0.0)  # A mask's infinities say nothing.
