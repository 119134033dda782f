"""The stages that run the finished engine: its check, and its timing."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from trtbuild.data.samples import Sample, SampleSet
from trtbuild.pipeline.engine import TensorRt, build_as_given
from trtbuild.pipeline.gate import Gate
from trtbuild.pipeline.model import Traits
from trtbuild.pipeline.reference import FloatOutputs
from trtbuild.pipeline.stage import Stage
from trtbuild.pipeline.typed import Typed
from trtbuild.records import manifest
from trtbuild.records.diagnosis import Diagnosis
from trtbuild.records.interface import Feed
from trtbuild.records.manifest import Latency
from trtbuild.records.verdict import Verdict
from trtbuild.runtime import exchange
from trtbuild.support import parallel
from trtbuild.support.content import File, Files
from trtbuild.support.errors import EngineError

if TYPE_CHECKING:
    from trtbuild.validation.engine_check import Case, Pair, Runner


@dataclass(frozen=True)
class Verified:
    verdict: Verdict
    latency: Latency | None = None
    diagnosis: Diagnosis | None = None  # Of a wrong engine.


def runner_for(tensorrt: TensorRt, engine: File) -> "Runner":
    from trtbuild.validation.engine_check import Runner

    card, plugins = gpu.name if (gpu := tensorrt.machine.gpu) else "", tensorrt.libraries.requests()
    return Runner(engine, tensorrt.toolchain.name, card, plugins, tensorrt.python_path, tensorrt.python)


def twin(tensorrt: TensorRt, typed: Typed, graph: Files) -> "Runner":
    """For another form of the build's graph."""
    written = typed.written.value
    stage = tensorrt.context.stage("twin", build_as_given, tensorrt, written.files | graph, written.pins)
    return runner_for(tensorrt, stage.value.files[manifest.ENGINE])


def _pairs(reference: FloatOutputs, samples: SampleSet) -> list[Callable[[], "Pair"]]:
    truth, names = reference.of(samples), [port.name for port in reference.model.source.interface.outputs]

    def pair(sample: Sample) -> "Pair":
        return sample.load(), {name: value for name, value in truth(sample).items() if name in names}

    return [partial(pair, sample) for sample in samples.samples]


def verify(
    tensorrt: TensorRt, engine: File, typed: Typed, gate: Gate, traits: Stage[Traits], _gpu: str, measure: bool
) -> Verified:
    from trtbuild.validation import engine_check

    cpu, samples = gate.testbed.workload.cpu, gate.testbed.workload.samples
    pairs, source = _pairs(gate.testbed.reference, samples), cache(lambda: cpu.runner(typed.model.unprepared()))

    def cases(most: int | None = None) -> Iterator["Case"]:
        def reference(feeds: list[Feed]) -> list[Feed]:
            return list(parallel.ordered_map(source(), feeds, cpu.workers))

        return engine_check.cases_for(pairs[:most], tensorrt.profiles, reference)

    runner, unordered, roles = runner_for(tensorrt, engine), traits.value.unordered_outputs, gate.testbed.roles.value
    stateful = gate.testbed.on_own_state(runner, tensorrt.profiles)
    verdict, latency = engine_check.check(stateful, cases(), unordered, gate.min_sqnr, measure, roles=roles)
    verdict = dataclasses.replace(verdict, samples=min(verdict.samples, samples.count))
    if verdict.passed is False:
        return Verified(verdict, diagnosis=_diagnose(tensorrt, typed, gate, cases(2)))
    return Verified(verdict, latency and _completed(latency, tensorrt, typed, cases(2)))


def _completed(latency: Latency, tensorrt: TensorRt, typed: Typed, cases: Iterator["Case"]) -> Latency:
    """With times for the source's nodes alone, and beside the FP16 twin's."""
    layers = typed.written.value.layers
    times = {name: round(latency.layers_ms[name], 5) for name in layers if name in latency.layers_ms}
    added = sum(time for name, time in latency.layers_ms.items() if name not in layers)
    latency = dataclasses.replace(latency, layers_ms=times | {"(casts, Q/DQ and reformats)": round(added, 5)})
    if not typed.written.value.quantized:
        return latency
    best = (case for case in cases if case.is_best or not tensorrt.profiles)
    timed = twin(tensorrt, typed, typed.half_twin()).run(best, lambda *_: None, True)
    return dataclasses.replace(latency, fp16_median_ms=timed.median_ms if timed else None)


def _diagnose(tensorrt: TensorRt, typed: Typed, gate: Gate, cases: Iterator["Case"]) -> Diagnosis | None:
    """Where the engine leaves the simulation, from a second engine that gives every layer's output."""
    from trtbuild.graph import protos
    from trtbuild.graph.simulate import simulated
    from trtbuild.validation.engine_check import departures

    graph, found = typed.graph(), dict[str, np.ndarray]()
    made = {name: graph.by_name[name].output[0] for name in typed.model.network.layers if name in graph.by_name}
    exposed = protos.giving(graph, made.values())
    try:
        runner, case = twin(tensorrt, typed, protos.to_files(exposed, manifest.MODEL)), next(cases)
        expected = gate.testbed.workload.cpu.runner(simulated(exposed))(case.feed)
        runner.run([dataclasses.replace(case, truth={})], lambda _, got: found.update(got), False)
    except EngineError:
        return None
    return departures({name: (expected[tensor], found[tensor]) for name, tensor in made.items()})


def keep_samples(reference: FloatOutputs, few: SampleSet) -> File:
    """With the float model's outputs, for `trtbuild verify`."""
    arrays: dict[str, np.ndarray] = {}
    for index, load in enumerate(_pairs(reference, few)):
        for side, feed in zip(("in", "out"), load(), strict=True):
            arrays |= {f"{index} {side} {name}": value for name, value in feed.items()}
    return File.of(exchange.to_bytes(arrays))
