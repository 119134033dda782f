"""For a model with state: from sequences to some of their calls, each with the state that the float model had there."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from trtbuild.data.samples import Data, Sample, SampleSet
from trtbuild.data.sequences import SequenceFeeder
from trtbuild.pipeline.devices import Cpu
from trtbuild.pipeline.model import Model
from trtbuild.pipeline.per_sample import PerSample
from trtbuild.records.interface import Feed

_CALLS, _LEAST_OF_ONE, _MOST_OF_ONE = 512, 8, 64
_STEPWISE = 16  # Of the calibration samples. Ranges and weights need no more texts than these to be cut into steps.


def unrolled(chosen: Data, model: Model, cpu: Cpu) -> Data:
    """Any other model's data stays as it is."""

    def calls(given: SampleSet, stepwise: int) -> SampleSet:
        is_due = isinstance(given.feeder, SequenceFeeder) and not given.sequences
        return _Calls(given, stepwise, model, cpu).as_set() if is_due else given

    validation = calls(chosen.validation, len(chosen.validation))
    return replace(chosen, calibration=calls(chosen.calibration, _STEPWISE), validation=validation)


class _Calls:
    def __init__(self, given: SampleSet, stepwise: int, model: Model, cpu: Cpu) -> None:
        assert isinstance(given.feeder, SequenceFeeder)
        self.feeder, self.model, self.cpu, self._turn = given.feeder, model, cpu, threading.Lock()
        cut = [self._cut(each, index < stepwise) for index, each in enumerate(given.samples)]
        self.sequences = replace(given, samples=cut)
        self.count = min(max(_CALLS // len(given), _LEAST_OF_ONE), _MOST_OF_ONE)
        reads = [model.source, cpu, self.count]
        kind: Any = list[dict[str, np.ndarray]]
        self._states: PerSample[list[Feed]] = PerSample(model.source, "states", kind, reads, self._prepare)
        self._is_ensured = False

    def _cut(self, sample: Sample, is_stepwise: bool) -> Sample:
        steps = partial(self.feeder.steps, sample.records[0], is_stepwise)
        return replace(sample, digest=f"{sample.digest}/{is_stepwise}", steps=steps)

    def _picks(self, sequence: Sample) -> list[int]:
        """Spread from the first step to the last."""
        count = sequence.steps().count
        return np.linspace(0, count - 1, min(self.count, count)).round().astype(int).tolist()

    def _prepare(self) -> Callable[[Sample], list[Feed]]:
        run, loop = self.cpu.runner(self.model.unprepared()), self.feeder.loop

        def states(sequence: Sample) -> list[Feed]:
            picks = self._picks(sequence)
            calls = enumerate(islice(loop.through(sequence.steps(), run), picks[-1]), 1)
            return [loop.after(outputs) for step, (_, outputs) in calls if step in picks]

        return states

    def _load(self, sequence: Sample, order: int, step: int) -> Feed:
        feed = sequence.steps().at(step)
        if not step:
            return {**feed, **self.feeder.loop.start(feed)}
        with self._turn:
            if not self._is_ensured:
                self._states.ensure(self.sequences, "Following the state")
                self._is_ensured = True
        return {**feed, **self._states.get(self.sequences, sequence)[order - 1]}

    def as_set(self) -> SampleSet:
        calls = [
            Sample(
                f"{e.name}, step {step}",
                f"{e.digest}/{step}",
                e.records,
                partial(self._load, e, order, step),
                place=(e, step),
            )
            for e in self.sequences.samples
            for order, step in enumerate(self._picks(e))
        ]
        preparation = [self.sequences.preparation, self._states.key]
        return SampleSet(calls, self.feeder, preparation, self.sequences)
