"""A pass whose result is stored for each sample, so that builds with other samples repeat none of it."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from itertools import takewhile
from typing import Any, Generic, TypeVar

from trtbuild.cache import store
from trtbuild.data.samples import Sample, SampleSet
from trtbuild.pipeline.model import Source
from trtbuild.pipeline.stage import key_of
from trtbuild.support import packing, parallel

T = TypeVar("T")
_ROOM_FOR_EACH_MODEL_BYTE, _LEAST_ROOM = 2, 4 << 20


def room_for(source: Source) -> int:
    """The bytes that the results of one pass may take in the cache."""
    return max(_LEAST_ROOM, _ROOM_FOR_EACH_MODEL_BYTE * source.size)


class PerSample(Generic[T]):
    """`prepare` is called only if some sample is missing, and gives the function that computes one.

    Results that together would far outweigh the model are kept for this command alone.
    """

    def __init__(
        self, source: Source, name: str, kind: type[T], reads: Any, prepare: Callable[[], Callable[[Sample], T]]
    ) -> None:
        self.context, self.name, self.kind, self._prepare = source.file.context, name, kind, prepare
        self.key, self.has_computed = key_of(name, reads), False
        self._room = room_for(source)
        self._spill = self.context.spills.of(name, self.key, self.context.store.folder, kind)
        self._again: Callable[[Sample], T] | None = None  # Kept only if `get` needs it: it holds a whole model.
        self._preparing = threading.Lock()

    def _key(self, samples: SampleSet, sample: Sample) -> str:
        return store.key_of(self.key, samples.preparation, sample.digest)

    def missing(self, samples: SampleSet) -> list[Sample]:
        keyed = ((each, self._key(samples, each)) for each in samples.samples)
        return [each for each, key in keyed if key not in self._spill and not self.context.store.has(self.name, key)]

    def _kept(self, key: str, result: T, count: int) -> T:
        """`count` is that of the samples whose results are wanted."""
        self.has_computed = True
        if count * sum(memoryview(piece).nbytes for piece in packing.pack(result, self.kind)) > self._room:
            self._spill.put(key, result)
        else:
            self.context.store.put(self.name, key, self.kind, result)
        return result

    def offer(self, samples: SampleSet, sample: Sample, result: T) -> None:
        """Keep a result that another pass has found on its way."""
        self._kept(self._key(samples, sample), result, len(samples))

    def values(self, samples: SampleSet, label: str, only_missing: bool = False) -> Generator[T, None, None]:
        """Each sample's result in turn, computed and stored where it is missing."""
        with ExitStack() as held:
            held.enter_context(self.context.store.lock(self.key))
            missing = {each.digest for each in self.missing(samples)}
            wanted = [each for each in samples.samples if each.digest in missing or not only_missing]
            compute = self._prepare() if missing else None

            def value(sample: Sample) -> T:
                if compute is None or sample.digest not in missing:
                    return self.get(samples, sample)
                return self._kept(self._key(samples, sample), compute(sample), len(samples))

            for result in parallel.ordered_map(value, wanted, self.context.workers, label if missing else ""):
                if not self._spill.is_empty:  # Other processes would gain nothing by waiting.
                    held.close()
                yield result

    def ensure(self, samples: SampleSet, label: str) -> None:
        """Compute what is missing, as far as it can be kept."""
        if self.missing(samples) and not self._spill.is_full:
            with closing(self.values(samples, label, only_missing=True)) as values:
                deque(takewhile(lambda _: not self._spill.is_full, values), maxlen=0)

    def get(self, samples: SampleSet, sample: Sample) -> T:
        """The stored result; computed again if it was damaged or trimmed since `ensure`, or found no room."""
        if (key := self._key(samples, sample)) in self._spill:
            return self._spill.get(key)
        if (value := self.context.store.get(self.name, key, self.kind)) is not None:
            return value
        with self._preparing:
            compute = self._again = self._again or self._prepare()
        return self._kept(key, compute(sample), len(samples))
