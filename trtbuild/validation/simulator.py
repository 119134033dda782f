"""Running a typed graph on samples, beside the float model's outputs for them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from trtbuild.data.samples import Sample, SampleSet
from trtbuild.graph.executor import Executor
from trtbuild.graph.model import Graph
from trtbuild.graph.network import Network
from trtbuild.graph.plugins.custom_ops import Reference
from trtbuild.graph.simulate import simulated, with_integer_products
from trtbuild.records.interface import Feed
from trtbuild.records.roles import PLAIN, Role
from trtbuild.support import parallel
from trtbuild.validation import cross_check
from trtbuild.validation.comparison import Comparison, batch_of

_LONG_SEQUENCE = 16  # Calls.
_FEWEST_TO_STOP = 8
_TELLING_VALUES, _FEWEST = 2_000_000, 4  # Of each output; and samples.


@dataclass(frozen=True)
class Simulator:
    network: Network
    references: Mapping[str, Reference]
    samples: SampleSet
    truth: Callable[[Sample], Feed]  # The source model's outputs for one of `samples`.
    workers: int
    on_gpu: Callable[[Graph], Callable[[Feed], Feed]] | None = None  # Runs a whole graph there.
    roles: Sequence[Role] = ()
    truths: Callable[[Sample], list[Feed]] | None = None  # For each call of one of the samples' sequences.

    def on_few(self) -> "Simulator":
        """On no more samples than tell the noise of plain values, of which large outputs take few."""
        if self.samples.sequences or any(role.kind not in PLAIN for role in self.roles):
            return self
        truth = self.truth(self.samples.samples[0])
        values = min((truth[name].size for name in self.network.judged if name in truth), default=0)
        return replace(self, samples=self.samples.first(max(_TELLING_VALUES // max(values, 1), _FEWEST)))

    def guided_feed(self, sample: Sample, truth: Feed) -> Feed:
        return {**sample.load(), **{name: truth[name] for name in self.network.chosen}}

    def outputs(self, typed: Graph, label: str, guided: bool = True) -> Iterator[tuple[Feed, Feed, Feed]]:
        """For each sample: the float model's outputs, those of `typed`, and what they were fed."""
        view = self.network.guided if guided else self.network.whole
        on_cpu = Executor(view(simulated(with_integer_products(typed))), self.references).run

        def run(sample: Sample, execute: Callable[[Feed], Feed] = on_cpu) -> tuple[Feed, Feed, Feed]:
            truth = self.truth(sample)
            feed = self.guided_feed(sample, truth) if guided else sample.load()
            return truth, self._judged(execute(feed)), feed

        if self.on_gpu is None or not guided:
            return parallel.ordered_map(run, self.samples.samples, self.workers, label)
        on_gpu, first = (
            partial(run, execute=self.on_gpu(view(simulated(typed)))),
            self.samples.samples[: cross_check.SAMPLES],
        )
        truths, seen, _ = zip(*parallel.ordered_map(run, first, self.workers), strict=True)
        checked = list(map(on_gpu, first))
        cross_check.require_alike(truths, seen, [got for _, got, _ in checked])
        return chain(checked, parallel.ordered_map(on_gpu, self.samples.samples[len(first) :], self.workers, label))

    def _judged(self, outputs: Feed) -> Feed:
        return loop.judged(outputs) if (loop := self.samples.loop) else outputs

    def compare(self, typed: Graph, label: str, until: Callable[[Comparison], bool] | None = None) -> Comparison:
        """It stops after a quarter or a half of the samples, if `until` holds by then."""
        if self.samples.sequences:
            return self._on_own_state(typed, label)
        comparison, stops = Comparison(self.roles), (len(self.samples) // 4, len(self.samples) // 2)
        for count, (truth, got, feed) in enumerate(self.outputs(typed, label), 1):
            comparison.add(truth, got, batch_of(feed), feed)
            if until and count in stops and count >= _FEWEST_TO_STOP and until(comparison):
                break
        return comparison

    def by_sequence(self, typed: Graph, label: str) -> Iterator[list[tuple[Feed, Feed, Feed]]]:
        """As `outputs`, for every call of each sequence, with `typed` on its own state."""
        loop, sequences, truths_of = self.samples.loop, self.samples.sequences, self.truths
        assert loop and sequences and truths_of
        execute = Executor(self.network.guided(simulated(typed)), self.references).run

        def run(sequence: Sample) -> list[tuple[Feed, Feed, Feed]]:
            truths, chosen = truths_of(sequence), self.network.chosen
            steps = [
                {**step, **{n: truth[n] for n in chosen}} for step, truth in zip(sequence.steps(), truths, strict=True)
            ]
            got = (loop.judged(outputs) for _, outputs in loop.through(steps, execute))
            return list(zip(truths, got, steps, strict=True))

        return parallel.ordered_map(run, sequences.samples, self.workers, label)

    def _on_own_state(self, typed: Graph, label: str) -> Comparison:
        comparison, late = Comparison(self.roles), Comparison(self.roles)
        for calls in self.by_sequence(typed, label):
            for step, (truth, got, feed) in enumerate(calls):
                comparison.add(truth, got, batch_of(feed), feed)
                if len(calls) >= _LONG_SEQUENCE and 4 * step >= 3 * len(calls):
                    late.add(truth, got, batch_of(feed), feed)
        comparison.late = late
        return comparison

    def signals(self) -> Comparison:
        """The float model against itself, which is enough to group and weigh its outputs' channels."""
        comparison = Comparison(self.roles)
        for sample in self.samples.samples[:32]:
            truth, feed = self.truth(sample), sample.load()
            comparison.add(truth, {n: truth[n] for n in self.network.judged if n in truth}, batch_of(feed), feed)
        return comparison
