"""Running both sides of a comparison on the same samples, as far as their models and the data are here."""

from collections.abc import Sequence
from contextlib import suppress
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

_SHAPING = ("inputs", "outputs", "precision")  # With the edits, these make a side's float model of a file.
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
    scores: list[Scores]
    metric: Metric | None = None
    notes: list[str] = field(default_factory=list)


class Trial:
    """`given` is a recipe that tells where the model and the data are. Without it, the sides' own are asked."""

    def __init__(self, a: Side, b: Side, given: Recipe | None, overrides: Sequence[str], fetched: Fetched) -> None:
        self.a, self.b, self._given, self._overrides, self._fetched = a, b, given, overrides, fetched
        self._obstacles: list[str] = []

    def _noted(self, error: TrtbuildError) -> None:
        self._obstacles.append(shareable(" ".join(error.faults[0].split())))

    @cached_property
    def _recipes(self) -> list[Recipe]:
        found = [self._given] if self._given else []
        for file in dict.fromkeys(filter(None, (None if found else self.b.recipe_file, self.a.recipe_file))):
            try:
                found.append(Composer(file).recipe(self._overrides))
            except TrtbuildError as error:
                if self._overrides and not found:
                    raise
                self._noted(error)
        return found

    def _resolver(self, side: Side, base: Recipe, data: Recipe) -> Resolver | None:
        """For the side's float model, made of `base`'s file, on `data`'s samples. None if that is another model."""
        own, written = base.model_dump(), privacy.portable(base)
        content = own | {key: side.recipe.get(key, {}) for key in _SHAPING if side.recipe.get(key) != written.get(key)}
        content["model"]["edits"] = side.recipe["model"].get("edits", [])
        content["target"] |= {key: side.recipe["target"][key] for key in ("engine", "runtime")}
        content["calibration"] = data.calibration.model_dump() | {
            "table_header": side.recipe["calibration"]["table_header"]
        }
        content["validation"] = data.validation.model_dump() | {"enabled": True}
        try:
            recipe = Recipe.model_validate(content | {"python_path": [*base.python_path, *data.python_path]})
        except ValidationError:
            return None
        commits, verbatim = (side.lock.commits, side.lock.verbatim) if side.lock else ({}, False)
        fetched = Fetched(dict(commits), self._fetched.exports, self._fetched.spills)
        resolver = Resolver(recipe, None, fetched, verbatim, built_by=side.runtime.name)
        if side.provenance is None:  # An older build. Only its own recipe can vouch for its model.
            return resolver if written["model"].get("path") == side.recipe["model"].get("path") else None
        return resolver if provenance.model_digests(resolver.chain) == side.provenance.model else None

    def _found(self, side: Side, data: Recipe) -> Resolver | None:
        for base in self._recipes:
            try:
                with file_errors_explained():
                    if resolver := self._resolver(side, base, data):
                        return resolver
            except TrtbuildError as error:
                self._noted(error)
        return None

    def _stages(self, resolver: Resolver | None) -> DataStages | None:
        try:
            with file_errors_explained():
                return resolver.stages(resolver.data, "cpu") if resolver and resolver.data.validation else None
        except TrtbuildError as error:
            self._noted(error)
            return None

    def _graph(self, side: Side, resolver: Resolver | None) -> Graph | None:
        """A lock's is written again from its model, or else taken from the build that was released."""
        if side.graph:
            return side.graph()
        if resolver and side.lock:
            try:
                return locked.released(resolver, Data(), side.lock, side.lock_file).candidate.typed.graph()
            except TrtbuildError as error:
                self._noted(error)
        for recipe in self._recipes:
            with suppress(TrtbuildError, OSError):
                if (built := sides.of_build(folder_of(recipe))).graph and built.graph_digests == side.graph_digests:
                    return built.graph()
        return None

    def run(self) -> Outcome:
        pair, resolvers, stages = (
            (self.a, self.b),
            list[Resolver | None]([None, None]),
            list[DataStages | None]([None, None]),
        )
        for data in self._recipes:
            resolvers = [self._found(side, data) for side in pair]
            if any(stages := list(map(self._stages, resolvers))):
                break
        graphs = [self._graph(side, resolver) for side, resolver in zip(pair, resolvers, strict=True)]
        if (lead := stages[1] or stages[0]) is None:
            why = self._obstacles[0] if self._obstacles else "no recipe here leads to their model and to samples."
            remedy = "--recipe and key=value say where those are."
            return Outcome(graphs, [Scores(), Scores()], notes=[f"Neither was run: {why} {remedy}"])
        if not all(graphs):
            name = "B" if graphs[0] else "A"
            why = f"Neither was run, because {name} is a lock, and neither its model nor its build is here."
            return Outcome(graphs, [Scores(), Scores()], notes=[why])
        scores, notes = [], []
        for name, side, own, graph in zip("AB", pair, stages, graphs, strict=True):
            assert graph is not None
            if own is None:
                notes.append(f"{name}'s source model is not here, so only labels can pair the two.")
            is_fed_alike = own or all(self.a.recipe.get(k) == self.b.recipe.get(k) for k in ("inputs", "tokenizer"))
            is_alike = own or (is_fed_alike and graphs[0] and graphs[1] and _ports(graphs[0]) == _ports(graphs[1]))
            scores.append(_scores(name, side, graph, own or lead, all(stages)) if is_alike else Scores())
        return Outcome(graphs, scores, lead.gate.scorer.metric, notes)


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
