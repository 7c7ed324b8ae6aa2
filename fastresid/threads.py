"""Host work in a few threads, for code that must not import JAX."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")
R = TypeVar("R")
CHUNK = 1 << 17  # records whose temporaries stay in cache
_MOST = 8  # this work is bound by memory, and each thread holds a piece


def in_threads(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`work` on each item, in order, with few in flight. It takes as many threads as Arrow does."""
    count = min(pa.cpu_count(), _MOST)
    pending: collections.deque[Future[R]] = collections.deque()
    with ThreadPoolExecutor(count, "fastresid") as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def in_chunks(work: Callable[[slice], R], n: int) -> Iterator[R]:
    """`work` on consecutive slices of n records."""
    slices = [slice(start, min(start + CHUNK, n)) for start in range(0, n, CHUNK)]
    return in_threads(work, slices) if len(slices) > 1 else map(work, slices)
