"""Choosing the samples of a build, by a hash of seed and name: the order of a list or a folder cannot matter."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from trtbuild.data import arrays, likeness, listings, text
from trtbuild.data.feeding import Feeder, fixed_batch
from trtbuild.data.records import ARRAY_SUFFIXES, IMAGE_SUFFIXES, Record, Source
from trtbuild.data.sequences import SequenceFeeder, Steps, feeder_for
from trtbuild.data.state import Loop
from trtbuild.recipe.schema import Recipe
from trtbuild.records.interface import Feed, Interface
from trtbuild.support import files, parallel
from trtbuild.support.errors import InputError
from trtbuild.support.usercode import CALLABLE, UserCode

HELD_OUT = 128
VALIDATION_SAMPLES = 1000
LEAST_SAMPLES = 4
_SURVEYED = 4  # Times the samples to hold out: how many are looked at to find whole groups.
_FAINT_LEVELS = 2
CALLABLE_ITEMS = 1024  # How many items are taken from a callable, unless the recipe asks for more samples.
_KEPT_FEED_BYTES = 192 << 20

Cached = Callable[[Any, Callable[[], list[int]]], list[int]]  # Given what a result depends on, and how to compute it.


def _no_steps() -> Steps:
    raise AssertionError("Only a sequence has steps.")


@dataclass(frozen=True)
class Sample:
    """One call of the model. Where the model has a fixed batch, it holds that many records.

    For a model with state it is a sequence, which loads as its first call, or one call of such a sequence.
    """

    name: str
    digest: str
    records: list[Record]
    load: Callable[[], Feed]
    steps: Callable[[], Steps] = _no_steps
    place: "tuple[Sample, int] | None" = None  # Its sequence, and its step there.

    @property
    def where(self) -> str:
        return self.records[0].where


@dataclass(frozen=True)
class SampleSet:
    samples: list[Sample] = field(default_factory=list)
    feeder: Feeder | None = None
    preparation: Any = None  # With a sample's digest, this decides its feed.
    sequences: "SampleSet | None" = None  # Those that the samples are calls of.

    @property
    def key(self) -> Any:
        return [self.preparation, [sample.digest for sample in self.samples]]

    @property
    def count(self) -> int:
        """Of records, without those that only fill the last batch."""
        return len({id(record) for sample in self.samples for record in sample.records})

    def first(self, count: int) -> "SampleSet":
        return replace(self, samples=self.samples[:count])

    @property
    def loop(self) -> Loop | None:
        return self.feeder.loop if isinstance(self.feeder, SequenceFeeder) else None

    def first_whole(self, count: int) -> "SampleSet":
        """As `first`, but it counts sequences, where there are any."""
        if not self.sequences:
            return self.first(count)
        kept = {each.digest for each in self.sequences.samples[:count]}
        calls = [each for each in self.samples if each.place and each.place[0].digest in kept]
        return replace(self, samples=calls, sequences=self.sequences.first(count))

    def after(self, first: "SampleSet") -> "SampleSet":
        """Without the samples that it begins with, unless those are most of it."""
        skipped = len(first) if 2 * first.count <= self.count else 0
        return SampleSet(self.samples[skipped:], self.feeder, self.preparation)

    def __len__(self) -> int:
        return len(self.samples)


@dataclass(frozen=True)
class Data:
    calibration: SampleSet = SampleSet()
    validation: SampleSet = SampleSet()
    notes: list[str] = field(default_factory=list)


def open_source(location: str, key: str, recipe: Recipe, code: UserCode, workers: int) -> Source:
    if CALLABLE.fullmatch(location):
        function = code.function(location, key)
        code.seed_generators(0)  # The pool is the same for every seed, which then chooses from it.
        with code.running(location, key):
            return arrays.from_callable(
                function(), location, max(CALLABLE_ITEMS, recipe.calibration.samples + HELD_OUT)
            )
    if Path(location).is_dir():
        return listings.folder(Path(location), any(entry.image for entry in recipe.inputs.values()))
    path = files.local_file(location, key)
    suffix = path.suffix.lower()
    if suffix in ARRAY_SUFFIXES:
        return arrays.array_file(path, workers)
    if suffix in (".csv", ".tsv"):
        return listings.delimited(path, text.columns_of(recipe.tokenizer))
    if suffix in (".jsonl", ".ndjson"):
        return listings.json_lines(path, text.columns_of(recipe.tokenizer))
    if suffix in (*IMAGE_SUFFIXES, ".pkl", ".pickle", ".pt", ".zip", ".json"):
        raise InputError(
            f"{key}: cannot take samples from {path}. Give a folder, a list, a table, or a .npz or .npy file."
        )
    return listings.sentences(path) if recipe.tokenizer else listings.file_list(path)


class _Pool:
    def __init__(self, source: Source, recipe: Recipe, interface: Interface, workers: int, verbatim: bool) -> None:
        self.source, self.workers = source, workers
        self.feeder = feeder_for(recipe, interface, source, verbatim)
        self.handles = source.index(self.feeder.columns)
        self.room = _KEPT_FEED_BYTES
        self._taken: dict[str, Sample] = {}

    def take(self, names: Iterable[str], count: int, seed: str) -> list[Sample]:
        def rank(name: str) -> int:
            return xxhash.xxh3_64_intdigest(f"{seed}/{name}".encode(errors="surrogateescape"))

        chosen = heapq.nsmallest(count, names, key=rank)
        new = [name for name in chosen if name not in self._taken]
        self._taken |= zip(new, parallel.ordered_map(self._sample, new, self.workers), strict=True)
        samples = [self._taken[name] for name in chosen]
        arrays.require_variety(len({sample.digest for sample in samples}), len(samples), self.source.location)
        return samples

    def _sample(self, name: str) -> Sample:
        record = self.source.record(self.handles[name])
        is_costly = any(isinstance(cell, Path) for cell in record.cells.values())
        digest, kept = self.feeder.digest(record), list[Feed]()

        def load() -> Feed:
            if kept:
                return kept[0]
            feed = self.feeder.first_call(record)
            if self.feeder.digest(record) != digest:
                raise files.changed_meanwhile(record.where)
            if is_costly and self.room > 0:  # A build reads a sample up to four times.
                self.room -= sum(value.nbytes for value in feed.values())
                kept.append(feed)
            return feed

        if isinstance(self.feeder, SequenceFeeder):
            return Sample(name, digest, [record], load, partial(self.feeder.steps, record, False))
        return Sample(name, digest, [record], load)

    def as_set(self, samples: list[Sample]) -> SampleSet:
        return (
            SampleSet(_batched(samples, self.feeder), self.feeder, self.feeder.identity()) if samples else SampleSet()
        )


class _Twins:
    """Finds near-duplicates among the samples of one recipe."""

    def __init__(self, pools: Sequence[_Pool], cached: Cached) -> None:
        self.feeder, self.workers, self._cached = pools[0].feeder, pools[0].workers, cached
        self._preparation = [pool.feeder.identity() for pool in pools]
        self._sketches: dict[str, likeness.Sketch | None] = {}

    def _sketch(self, sample: Sample) -> likeness.Sketch | None:
        if sample.digest not in self._sketches:
            try:
                self._sketches[sample.digest] = likeness.Sketch.of(self._whole(sample))
            except InputError:  # `check` lists all such samples, and a build stops at the first.
                return None
        return self._sketches[sample.digest]

    def _whole(self, sample: Sample) -> Feed:
        if not isinstance(self.feeder, SequenceFeeder):
            return sample.load()
        steps = list(sample.steps())  # Recordings often begin alike, with silence.
        return {name: np.concatenate([step[name].ravel() for step in steps]) for name in steps[0]}

    def among(self, samples: Sequence[Sample]) -> list[int]:
        """For each, the index of the first that is its twin."""

        def compute() -> list[int]:
            specs = {name: entry.image.as_fed for name, entry in self.feeder.recipe.inputs.items() if entry.image}
            faint = {name: _FAINT_LEVELS / spec.divide / max(spec.std) for name, spec in specs.items()}
            return likeness.first_twins(list(parallel.ordered_map(self._sketch, samples, self.workers)), faint)

        return self._cached([self._preparation, [sample.digest for sample in samples]], compute)

    def distinct(self, samples: Sequence[Sample], location: str) -> int:
        """How many groups they make. Raises if those are too few."""
        count = len(set(likeness.groups(self.among(samples))))
        if samples and not arrays.are_varied(count, len(samples)):
            raise InputError(
                f"Once preprocessed, {len(samples)} samples of {location} are identical or much alike: only {count} "
                f"{'is' if count == 1 else 'are'} distinct. {_why_alike(samples[0])} If real inputs vary no more than "
                "these, set validation.check_data=false."
            )
        return count

    def held_out(self, pool: _Pool, first: list[Sample]) -> tuple[list[Sample], list[Sample]]:
        """About as many samples as `first`, from whole groups; and all that were seen of those groups."""
        if self.among(first) == list(range(len(first))):
            return first, first
        surveyed = pool.take(pool.handles, _SURVEYED * len(first), "validation")
        wanted = max(math.ceil(self.distinct(surveyed, pool.source.location) * len(first) / len(surveyed)), 2)
        roots = likeness.groups(self.among(surveyed))
        kept = sorted(set(roots))[:wanted]
        members = [sample for sample, root in zip(surveyed, roots, strict=True) if root <= kept[-1]]
        leaders = [surveyed[root] for root in kept]
        return [*leaders, *(each for each in members if all(each is not one for one in leaders))][: len(first)], members


def _why_alike(sample: Sample) -> str:
    from trtbuild.data import images

    cells = sample.records[0].cells.values()
    pictures = (cell for cell in cells if isinstance(cell, Path) and cell.suffix.lower() in IMAGE_SUFFIXES)
    return next(filter(None, map(images.what_is_lost, pictures)), None) or (
        "They may be frames from one still camera, or from a few scenes: give samples of many scenes."
    )


def choose(
    recipe: Recipe,
    interface: Interface,
    code: UserCode,
    workers: int,
    verbatim: bool = False,
    cached: Cached = lambda _, compute: compute(),
) -> Data:
    """The validation samples depend on neither the seed nor `calibration.samples`, so a sweep's jobs share them."""
    calibration, validation = recipe.calibration, recipe.validation

    def pool(location: str, key: str) -> _Pool:
        return _Pool(open_source(location, key, recipe, code, workers), recipe, interface, workers, verbatim)

    main = pool(calibration.data, "calibration.data") if calibration.data else None
    gated, held = main, []
    if validation.enabled and validation.data and validation.data != calibration.data:
        gated = pool(validation.data, "validation.data")
        held = gated.take(gated.handles, validation.samples or VALIDATION_SAMPLES, "validation")
    elif validation.enabled and main:
        total = len(main.handles)
        if total < LEAST_SAMPLES:
            raise InputError(
                f"calibration.data has {total} samples: too few to calibrate on some and check on the others. "
                f"Give at least {LEAST_SAMPLES}, and better a hundred."
            )
        count = min(validation.samples, total // 2) if validation.samples else min(max(total // 4, 2), HELD_OUT)
        held = main.take(main.handles, count, "validation")
    if gated is None:
        return Data()
    if validation.enabled and len(held) < 2:
        raise InputError("The gate needs at least 2 validation samples, to see that outputs vary. Give more.")
    notes, spent, twins = list(gated.source.notes) if gated is not main else [], held, None
    if validation.enabled and validation.check_data and not verbatim:
        twins = _Twins([gated, main or gated], cached)
        held, spent = twins.held_out(gated, held) if gated is main else (held, held)
    chosen = []
    if main:
        unseen = main.handles.keys() - {sample.name for sample in spent if gated is main}
        chosen = main.take(unseen, calibration.samples, str(recipe.seed))
    held_content = {sample.digest for sample in held}
    fresh = [sample for sample in chosen if sample.digest not in held_content]
    if twins:
        sides = [(held + chosen, gated)] if gated is main else [(held, gated), (chosen, main or gated)]
        for samples, each in sides:
            if (count := twins.distinct(samples, each.source.location)) < len(samples):
                notes.append(
                    f"Of {len(samples)} samples, {count} are distinct, and the others near-duplicates of them."
                )
        firsts = twins.among(held + chosen)[len(held) :]
        fresh = [
            sample for (index, sample), twin in zip(enumerate(chosen, len(held)), firsts, strict=True) if twin == index
        ]
    if main is None:
        return Data(validation=gated.as_set(held), notes=notes)
    if not fresh:
        raise InputError(
            f"The calibration samples of {main.source.location} are identical to the validation samples, or much "
            "alike, or there are none. Give varied samples, and keep validation.data apart from calibration.data."
        )
    if left_out := len(chosen) - len(fresh):
        notes.append(f"{left_out} calibration samples were copies or near-duplicates of others, and were left out.")
    if len(fresh) < calibration.samples:
        reserve = f" ({len(spent)} more are held out for the gate)" if held and gated is main else ""
        notes.append(f"Calibrated on {len(fresh)} samples, fewer than the {calibration.samples} asked for{reserve}.")
    return Data(main.as_set(fresh), gated.as_set(held), [*main.source.notes, *notes])


def _batched(samples: list[Sample], feeder: Feeder) -> list[Sample]:
    """Fill the batch of a model that was exported with a fixed one. The last call repeats the first samples."""
    size = fixed_batch(feeder.ports)
    if (
        size == 1
        or isinstance(feeder, SequenceFeeder)
        or all(port.fits(samples[0].load()[port.name].shape) for port in feeder.ports)
    ):
        return samples

    def call(group: Sequence[Sample]) -> Sample:
        def load() -> Feed:
            feeds = [sample.load() for sample in group]
            whole = {port.name: first for port in feeder.ports if port.fits((first := feeds[0][port.name]).shape)}
            names = (port.name for port in feeder.ports)
            return {name: whole[name] if name in whole else np.concatenate([f[name] for f in feeds]) for name in names}

        digest = files.sha256_of(sample.digest.encode() for sample in group)
        return Sample("+".join(sample.name for sample in group), digest, [sample.records[0] for sample in group], load)

    return [call([samples[(start + i) % len(samples)] for i in range(size)]) for start in range(0, len(samples), size)]
