"""Checking an engine with no real sample, against the graph that passed the gate.

The inputs are made up, and the truth is that graph in float. Made-up inputs suit its scales less than real ones, so the
CPU's simulation of it shows how close a right engine can be expected to come.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trtbuild.graph.executor import Executor
from trtbuild.graph.model import Graph
from trtbuild.graph.plugins.custom_ops import Reference
from trtbuild.graph.simulate import float_twin, simulated
from trtbuild.records.input_statistics import made_up_feeds
from trtbuild.records.interface import Feed
from trtbuild.records.manifest import Latency, Manifest
from trtbuild.records.verdict import OutputFigures, Verdict
from trtbuild.support import parallel
from trtbuild.support.errors import InputError
from trtbuild.validation import engine_check, gate
from trtbuild.validation.comparison import Comparison
from trtbuild.validation.engine_check import Case, Pair, Runner

_CALLS = 8
ROUNDING_DB = 6.0  # Two right runs of a quantized graph round differently, but are about as far from the truth.
ROUNDING_POINTS = 25.0  # Of agreement, for outputs that are integers.
_TELLING_DB = 1.0  # An engine that gives one answer to everything scores under this.
_TELLING_POINTS = 90.0
_REMEDY = "Build it on this machine, or with validation.keep_samples=4"


@dataclass(frozen=True)
class Expected:
    """Cases, and what the CPU's simulation gives for each."""

    cases: list[Case]
    simulated: list[Feed]
    unordered: list[str]
    least: float  # The SQNR that is wanted of so few cases.

    def run(self, cases: Iterable[Case], see: Callable[[Case, Feed], None], measure: bool) -> None:
        for case, got in zip(cases, self.simulated, strict=True):
            see(case, got)

    @property
    def pairs(self) -> list[Callable[[], Pair]]:
        return [lambda case=case: (case.feed, case.truth) for case in self.cases]  # type: ignore[misc]

    @cached_property
    def verdict(self) -> Verdict:
        return engine_check.check(self, self.cases, self.unordered, self.least, False)[0]

    @cached_property
    def figures(self) -> dict[str, OutputFigures]:
        return {each.name: each for each in self.verdict.outputs}

    def needed(self, name: str, wanted: float) -> float:
        """`wanted` is under `least` by the allowance for the case at hand."""
        reached = self.figures[name].sqnr_db if name in self.figures else None
        return -math.inf if reached is None else wanted - max(self.least - (reached - ROUNDING_DB), 0)

    @cached_property
    def told(self) -> set[str]:
        """The outputs by which these cases tell a right engine from a wrong one."""
        return {name for name, each in self.figures.items() if self._is_telling(each)}

    def _is_telling(self, output: OutputFigures) -> bool:
        if all(np.array_equal(case.truth[output.name], self.cases[0].truth[output.name]) for case in self.cases):
            return False
        if output.sqnr_db is None:
            return (output.agreement or 0) >= _TELLING_POINTS
        return self.needed(output.name, self.least) >= min(_TELLING_DB, self.least)


def expected_of(
    typed: Graph, references: Mapping[str, Reference] | str, record: Manifest, kept: Sequence[Pair] = ()
) -> Expected | str:
    """On the `kept` samples, or else on made-up ones. Text, given or returned, says why the graph cannot be run."""
    feeds, truths = [feed for feed, _ in kept], [truth for _, truth in kept]
    feeds = feeds or made_up_feeds(record.inputs, next(iter(record.profiles), {}), record.input_statistics, _CALLS)
    if isinstance(references, str):
        if not kept:
            return references
        simulation = truths
    else:

        def outputs_of(graph: Graph) -> list[Feed]:
            return list(parallel.ordered_map(Executor(graph, references).run, feeds, parallel.usable_cores()))

        try:
            truths, simulation = truths or outputs_of(float_twin(typed)), outputs_of(simulated(typed))
        except InputError as error:
            return f"the graph cannot be run on made-up inputs ({str(error).splitlines()[0]}). {_REMEDY}"
    cases = [Case("", 0, feed, truth) for feed, truth in zip(feeds, truths, strict=True)]
    found = Expected(cases, simulation, record.unordered_outputs, record.min_sqnr - engine_check.SHAPE_ALLOWANCE_DB)
    overflows = any(gate.NOT_FINITE in fault for fault in found.verdict.faults)
    return f"made-up inputs overflow the graph. {_REMEDY}" if overflows else found


def check(
    runner: Runner, typed: Graph, references: Mapping[str, Reference] | str, record: Manifest, measure: bool
) -> tuple[Verdict, Latency | None]:
    if isinstance(expected := expected_of(typed, references, record), str):
        return untold(expected), None

    def judge(comparison: Comparison, wanted: float) -> Verdict:
        verdict, faults = gate.verdict_on(comparison, wanted), []
        for got in verdict.outputs:
            output, simulation = comparison.outputs[got.name], expected.figures.get(got.name, got)
            if output.wrong_shapes:
                faults.append(f"{got.name} has another shape than the graph's")
            elif output.not_finite:
                faults.append(f"{got.name} has {output.not_finite:,} {gate.NOT_FINITE}")
            elif got.sqnr_db is not None and got.sqnr_db < (floor := expected.needed(got.name, wanted)):
                faults.append(f"{got.name} is {got.sqnr_db:.1f} dB from the graph in float, and needs {floor:.1f}")
            elif not output.is_float and (got.agreement or 0) < (simulation.agreement or 0) - ROUNDING_POINTS:
                faults.append(f"{got.name} equals the graph's in only {got.agreement:.0f}% of its values")
        return dataclasses.replace(verdict, passed=not faults, faults=faults)

    all_shapes = engine_check.cases_for(expected.pairs, record.profiles, None)
    verdict, latency = engine_check.check(runner, all_shapes, expected.unordered, expected.least, measure, judge)
    if verdict.passed and not expected.told:
        return untold(None), latency
    unjudged = [port.name for port in record.outputs if port.name not in expected.told]
    return dataclasses.replace(verdict, made_up=True, unjudged=unjudged), latency


def untold(why: str | None) -> Verdict:
    alike = f"made-up inputs cannot tell a right engine of this model from a wrong one. {_REMEDY}"
    return Verdict(checked=False, notes=[why or alike])
