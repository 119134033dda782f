"""Running one part of a graph as planned and the rest in float, to see what that part costs at the outputs."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtbuild.graph.executor import Executor, Part, Values, advanced
from trtbuild.graph.model import Graph, reads
from trtbuild.records.interface import Feed
from trtbuild.support import parallel

Funnel = tuple[int, tuple[str, ...]]  # A part, and those of its outputs that an earlier part's error must pass through.


@dataclass(frozen=True)
class Trial:
    """Parts on one sample. With a `funnel` they are followed that far one by one, and from there together."""

    sample: int
    starts: dict[int, Values]  # For each part, what is alive after its twin.
    funnel: tuple[Funnel, Values] | None = None  # With what is alive there in float.


@dataclass(frozen=True)
class Probe:
    """The executor's graph and `rounded` are one, in float and as planned, with the same names for the same tensors."""

    executor: Executor
    rounded: Graph
    feeds: Sequence[Feed]
    cost_of: Callable[[int, Values], float]  # Of the outputs for one of `feeds`.
    workers: int

    def twin(self, part: Part) -> Callable[[int, Values], Values]:
        # It may read an FP16 input itself, where the float part reads it through a cast.
        inputs = list(dict.fromkeys([*part.inputs, *self.feeds[0]]))
        run = self.executor.runner(self.rounded, self.rounded.upstream(part.outputs, set(inputs)), inputs, part.outputs)
        return lambda sample, values: run({**self.feeds[sample], **values})

    def trials(self, indices: Collection[int], samples: Iterable[int]) -> Iterator[Trial]:
        """For each of those parts alone."""
        states = {sample: dict(self.feeds[sample]) for sample in samples}
        for index, part in enumerate(self.executor.parts[: max(indices) + 1]):
            twin = self.twin(part) if index in indices else None
            for sample, clean in states.items():
                if twin:
                    yield Trial(sample, {index: advanced(clean, twin(sample, clean), part)})
                states[sample] = advanced(clean, part.run(clean), part)

    def costs(self, trials: Iterable[Trial]) -> dict[int, float]:
        """The mean for each part."""
        found: dict[int, list[float]] = {}
        for costs in parallel.streamed(self._finish, trials, self.workers, ahead=2):
            for index, cost in costs.items():
                found.setdefault(index, []).append(cost)
        return {index: float(np.mean(each)) for index, each in found.items()}

    def _cost(self, sample: int, index: int, values: Values) -> float:
        return self.cost_of(sample, self.executor.run(values, start=index + 1))

    def _finish(self, trial: Trial) -> dict[int, float]:
        if trial.funnel is None:
            return {index: self._cost(trial.sample, index, values) for index, values in trial.starts.items()}
        (end, names), clean = trial.funnel
        together, noises, costs = dict(clean), {}, {}
        for index, values in trial.starts.items():
            for part in self.executor.parts[index + 1 : end + 1]:
                values = advanced(values, part.run(values), part)
            noise = sum(relative_noise(clean[name], values[name]) for name in names)
            if 0 < noise < 1:
                noises[index] = noise
                together |= {name: np.asarray(together[name] + (values[name] - clean[name])) for name in names}
            else:  # It does not add to the others.
                costs[index] = self._cost(trial.sample, end, values)
        total = self._cost(trial.sample, end, together) if noises else 0.0
        return costs | {index: total * noise / sum(noises.values()) for index, noise in noises.items()}

    def funnels(self, floats: Collection[str]) -> dict[int, Funnel]:
        """For the parts that have one nearby. About as many share one as there are funnels."""
        parts = self.executor.parts
        span, found = round(math.sqrt(len(parts))), {}
        for index, part in enumerate(parts):
            changed, first = {name for name in part.outputs if name in floats}, (index // span + 1) * span
            for end in range(index + 1, min(first + 2 * span, len(parts) - span)):
                for node in parts[end].nodes:
                    if node.op_type not in ("Shape", "Size") and not changed.isdisjoint(reads(node)):
                        changed.update(node.output)
                changed -= {name for node in parts[end].nodes for name in node.output}.difference(parts[end].outputs)
                changed.difference_update(parts[end].spent)
                if end >= first and changed and all(each in floats and each in parts[end].outputs for each in changed):
                    found[index] = end, tuple(sorted(changed))
                    break
        return found


def energies(truth: np.ndarray, got: np.ndarray) -> tuple[float, float]:
    """Signal and noise."""
    with np.errstate(all="ignore"):
        values, error = truth.reshape(-1), (got - truth).reshape(-1)
        return float(np.einsum("i,i", values, values)), float(np.einsum("i,i", error, error))


def relative_noise(truth: np.ndarray, got: np.ndarray) -> float:
    """Infinite where either is not finite."""
    if truth.shape != got.shape:
        return math.inf
    signal, noise = energies(np.asarray(truth, np.float32), np.asarray(got, np.float32))
    return noise / max(signal, 1e-30) if math.isfinite(signal + noise) else math.inf
