"""The float model's outputs, which every build is compared with, and what each of them is for."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from trtbuild.data.samples import Sample, SampleSet
from trtbuild.pipeline.devices import Workload
from trtbuild.pipeline.model import Model
from trtbuild.pipeline.per_sample import PerSample
from trtbuild.pipeline.stage import Known, Stage
from trtbuild.recipe.schema import Output
from trtbuild.records.interface import Feed
from trtbuild.records.roles import Role
from trtbuild.support.errors import InputError
from trtbuild.validation import cross_check

if TYPE_CHECKING:
    from trtbuild.validation.engine_check import Profile, Runs
    from trtbuild.validation.simulator import Simulator

T = TypeVar("T")
_EVIDENCE_SAMPLES, _EVIDENCE_VALUES = 32, 20_000_000


class FloatOutputs:
    """All are computed on the device that takes the validation samples."""

    def __init__(self, model: Model, validation: Workload) -> None:
        self.model, self.validation = model, validation

    @property
    def key(self) -> Any:
        return [self.model.source, self.validation.cpu, self.validation.gpu]

    @cached_property
    def _stored(self) -> PerSample[Feed]:
        return PerSample(self.model.source, "reference", dict[str, np.ndarray], self.key, self._prepare)

    def _prepare(self) -> Callable[[Sample], Feed]:
        run = self.validation.cpu.runner(source := self.model.unprepared())
        if gpu := self.validation.gpu:
            feeds = [sample.load() for sample in self.validation.samples.samples[: cross_check.SAMPLES]]
            truths, run = list(map(run, feeds)), gpu.runner(source)
            unordered = self.model.network.after_selections
            got = [{name: each[name] for name in each.keys() - unordered} for each in map(run, feeds)]
            cross_check.require_alike(truths, truths, got)
        return lambda sample: _sound(run(sample.load()), sample)

    @cached_property
    def _stored_sequences(self) -> PerSample[list[Feed]]:
        kind: Any = list[dict[str, np.ndarray]]
        return PerSample(self.model.source, "reference", kind, [self.key, "sequences"], self._prepare_sequences)

    def _prepare_sequences(self) -> Callable[[Sample], list[Feed]]:
        run, loop = self.validation.cpu.runner(self.model.unprepared()), self.model.source.loop

        def outputs(sequence: Sample) -> list[Feed]:
            return [loop.judged(_sound(each, sequence)) for _, each in loop.through(sequence.steps(), run)]

        return outputs

    def of(self, samples: SampleSet) -> Callable[[Sample], Feed]:
        if not samples.sequences:
            return _ensured(self._stored, samples, self.validation.samples)
        whole = self.of_sequences(samples.sequences)

        def of_call(call: Sample) -> Feed:
            assert call.place is not None
            return whole(call.place[0])[call.place[1]]

        return of_call

    def of_sequences(self, sequences: SampleSet) -> Callable[[Sample], list[Feed]]:
        """For each call, on the float model's own state."""
        return _ensured(self._stored_sequences, sequences, self.validation.samples.sequences or SampleSet())


def _ensured(stored: PerSample[T], samples: SampleSet, validation: SampleSet) -> Callable[[Sample], T]:
    wanted = samples
    if validation.preparation == samples.preparation:  # Together, for one load of the model.
        both = {each.digest: each for each in (*validation.samples, *samples.samples)}
        wanted = dataclasses.replace(samples, samples=list(both.values()))
    with stored.context.timed("reference", lambda: stored.has_computed):
        stored.ensure(wanted, "Running the float model")
    return partial(stored.get, samples)


def _sound(outputs: Feed, sample: Sample) -> Feed:
    for name, values in outputs.items():
        if values.dtype.kind == "f" and np.isnan(values).any():
            raise InputError(
                f"The float model itself gives NaN in {name!r} for {sample.where}, so there is nothing to compare "
                "with. Check that sample and the preprocessing."
            )
        if values.dtype == np.float16 and np.isposinf(values).any():
            raise InputError(
                f"The output {name!r} overflows FP16 for {sample.where}, even in the float model. "
                "Remove `io: fp16` from model.edits, or export the model with FP32 outputs."
            )
    return outputs


def infer_roles(
    model: Model,
    reference: FloatOutputs,
    sets: tuple[SampleSet, SampleSet],
    given: Mapping[str, Output],
    is_4_bit: bool,
) -> list[Role]:
    from trtbuild.validation import kinds
    from trtbuild.validation.evidence import Evidence

    validation, searched = sets
    if not (samples := validation or searched):
        return []
    truth = reference.of(samples)
    values = sum(each.size for each in truth(samples.samples[0]).values())
    few = samples.samples[: min(max(_EVIDENCE_VALUES // max(values, 1), 4), _EVIDENCE_SAMPLES)]
    roles = kinds.infer(Evidence.of(model.network, [each.load() for each in few], list(map(truth, few)), given))
    return [dataclasses.replace(each, is_4_bit=is_4_bit and each.kind == "tokens") for each in roles]


@dataclass(frozen=True)
class Testbed:
    """Samples on which a typed graph can be set beside the float model."""

    workload: Workload
    reference: FloatOutputs
    roles: Stage[list[Role]] | Known[list[Role]]

    @property
    def key(self) -> Any:
        return [self.workload, self.reference, self.roles.value]  # Roles are the same from most sets of samples.

    def on_own_state(self, runner: "Runs", profiles: Sequence["Profile"]) -> "Runs":
        """`runner`, which for a model with state then runs whole sequences."""
        from trtbuild.validation.own_state import OnOwnState

        samples, outputs = self.workload.samples, [port.name for port in self.reference.model.source.interface.outputs]
        if not (samples.loop and samples.sequences):
            return runner
        truths = self.reference.of_sequences(samples.sequences)
        return OnOwnState(runner, samples.loop, samples.sequences, truths, profiles, outputs)

    def simulator(self, known: Mapping[str, Feed] | None = None) -> "Simulator":
        """`known` are float outputs that another pass has found, by the sample's digest."""
        from trtbuild.validation.simulator import Simulator

        samples, cpu, gpu = self.workload.samples, self.workload.cpu, self.workload.gpu
        network, on_gpu = self.reference.model.network, gpu.runner if gpu else None
        is_known = known and all(each.digest in known for each in samples.samples)
        truth = (lambda sample: known[sample.digest]) if known and is_known else self.reference.of(samples)
        truths = self.reference.of_sequences(samples.sequences) if samples.sequences else None
        return Simulator(network, cpu.references, samples, truth, cpu.workers, on_gpu, self.roles.value, truths)
