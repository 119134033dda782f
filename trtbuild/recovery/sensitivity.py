"""Sensitivity analysis: finding the layers that cost accuracy.

The float graph is cut into parts, one layer each. On a few samples, each part in turn is swapped for its quantized
twin and only the parts after it are run again. The samples are fewer for a deeper model.

A quick ranking lets neighbouring parts share the rest of the way, and splits what they cost by their noise where they
meet. Most of the error comes from a few parts, and those alone are then tried one by one, on more samples.
"""

import math
import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from trtbuild.data.samples import Sample
from trtbuild.graph.executor import Executor, Part, Values, advanced
from trtbuild.graph.model import Graph
from trtbuild.graph.simulate import simulated
from trtbuild.quantize import regions, weights
from trtbuild.quantize.plan import Plan
from trtbuild.quantize.writer import before_passes
from trtbuild.records.diagnosis import WORST, Diagnosis, PartError
from trtbuild.recovery.probe import Funnel, Probe, Trial, energies, relative_noise
from trtbuild.support import progress
from trtbuild.validation.comparison import Comparison, decibels
from trtbuild.validation.objective import Objective
from trtbuild.validation.simulator import Simulator

MOST_PARTS = 192  # Beyond this, neighbouring layers share a part.
_PROBED_VALUES = 1 << 20  # Of outputs: with that many, more samples tell no more about a layer's noise.
_MANY_VALUES = 256  # With that many, one sample tells the noisy layers from the quiet ones.
_FEWEST_FOR_MEASURES = 3  # Samples. Each has few detections, or few tokens in doubt.
_DEEP = 20  # Parts. With fewer, no ranking is slow.
_SCREENED = 4  # A quick ranking tries every part on one in so many of the samples.
_WORTH_A_CLOSER_LOOK = 0.01  # Of the error.
_FAR_QUIETER, _LINEAR = 0.01, 0.1  # A twin's noise over an earlier twin's; and the costs that follow the noise.


@dataclass
class _Finding:
    digest: bytes  # Of what the twin gave.
    noise: float  # In that.
    cost: float = 0.0
    is_close: bool = False  # Whether it had the closer look.


class Sensitivity:
    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._found: dict[tuple[str, ...], _Finding] = {}  # Kept between plans, by the part's nodes.
        self._order: list[Sample] = []

    def of(self, plan: Plan, comparison: Comparison, passes: float, is_quick: bool = False) -> Diagnosis:
        """Rank the layers of `plan`, for the work of about `passes` forward passes, or of far fewer."""
        simulator, network, samples = self._simulator, self._simulator.network, self._simulator.samples.samples
        exact = network.guided(weights.rescaled(network.graph, plan.rescales))
        # The pairs of what only moves values repeat those of their readers, whose noise would count twice.
        moving = {n: replace(each, quantized=[]) for n, each in plan.layers.items() if each.reason == regions.MOVES}
        plan = replace(plan, layers=plan.layers | moving)
        rounded = network.guided(simulated(before_passes(network.graph, plan)))
        units = [node.name for node in exact.nodes if node.name in network.layers or plan.layers[node.name].quantized]
        starts = units[:: -(-len(units) // MOST_PARTS) or 1]
        is_quick = is_quick and len(starts) >= _DEEP
        if is_quick and comparison.measures:
            samples = self._order = self._order or _noisiest_first(samples, comparison)
        values = sum(each.size for each in simulator.truth(samples[0]).values())
        screened, count = _counts(passes * 2 / max(len(starts), 1), values, is_quick, bool(comparison.measures))
        with ThreadPoolExecutor(simulator.workers) as pool, np.errstate(all="ignore"):
            probe = self._probe(exact, rounded, starts, samples[:count], Objective(comparison), pool)
            findings, ratios = self._screen(probe, screened, is_quick, pool)
            if screened < len(probe.feeds):
                _look_closer(probe, findings, screened, passes / _SCREENED / 2)
        parts = zip(probe.executor.parts, findings, ratios, strict=True)
        errors = [PartError([node.name for node in part.nodes], found.cost, *pair) for part, found, pair in parts]
        return Diagnosis(errors, len(probe.feeds))

    def _probe(
        self,
        exact: Graph,
        rounded: Graph,
        starts: list[str],
        samples: Sequence[Sample],
        objective: Objective,
        pool: ThreadPoolExecutor,
    ) -> Probe:
        simulator = self._simulator
        feeds = [simulator.guided_feed(sample, simulator.truth(sample)) for sample in samples]
        executor = Executor(exact, simulator.references, starts=set(starts))
        truths = [pool.submit(executor.run, feed) for feed in feeds]
        loop = simulator.samples.loop  # An error in a state shows in later calls. One in a cache shows in this one too.
        carried = [name for name in loop.unjudged if name in exact.output_names] if loop and not loop.grows else []

        def cost_of(sample: int, outputs: Values) -> float:
            truth = truths[sample].result()
            in_states = sum(min(relative_noise(truth[name], outputs[name]), WORST) for name in carried)
            return objective(truth, outputs, feeds[sample]) + in_states

        return Probe(executor, rounded, feeds, cost_of, simulator.workers)

    def _screen(
        self, probe: Probe, count: int, is_quick: bool, pool: ThreadPoolExecutor
    ) -> tuple[list[_Finding], list[list[float]]]:
        """Every part on the first `count` samples, with the SQNR at its outputs: alone, and after all before it."""
        findings, ratios, parts = list[_Finding](), list[list[float]](), probe.executor.parts
        funnels = probe.funnels(self._simulator.network.floats) if is_quick else {}

        def trials() -> Iterator[Trial]:
            clean = running = [dict(feed) for feed in probe.feeds[:count]]
            waiting: dict[Funnel, list[dict[int, Values]]] = {}
            for index, part in enumerate(parts):
                floats, twin = pool.map(part.run, clean), probe.twin(part)
                twins = [pool.map(twin, range(len(clean)), states) for states in (clean, running)]
                made, alone, so_far = map(list, (floats, *twins))
                signal, local = np.mean(list(map(_energies, made, alone)), axis=0).tolist()
                total = float(np.mean(list(map(_energies, made, so_far)), axis=0)[1])
                ratios.append([round(decibels(signal, noise), 1) for noise in (local, total)])
                found, is_known = self._recalled(part, _Finding(_digest(alone), local), is_quick)
                findings.append(found)
                for sample, state in enumerate([] if is_known else clean):
                    start = {index: advanced(state, alone[sample], part)}
                    if index in funnels:
                        waiting.setdefault(funnels[index], [{} for _ in clean])[sample].update(start)
                    else:
                        yield Trial(sample, start)
                clean = [advanced(*pair, part) for pair in zip(clean, made, strict=True)]
                running = [advanced(*pair, part) for pair in zip(running, so_far, strict=True)]
                for funnel in [each for each in waiting if each[0] == index]:
                    yield from (Trial(at, starts, (funnel, clean[at])) for at, starts in enumerate(waiting.pop(funnel)))
                advance()

        with progress.task("Ranking layers", len(parts)) as advance:
            for index, cost in probe.costs(trials()).items():
                findings[index].cost = cost
        return findings, ratios

    def _recalled(self, part: Part, new: _Finding, may_guess: bool) -> tuple[_Finding, bool]:
        """With its cost, where that follows from an earlier plan's: the twin is the same, or far quieter."""
        old = self._found.get(key := tuple(node.name for node in part.nodes))
        if old and old.digest == new.digest:
            return old, True
        self._found[key] = new
        if may_guess and old and 0 < old.cost < _LINEAR and 0 < new.noise < _FAR_QUIETER * old.noise < math.inf:
            new.cost = old.cost * new.noise / old.noise
        return new, bool(new.cost)


def _look_closer(probe: Probe, findings: list[_Finding], seen: int, passes: float) -> None:
    """Try the costliest parts on the samples after the first `seen`, which also shows how typical those were."""
    samples, total, chosen = range(seen, len(probe.feeds)), sum(each.cost for each in findings), list[int]()
    for index in sorted(range(len(findings)), key=lambda index: -findings[index].cost):
        if passes > 0 and findings[index].cost > _WORTH_A_CLOSER_LOOK * total and not findings[index].is_close:
            chosen.append(index)
            passes -= len(samples) * (1 - index / len(findings))
    if not chosen:
        return
    is_first, before = not any(each.is_close for each in findings), sum(findings[index].cost for index in chosen)
    for index, cost in probe.costs(probe.trials(chosen, samples)).items():
        found = findings[index]
        found.cost, found.is_close = (found.cost * seen + cost * len(samples)) / len(probe.feeds), True
    after = sum(findings[index].cost for index in chosen)
    if is_first and max(before, after) < 1:
        for each in findings:
            each.cost *= 1 if each.is_close else after / before


def _counts(affordable: float, values: int, is_quick: bool, has_measures: bool) -> tuple[int, int]:
    """The samples on which every part is tried, and those on which the costliest are. `values` are of the outputs."""
    count = max(min(round(affordable), _PROBED_VALUES // max(values, 1) + 1, 32), 2)
    if not is_quick:
        return count, count
    if has_measures:
        return (screened := max(count // _SCREENED, _FEWEST_FOR_MEASURES)), max(count, 2 * screened)
    if 2 * values >= _PROBED_VALUES:
        return 1, 1
    return max(count // _SCREENED, 1 if values >= _MANY_VALUES else 2), count


def _noisiest_first(samples: list[Sample], comparison: Comparison) -> list[Sample]:
    """A picture with little to detect in it tells little."""
    measures = [each for each in comparison.measures if len(each.tallies) == len(samples)]
    with np.errstate(all="ignore"):
        noises = sum((np.array(list(map(each.noise, each.tallies))) for each in measures), np.zeros(len(samples)))
    return [samples[index] for index in np.argsort(-noises, kind="stable")]


def _digest(made: list[Values]) -> bytes:
    return xxhash.xxh3_128_digest(pickle.dumps([list(each.items()) for each in made]))


def _energies(truth: Values, got: Values) -> tuple[float, float]:
    """Signal and noise in the part's last float output."""
    name = next((n for n in reversed(truth) if getattr(truth[n], "dtype", None) == np.float32), None)
    if name is None or truth[name].shape != got[name].shape:
        return 0.0, 0.0
    signal, noise = energies(truth[name], got[name])
    return (signal, noise) if np.isfinite(signal) else (0.0, 0.0)  # A mask's infinities say nothing.
