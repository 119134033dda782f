"""Choosing the samples, and the stages that ask whether they will do."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trtbuild.data import samples
from trtbuild.data.samples import Data, SampleSet
from trtbuild.pipeline.calibration import Calibration
from trtbuild.pipeline.devices import Cpu, Workload
from trtbuild.pipeline.model import Model, Source
from trtbuild.pipeline.scoring import Scorer
from trtbuild.pipeline.stage import Stage
from trtbuild.recipe.schema import Profile, Recipe
from trtbuild.records.input_statistics import InputStatistics
from trtbuild.records.interface import Interface

SAMPLES_FOR_STATISTICS = 16
_LEAST_FOR_STATISTICS = 4  # The statistics of fewer would give those samples away.
_SEARCH_SAMPLES = 32
_CALLS = 100  # What a sequence is taken to have.
_FEW_VALUES, _ENOUGH_VALUES = 4096, 10_000_000  # Of outputs. Tiny ones need more samples, and large ones fewer.
Profiles = list[dict[str, Profile]]


def choose(source: Source, recipe: Recipe) -> Data:
    context = source.file.context

    def cached(reads: Any, compute: Callable[[], list[int]]) -> list[int]:
        return Stage(context, "likeness", list[int], reads, compute).value

    with context.timed("samples"):
        return samples.choose(recipe, source.interface, context.code, context.workers, source.file.verbatim, cached)


def for_search(calibration: SampleSet, interface: Interface, are_set_aside: bool) -> SampleSet:
    """The samples on which recovery tries its plans. 4-bit rounding overfits, so it leaves these out."""
    sizes = [np.prod([dim if isinstance(dim, int) else 64 for dim in (p.shape or [])[1:]]) for p in interface.outputs]
    sizes = [_CALLS * size for size in sizes] if calibration.sequences else sizes
    values = max(int(sum(sizes)), 1)
    count = 3 * _SEARCH_SAMPLES if values * _SEARCH_SAMPLES < _FEW_VALUES else _SEARCH_SAMPLES
    count = min(count, max(calibration.count // 8, 2)) if are_set_aside else count
    return calibration.first_whole(min(count, max(_ENOUGH_VALUES // values, _SEARCH_SAMPLES // 2)))


def check_samples(model: Model, cpu: Cpu, sets: list[SampleSet], profiles: Profiles, checks_scale: bool) -> bool:
    """Refuse samples that the engine would not take, or that are on the wrong scale."""
    from trtbuild.validation import axes, input_scale

    for each in filter(None, sets):
        axes.require_fit(model.network, model.source.interface.inputs, each, profiles)
        if checks_scale:
            input_scale.check_scale(model.network, each, cpu.references)
    return True


def check_labels(scorer: Scorer) -> bool:
    """Refuse labels that the float model cannot match."""
    if scorer.metric:
        scorer.require_sound_labels()
    return True


def unexercised(model: Model, workload: Workload, calibration: Calibration) -> dict[str, str]:
    """The layers for which the samples give no range that holds, each with the reason."""
    from trtbuild.validation import coverage

    network, chosen, measured = model.network, workload.samples.samples, calibration.measured()
    assert measured is not None
    still = coverage.still_inputs(each.load() for each in chosen)
    untaken = coverage.behind_untaken_branches(network, workload.cpu.references, (each.load() for each in chosen))
    return untaken | coverage.unexercised(network, still, measured.peaks)


def describe_inputs(few: SampleSet, interface: Interface) -> dict[str, InputStatistics]:
    if few.feeder is None or sum(len(each.records) for each in few.samples) < _LEAST_FOR_STATISTICS:
        return {}
    feeds, recipe = [sample.load() for sample in few.samples], few.feeder.recipe
    return {
        port.name: InputStatistics.of([feed[port.name] for feed in feeds], recipe.input(port.name).constant is not None)
        for port in interface.inputs
    }
