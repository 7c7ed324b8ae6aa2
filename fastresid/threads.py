"""Work in a few threads. NumPy, Arrow and XLA all release the interpreter while they compute."""

import collections
import contextvars
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")
R = TypeVar("R")
CHUNK = 1 << 17  # records whose temporaries stay in cache
_MOST = 8  # this work is bound by memory, and each thread holds a piece
_worker = threading.local()
# Threads are kept for the next call, by their number: Arrow gives a thread's memory back to the system when it ends.
_idle: dict[int, ThreadPoolExecutor] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def in_threads(
    work: Callable[[T], R], items: Iterable[T], count: int | None = None, alone: Callable[[T], bool] | None = None
) -> Iterator[R]:
    """`work` on each item, in order, with few in flight; by default on as many threads as Arrow takes.

    Work that is already in such a thread starts no more. An item that is `alone` stays out, so its own work can start
    as many.
    """
    outer = getattr(_worker, "limit", sys.maxsize)
    limit = min(count or min(pa.cpu_count(), _MOST), outer)

    def here(item: T) -> R:
        _worker.limit = limit
        try:
            return work(item)
        finally:
            _worker.limit = outer

    if limit == 1:
        yield from map(here, items)
        return
    pool = _idle.pop(limit, None) or ThreadPoolExecutor(limit, "fastresid", lambda: setattr(_worker, "limit", 1))
    pending: collections.deque[Future[R]] = collections.deque()
    try:
        for item in items:
            solo = alone is not None and alone(item)
            while len(pending) > (0 if solo else limit):
                yield pending.popleft().result()
            if solo:
                yield here(item)
            else:
                pending.append(pool.submit(contextvars.copy_context().run, work, item))
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])
        _idle[limit] = pool


def in_chunks(work: Callable[[slice], R], n: int) -> Iterator[R]:
    """`work` on consecutive slices of n records."""
    slices = [slice(start, min(start + CHUNK, n)) for start in range(0, n, CHUNK)]
    return in_threads(work, slices) if len(slices) > 1 else map(work, slices)
