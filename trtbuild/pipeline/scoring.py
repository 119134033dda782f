"""The recipe's labelled metric, on the validation samples."""

import dataclasses
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from trtbuild.cache import store
from trtbuild.cache.traced import Traced
from trtbuild.data import shapes
from trtbuild.pipeline.reference import FloatOutputs
from trtbuild.recipe.schema import Recipe
from trtbuild.records.interface import Feed
from trtbuild.records.verdict import Verdict
from trtbuild.support.usercode import CALLABLE

if TYPE_CHECKING:
    from trtbuild.data.labels import Labels
    from trtbuild.validation.metrics import Metric


class Scorer:
    def __init__(self, reference: FloatOutputs, recipe: Recipe) -> None:
        self.reference, self.model, self.samples = reference, reference.model, reference.validation.samples
        self.recipe, self.settings = recipe, recipe.validation

    @cached_property
    def reader(self) -> "Labels | None":
        if not self.settings.metric or self.samples.feeder is None:
            return None
        from trtbuild.data.labels import Labels

        return Labels(self.samples.feeder)

    @cached_property
    def labels(self) -> list[list[Any]]:
        """For each sample, the label of each of its records."""
        if (reader := self.reader) is None:
            return []
        return [[reader.of(record) for record in sample.records] for sample in self.samples.samples]

    @cached_property
    def _own_metric(self) -> Traced | None:
        name = self.settings.metric or ""
        return self.model.source.file.context.traced(name, "validation.metric") if CALLABLE.fullmatch(name) else None

    @cached_property
    def label_digest(self) -> str | None:
        from trtbuild.data.arrays import digest_of

        flat = [label for labels in self.labels for label in labels]
        return (
            digest_of(each if isinstance(each, np.ndarray) else np.array(repr(each)) for each in flat) if flat else None
        )

    @cached_property
    def key(self) -> Any:
        settings = self.settings.model_dump(include={"metric", "max_drop", "output", "decoder"})
        code = self._own_metric.token if self._own_metric else store.version_of("pycocotools")
        return [self.reference, self.samples, self.label_digest, settings, self.recipe.outputs, code]

    @cached_property
    def metric(self) -> "Metric | None":
        if not self.labels:
            return None
        from trtbuild.validation import metrics

        pictures = [port for port in self.model.source.interface.inputs if self.recipe.input(port.name).image]
        frame = shapes.image_frame(self.recipe, pictures[0])[0] if pictures else None
        network = self.model.network
        return metrics.metric_for(self.recipe, network.whole(network.graph).output_names, frame, self._own_metric)

    def reduced(self, outputs: Feed, index: int) -> list[Any]:
        """What the metric keeps of each record of a sample, but for those that only fill the last batch."""
        assert self.metric is not None
        labels = self.labels[index]
        pairs = list(zip(_rows(outputs, len(labels)), labels, strict=True))
        return [self.metric.reduce(*pair) for pair in pairs[: self._count - index * len(labels)]]

    @cached_property
    def _count(self) -> int:
        return self.samples.count

    @cached_property
    def _float_scores(self) -> list[Any]:
        truth, samples = self.reference.of(self.samples), self.samples.samples
        return [item for index, sample in enumerate(samples) for item in self.reduced(truth(sample), index)]

    def require_sound_labels(self) -> None:
        from trtbuild.validation import metrics

        assert self.metric is not None
        first = self.reference.of(self.samples)(self.samples.samples[0])
        metrics.require_better_than_chance(self.metric, self._float_scores, _rows(first, len(self.labels[0]))[0])

    def added_to(self, verdict: Verdict, after: list[Any]) -> Verdict:
        from trtbuild.validation import metrics

        assert self.metric is not None
        figures, faults = metrics.evaluate(self.metric, self._float_scores, after, self.settings.max_drop)
        (low, high), faults, notes = figures.drop_interval, verdict.faults + faults, list(verdict.notes)
        if not figures.conclusive:
            notes.append(
                f"{len(after)} samples are too few to tell whether {figures.name} stays within its limit: "
                f"the loss is between {low:g} and {high:g}{self.metric.unit} (95%). Give more in validation.data."
            )
        return dataclasses.replace(verdict, metric=figures, passed=not faults, faults=faults, notes=notes)


def _rows(outputs: Feed, count: int) -> list[Feed]:
    return (
        [outputs] if count == 1 else [{name: value[i : i + 1] for name, value in outputs.items()} for i in range(count)]
    )
