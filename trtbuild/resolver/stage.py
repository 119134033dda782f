"""A stage: a pure function of what it reads, stored under the digest of that."""

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from trtbuild import parallel, store
from trtbuild.data.samples import Sample, SampleSet
from trtbuild.manifest import StageRecord
from trtbuild.recipe.schema import Recipe
from trtbuild.usercode import UserCode

T = TypeVar("T")


class Context:
    """What all stages of one build share."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.store = store.Store.at(recipe.cache_dir)
        self.workers = recipe.workers or parallel.usable_cores()
        self.code = UserCode(recipe.python_path)
        self.records: dict[str, StageRecord] = {}
        self._nested = 0.0

    @contextmanager
    def timed(self, name: str, computed: Callable[[], bool]) -> Iterator[None]:
        """Add to the stage's record the time spent here, less that of the stages within."""
        started, outer, self._nested = time.perf_counter(), self._nested, 0.0
        try:
            yield
        finally:
            elapsed, before = time.perf_counter() - started, self.records.pop(name, StageRecord(True, 0.0))
            self.records[name] = StageRecord(
                before.cached and not computed(), round(before.seconds + elapsed - self._nested, 3)
            )
            self._nested = outer + elapsed


def versions(*libraries: str) -> list[str | None]:
    return [store.version_of(name) for name in libraries]


class Stage(Generic[T]):
    """Its value is read or computed only when asked for, so a build whose last stages are cached reads no others."""

    def __init__(self, context: Context, name: str, kind: type[T], reads: Any, compute: Callable[[], T]) -> None:
        self.context, self.name, self.kind, self._compute = context, name, kind, compute
        self.key = store.key_of(name, reads)
        self._computed = False
        self._value: T | None = None
        context.records.setdefault(name, StageRecord(True, 0.0))

    @property  # Python 3.11's cached_property has one lock for all stages, and a worker may read one within another.
    def value(self) -> T:
        def compute() -> T:
            self._computed = True
            return self._compute()

        if self._value is None:
            with self.context.timed(self.name, lambda: self._computed):
                self._value = self.context.store.fetch(self.name, self.key, self.kind, compute)
        return self._value


class PerSample(Generic[T]):
    """A pass whose result is stored for each sample, so that builds with other samples repeat none of it.

    `prepare` is called only if some sample is missing, and gives the function that computes one.
    """

    def __init__(
        self, context: Context, name: str, kind: type[T], reads: Any, prepare: Callable[[], Callable[[Sample], T]]
    ) -> None:
        self.context, self.name, self.kind, self._prepare = context, name, kind, prepare
        self.key = store.key_of(name, reads)

    def _key(self, samples: SampleSet, sample: Sample) -> str:
        return store.key_of(self.key, samples.preparation, sample.digest)

    def _missing(self, samples: SampleSet) -> list[Sample]:
        return [each for each in samples.samples if not self.context.store.has(self.name, self._key(samples, each))]

    def values(self, samples: SampleSet, label: str) -> Iterator[T]:
        """Each sample's result in turn, computed and stored where it is missing."""
        cache = self.context.store
        with cache.lock(self.key):
            missing = {each.digest for each in self._missing(samples)}
            compute = self._prepare() if missing else None

            def value(sample: Sample) -> T:
                if compute is None or sample.digest not in missing:
                    return self.get(samples, sample)
                cache.put(self.name, self._key(samples, sample), self.kind, result := compute(sample))
                return result

            yield from parallel.ordered_map(value, samples.samples, self.context.workers, label * bool(missing))

    def ensure(self, samples: SampleSet, label: str) -> bool:
        """Compute what is missing. Returns whether anything was."""
        if missing := self._missing(samples):
            deque(self.values(dataclasses.replace(samples, samples=missing), label), maxlen=0)
        return bool(missing)

    def get(self, samples: SampleSet, sample: Sample) -> T:
        """The stored result; computed again if it was damaged or trimmed since `ensure`."""
        return self.context.store.fetch(
            self.name, self._key(samples, sample), self.kind, lambda: self._prepare()(sample)
        )
