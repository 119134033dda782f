"""Threads whose number never changes a result."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import TypeVar

from trtbuild.support import progress

T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(work: Callable[[T], R], items: Sequence[T], workers: int, label: str = "") -> Iterator[R]:
    """Yield `work(item)` in the order of `items`, with a bounded number of results waiting.

    Callers reduce floats in this order, which is what makes sums independent of `workers`.
    """
    with progress.task(label, len(items)) if label else nullcontext(lambda: None) as advance:
        for result in streamed(work, items, workers):
            advance()
            yield result


def streamed(work: Callable[[T], R], items: Iterable[T], workers: int, ahead: int = 4) -> Iterator[R]:
    """As `ordered_map`. While the workers are busy, the caller's thread makes `ahead` more items for each."""
    pool = ThreadPoolExecutor(workers)
    waiting: deque[Future[R]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > ahead * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
