"""Streams a source through a computation in batches, so that memory follows the batch and not the input.

Batches are cut between clusters if possible, else between groups, else not at all. Each way assumes an order of rows,
checks it as the rows go by, and gives way to the next if it does not hold.
"""

import contextlib
import enum
import functools
import warnings
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from fastresid.engine.batch import OK, Batch
from fastresid.engine.bind import bind
from fastresid.engine.design import Levels, audit_levels
from fastresid.engine.job import Job, group_parameters
from fastresid.engine.labels import clean_labels, hash_labels, mix
from fastresid.engine.layout import units_of
from fastresid.engine.partition import changes, flat
from fastresid.engine.resources import memory_limit
from fastresid.errors import FastresidError, FastresidWarning
from fastresid.io.columns import Reread

T, R = TypeVar("T"), TypeVar("R")
BLOCKS_PER_BATCH = 4
MAX_BATCH = 1_000_000_000  # positions within a batch are 32-bit
_BYTES_PER_RECORD = 160  # working memory of a batch, beyond its columns


class Cut(enum.Enum):
    CLUSTERS = "clusters"
    GROUPS = "groups"
    NOWHERE = "nowhere"


class _OutOfOrder(Exception):
    pass


class _Piece(NamedTuple):
    table: pa.Table
    start: int
    continues: bool  # its first group began in an earlier piece
    unfinished: bool  # its last group goes on in the next
    only: bool = False


def _ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, each fetched by another thread while the one before is in use."""
    end: Any = object()
    with ThreadPoolExecutor(1, "fastresid-read") as pool:
        coming = pool.submit(next, items, end)
        while (item := coming.result()) is not end:
            coming = pool.submit(next, items, end)
            yield item


def _boundary(table: pa.Table, keys: list[list[str]], size: int, searched: int) -> int | None:
    """A row at which every key changes: the last within `size` rows, or else the first after `searched`."""

    def between(low: int, high: int) -> np.ndarray:
        window = table.slice(low, high + 1 - low)
        differs = (functools.reduce(np.logical_or, (changes(clean_labels(c, window[c])) for c in key)) for key in keys)
        return low + 1 + np.flatnonzero(functools.reduce(np.logical_and, differs))

    if not keys:
        return size
    for low in () if searched else (size - size // 64, 0):
        if len(found := between(low, size)):
            return int(found[-1])
    for low in range(max(searched, size), len(table) - 1, size):
        if len(found := between(low, low + size)):
            return int(found[0])
    return None


def _refuse_if_too_large(job: Job, rows: int, size: int, cut: Cut) -> None:
    need, limit = size + rows * _BYTES_PER_RECORD, memory_limit()
    if rows > MAX_BATCH or need > limit:
        order = ", ".join(job.by + job.model.cluster_columns) or "cluster"
        cause = "are not in order" if cut is Cut.NOWHERE else "of one group cannot be split"
        raise FastresidError(
            f"The records {cause}, so {rows:,} or more must be held at once. That needs {need / 1e9:.1f} GB, and the "
            f"limits are {limit / 1e9:.1f} GB and {MAX_BATCH:,} records. Sort them by {order}, or ask for more memory."
        )


def _pieces(job: Job, cut: Cut) -> Iterator[_Piece]:
    size = BLOCKS_PER_BATCH * job.runtime.block
    clusters = [list(blocks[0].columns) for blocks in job.model.factors]
    held, start, searched, continues = None, 0, 0, False
    for table in _ahead(job.source.tables(job.columns())):
        held = table if held is None or not len(held) else pa.concat_tables([held, table])
        while len(held) > size and cut is not Cut.NOWHERE:
            # Groups end first, since one that fits in a batch is never split.
            window = held.slice(0, max(searched, size) + 1) if cut is Cut.CLUSTERS else held
            at = _boundary(window, [job.by], size, searched) if job.by else None
            unfinished = at is None and cut is Cut.CLUSTERS
            if unfinished:
                at = _boundary(held, clusters, size, searched)
                end = (
                    _boundary(held.slice(0, (at or len(held)) + 1), [job.by], size, max(searched, 1))
                    if job.by
                    else None
                )
                at, unfinished = (end, False) if end else (at, True)
            if at is None:
                searched = len(held) - 1
                break
            yield _Piece(held.slice(0, at), start, continues, unfinished)
            held, start, searched, continues = held.slice(at), start + at, 0, unfinished
        if len(held) > size:
            rows = job.source.count_rows() if cut is Cut.NOWHERE else None
            _refuse_if_too_large(job, rows or len(held), held.nbytes * (rows or len(held)) // len(held), cut)
    assert held is not None
    if not start and not len(held):
        raise FastresidError(f"There are no records in {job.source.description}.")
    yield _Piece(held, start, continues, False, only=not start)


class _Seen:
    """Keys that must not recur. They are checked each time their number doubles, so the work stays near linear."""

    def __init__(self) -> None:
        self._keys: list[np.ndarray] = []
        self._count = self._checked = 0

    def add(self, keys: np.ndarray) -> None:
        self._keys.append(keys)
        self._count += len(keys)
        if self._count > 2 * self._checked:
            self.check()

    def check(self) -> None:
        if len(self._keys) > 1:
            keys = np.concatenate(self._keys)
            if not np.all(keys[1:] > keys[:-1]):
                keys.sort()
                if np.any(keys[1:] == keys[:-1]):
                    raise _OutOfOrder
            self._keys = [keys]
        self._checked = self._count


def _keys(labels: pa.Table) -> np.ndarray:
    """Equal for equal labels. Two labels that share a key merely cost the faster way of cutting."""
    total = None
    for column in map(flat, labels.columns):
        whole = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        if whole and not column.null_count:
            values = column.to_numpy()
            keys = (
                (values + 0.0).astype(np.float64).view(np.uint64)
                if values.dtype.kind == "f"
                else values.astype(np.uint64)
            )
        elif whole:  # a missing label must not change the keys of the others
            keys = np.where(column.is_null(), np.uint64(2**63 + 1), _keys(pa.table({"x": column.fill_null(0)})))
        else:
            keys = hash_labels([column], len(column))
        total = keys if total is None else mix(total) + keys
    return np.zeros(1, np.uint64) if total is None else total


class _Trace(NamedTuple):
    """What the order checks need of a finished batch."""

    groups: np.ndarray
    head: list[np.ndarray]  # for each factor, the clusters of the first group, if that began earlier
    tail: list[np.ndarray]  # and of the last group, if that is left unfinished
    levels: Levels
    doubts: list[tuple[int, str]]


def _work(job: Job, work: Callable[[Batch], T], piece: _Piece) -> tuple[_Piece, _Trace, T]:
    batch = bind(job, piece.table, piece.start)
    ends = [0] * piece.continues + [len(batch.status) - 1] * piece.unfinished
    if not piece.only and not batch.all_groups.grouped:
        raise _OutOfOrder
    if piece.unfinished and batch.factors and batch.n:  # spare the work that a later batch would prove wasted
        units = units_of([factor.clusters for factor in batch.factors], batch.groups)
        if units is batch.groups or not units.grouped:
            raise _OutOfOrder
    bound = batch.status[ends]
    result = work(batch)
    if np.any(batch.status[ends] != bound) or (job.lenient and np.any(bound != OK)):
        raise _OutOfOrder  # a group fails whole, so its other batches cannot stand

    def clusters(group: int) -> list[np.ndarray]:
        if len(batch.status) == 1:
            return [_keys(factor.labels) for factor in batch.factors]
        return [_keys(f.labels.filter(batch.live[batch.groups.at(f.clusters.first)] == group)) for f in batch.factors]

    head = clusters(0) if piece.continues else []
    tail = clusters(ends[-1]) if piece.unfinished and not (piece.continues and len(batch.status) == 1) else []
    groups = _keys(batch.labels)[int(piece.continues) :]
    return piece._replace(table=None), _Trace(groups, head, tail, batch.levels, batch.doubts), result


def _results(job: Job, work: Callable[[Batch], T], cut: Cut, levels: Levels | None) -> Generator[T, None, None]:
    groups, clusters = _Seen(), [_Seen() for _ in job.model.factors]
    seen: Levels = {} if levels is None else levels
    doubts = []
    large = 2 * BLOCKS_PER_BATCH * job.runtime.block
    for piece, trace, result in job.runtime.stream(
        functools.partial(_work, job, work), _pieces(job, cut), lambda piece: piece.only or len(piece.table) > large
    ):
        groups.add(trace.groups)
        for known, keys in zip(clusters, trace.head, strict=False):
            known.add(keys)
        if trace.tail or not piece.unfinished:
            for known in clusters:
                known.check()
            clusters = [_Seen() for _ in clusters]
        for known, keys in zip(clusters, trace.tail, strict=False):
            known.add(keys)
        for column, found in trace.levels.items():
            seen.setdefault(column, {}).update(found)
        doubts += trace.doubts
        yield result
    groups.check()
    if levels is None:
        audit_levels(job.model, seen)
    if doubts:
        warnings.warn(
            f"The supplied modes of {sum(count for count, _ in doubts):,} clusters (first: {doubts[0][1]}) are far from "
            "stationary under this model, and were used as given. Check the estimates, or remove `modes` to solve them.",
            FastresidWarning,
            stacklevel=2,
        )


def run(job: Job, work: Callable[[Batch], T], finish: Callable[[Iterator[T]], R], levels: Levels | None = None) -> R:
    """`finish` of the results of `work` on each batch. Either may be started over, so neither may keep state.

    Given `levels`, the factor levels that occur are gathered there for the caller to audit.
    """
    constants = any(not job.estimated(name) for name in group_parameters(job.model))  # checked a group at a time
    for cut in [Cut.CLUSTERS] * (not constants) + [Cut.GROUPS] * bool(job.by) + [Cut.NOWHERE]:
        with contextlib.suppress(_OutOfOrder):
            while True:
                with contextlib.suppress(Reread), contextlib.closing(_results(job, work, cut, levels)) as results:
                    return finish(results)
    raise AssertionError("a single batch is always in order")
