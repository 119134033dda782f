"""Running both sides of a comparison on the same samples, as far as their models and the data are here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from trtbuild.data.samples import Data
from trtbuild.graph.executor import Executor
from trtbuild.graph.model import Graph
from trtbuild.graph.simulate import simulated
from trtbuild.pipeline.bundles import DataStages
from trtbuild.pipeline.fetching import Fetched
from trtbuild.recipe import privacy
from trtbuild.recipe.compose import Composer
from trtbuild.recipe.schema import Recipe
from trtbuild.recipe.wording import put, value_at
from trtbuild.releases import locked, ranges, sides
from trtbuild.releases.sides import Side
from trtbuild.resolver import provenance
from trtbuild.resolver.publishing import folder_of
from trtbuild.resolver.resolve import Resolver
from trtbuild.support import parallel
from trtbuild.support.errors import TrtbuildError, file_errors_explained
from trtbuild.support.secrets import shareable
from trtbuild.validation.metrics import Metric
from trtbuild.validation.objective import Objective

# The keys that make a side's float model and graph of a file.
_SHAPING = (
    ("model", "edits"),
    ("inputs",),
    ("outputs",),
    ("precision",),
    ("target", "engine"),
    ("target", "runtime"),
    ("calibration", "table_header"),
)
_SAMPLES_FOR_RANGES = 4


@dataclass
class Scores:
    """By the name of a sample, or of a sequence."""

    noise: dict[str, float] = field(default_factory=dict)  # Against the side's own float model.
    labelled: dict[str, list[Any]] = field(default_factory=dict)  # What the metric keeps of each record.
    harm: dict[str, float] = field(default_factory=dict)  # By tensor.


@dataclass(frozen=True)
class Outcome:
    graphs: list[Graph | None]
    scores: list[Scores] = field(default_factory=lambda: [Scores(), Scores()])
    metric: Metric | None = None
    notes: list[str] = field(default_factory=list)


class Trial:
    """`given` is a recipe that tells where the model and the data are. Without it, the sides' own are asked."""

    def __init__(self, a: Side, b: Side, given: Recipe | None, overrides: Sequence[str], fetched: Fetched) -> None:
        self.a, self.b, self._given, self._overrides, self._fetched = a, b, given, overrides, fetched
        self._obstacles: list[str] = []

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """What cannot be found or run leaves the recorded figures to compare."""
        try:
            with file_errors_explained():
                yield
        except TrtbuildError as error:
            self._obstacles.append(shareable(" ".join(error.faults[0].split())))

    @cached_property
    def _recipes(self) -> list[Recipe]:
        found = [self._given] if self._given else []
        for file in dict.fromkeys(filter(None, (None if found else self.b.recipe_file, self.a.recipe_file))):
            with nullcontext() if self._overrides and not found else self._noting():  # A mistyped override is an error.
                found.append(Composer(file).recipe(self._overrides))
        return found

    def _resolver(self, side: Side, base: Recipe, data: Recipe) -> Resolver | None:
        """For the side's float model, made of `base`'s file, on `data`'s samples. None if that is another model."""
        if side.provenance is None or (recipe := _adapted(side, base, data)) is None:
            return None
        commits, verbatim = (side.lock.commits, side.lock.verbatim) if side.lock else ({}, False)
        fetched = Fetched(dict(commits), self._fetched.exports, self._fetched.spills)
        resolver = Resolver(recipe, None, fetched, verbatim, built_by=side.runtime.name)
        return resolver if provenance.model_digests(resolver.chain) == side.provenance.model else None

    def _found(self, side: Side, data: Recipe) -> Resolver | None:
        for base in self._recipes:
            with self._noting():
                if resolver := self._resolver(side, base, data):
                    return resolver
        return None

    def _stages(self, resolver: Resolver | None) -> DataStages | None:
        with self._noting():
            return resolver.stages(resolver.data, "cpu") if resolver and resolver.data.validation else None
        return None

    def _graph(self, side: Side, resolver: Resolver | None) -> Graph | None:
        """A lock's is written again from its model, or else taken from the build that was released."""
        if side.graph:
            return side.graph()
        with self._noting():
            if resolver and side.lock:
                return locked.released(resolver, Data(), side.lock, side.lock_file).candidate.typed.graph()
        for recipe in self._recipes:
            with suppress(TrtbuildError, OSError):
                if (built := sides.of_build(folder_of(recipe))).graph and built.graph_digests == side.graph_digests:
                    return built.graph()
        return None

    def run(self) -> Outcome:
        resolvers: list[Resolver | None] = [None, None]
        stages: list[DataStages | None] = [None, None]
        for data in self._recipes:
            resolvers = [self._found(self.a, data), self._found(self.b, data)]
            if any(stages := list(map(self._stages, resolvers))):
                break
        first, second = self._graph(self.a, resolvers[0]), self._graph(self.b, resolvers[1])
        if (lead := stages[1] or stages[0]) and first and second:
            with self._noting():
                return self._paired([first, second], stages, lead)
        elif lead:
            self._obstacles.append(f"{'B' if first else 'A'} is a lock, and neither its model nor its build is here.")
        why = self._obstacles[-1] if self._obstacles else "no recipe here leads to their model and to samples."
        remedy = "" if lead else " --recipe and key=value say where those are."
        return Outcome([first, second], notes=[f"Neither was run: {why}{remedy}"])

    def _paired(self, graphs: list[Graph], stages: list[DataStages | None], lead: DataStages) -> Outcome:
        """A side whose source model is not here is fed as the other is, if it takes the same."""
        is_fed_alike = all(self.a.recipe.get(key) == self.b.recipe.get(key) for key in ("inputs", "tokenizer"))
        can_share = is_fed_alike and _ports(graphs[0]) == _ports(graphs[1])
        scores = [
            _scores(name, side, graph, own or lead, all(stages)) if own or can_share else Scores()
            for name, side, own, graph in zip("AB", (self.a, self.b), stages, graphs, strict=True)
        ]
        gone = (name for name, own in zip("AB", stages, strict=True) if own is None)
        notes = [f"{name}'s source model is not here, so only labels can pair the two." for name in gone]
        return Outcome([*graphs], scores, lead.gate.scorer.metric, notes)


def _adapted(side: Side, base: Recipe, data: Recipe) -> Recipe | None:
    """Where the side's record is the same as `base`'s, that has the values which the record withholds."""
    content, written = base.model_dump(), privacy.portable(base)
    content |= data.model_dump(include={"calibration", "validation"})
    content["python_path"] += data.python_path
    content["validation"]["enabled"] = True
    for keys in _SHAPING:
        if (own := value_at(side.recipe, keys)) != value_at(written, keys) or keys[0] == "calibration":
            put(content, keys, own)
    with suppress(ValidationError):
        return Recipe.model_validate(content)
    return None


def _ports(graph: Graph) -> list[Any]:
    return [*graph.inputs, *graph.outputs]


def _scores(name: str, side: Side, graph: Graph, stages: DataStages, has_float: bool) -> Scores:
    """Without `has_float`, `stages` may be the other side's, and only feed the graph."""
    testbed, scorer, found = stages.gate.testbed, stages.gate.scorer, Scores()
    samples, cpu, label = testbed.workload.samples, testbed.workload.cpu, f"Running {name}"
    is_scored = False
    if has_float:
        simulator = testbed.simulator()
        noise = Objective(simulator.signals())
        if samples.sequences:
            for sequence, calls in zip(samples.sequences.samples, simulator.by_sequence(graph, label), strict=True):
                found.noise[sequence.name] = sum(noise(*call) for call in calls) / len(calls)
        else:
            is_scored = scorer.metric is not None and not simulator.network.chosen
            for index, call in enumerate(simulator.outputs(graph, label)):
                found.noise[sample := samples.samples[index].name] = noise(*call)
                found.labelled |= {sample: scorer.reduced(call[1], index)} if is_scored else {}
    if scorer.metric and not is_scored:  # On the build's own choices, such as NMS makes.
        run = Executor(simulated(graph), cpu.references).run
        for index, got in enumerate(parallel.ordered_map(lambda s: run(s.load()), samples.samples, cpu.workers, label)):
            found.labelled[samples.samples[index].name] = scorer.reduced(got, index)
    feeds = [sample.load() for sample in samples.samples[:_SAMPLES_FOR_RANGES]]
    found.harm = ranges.harm(graph, side.scales, feeds, cpu.references) if side.scales else {}
    return found
