"""Streams a source through a computation in batches, so that memory follows the batch and not the input.

Batches are cut between clusters if possible, else between groups, else not at all. Each way assumes an order of rows,
checks it as the rows go by, and gives way to the next if it does not hold.
"""

import collections
import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from fastresid.engine.binding.batch import Batch, Grouping, Unsound
from fastresid.engine.binding.bind import bind
from fastresid.engine.binding.covariates import has_numerals
from fastresid.engine.binding.design import Levels, audit_levels
from fastresid.engine.binding.job import Job, group_parameters
from fastresid.engine.binding.keys import hash_labels
from fastresid.engine.execution.layout import ALIGNMENT, units_of
from fastresid.errors import FastresidError, FastresidWarning
from fastresid.io.sources import MemorySource
from fastresid.io.values.columns import Reread
from fastresid.io.values.labels import clean_labels
from fastresid.io.values.partition import Partition, changes, flat
from fastresid.kernels.draws import mix
from fastresid.resources import memory_limit

T = TypeVar("T")
R = TypeVar("R")
BATCH = 1 << 20  # records, where the input can be cut
MAX_BATCH = 1_000_000_000  # positions within a batch are 32-bit
_BYTES_PER_RECORD = 160  # working memory of a batch, beyond its columns
_BYTES_PER_TERM = 24  # more for each term of a long effect, at worst

WHOLE = ("nowhere",)


class NoRecords(FastresidError):
    pass


class CannotCut(Exception):
    """This way of cutting the input does not suit its rows, so the next is tried."""


class _Piece(NamedTuple):
    table: pa.Table
    start: int
    before: int  # rows of its group that earlier pieces held
    unfinished: bool  # its group goes on in the next piece
    only: bool = False


def _ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, each fetched by another thread while the one before is in use."""
    end: Any = object()
    with ThreadPoolExecutor(1, "fastresid-read") as pool:
        coming = pool.submit(next, items, end)
        while (item := coming.result()) is not end:
            coming = pool.submit(next, items, end)
            yield item


def _edges(table: pa.Table, keys: list[list[str]], low: int, high: int) -> np.ndarray:
    """The rows after `low` and up to `high` at which every key changes."""
    window = table.slice(low, high + 1 - low)
    differs = (functools.reduce(np.logical_or, (changes(clean_labels(c, window[c])) for c in key)) for key in keys)
    return low + 1 + np.flatnonzero(functools.reduce(np.logical_and, differs, np.ones(len(window) - 1, bool)))


def _aligned(edges: np.ndarray) -> int:
    """The last of the edges, or one shortly before it from which XLA can read the next batch in place."""
    late = edges[edges >= edges[-1] * 0.99][::-1]
    return int(late[(late % ALIGNMENT == 0).argmax()])


class _Cut(NamedTuple):
    row: int
    inside: bool  # a group


def _find_cut(job: Job, table: pa.Table, size: int, searched: int, *, split: bool, within: bool) -> _Cut | None:
    """Where a piece ends: near `size` if possible, else past `searched` rows.

    A piece holds either whole groups or part of one, as it must if it starts `within` a group.
    """
    clusters = [list(blocks[0].columns) for blocks in job.model.factors]
    near = [] if searched else [(size - size // 64, size), (0, size)]
    if job.by:
        for low, high in near[1:] if within else near:
            if len(found := _edges(table, [job.by], low, high)):
                return _Cut(int(found[0]) if within else _aligned(found), inside=False)
    for low, high in near if split else ():
        if len(found := _edges(table, clusters, low, high)):
            return _Cut(_aligned(found), inside=True)
    for low in range(max(searched, size), len(table) - 1, size):
        ends = [_Cut(int(row), inside=False) for row in _edges(table, [job.by], low, low + size)[:1]] if job.by else []
        ends += [_Cut(int(row), inside=True) for row in _edges(table, clusters, low, low + size)[:1]] if split else []
        if ends:
            return min(ends)
    return None


def _refuse_if_too_large(job: Job, rows: int, size: int, cut: str) -> None:
    need, limit = size + rows * (_BYTES_PER_RECORD + _BYTES_PER_TERM * job.long_terms), memory_limit()
    if rows > MAX_BATCH or need > limit:
        order = ", ".join(job.by + job.model.cluster_columns)
        remedy = f"Sort them by {order}" if cut == "nowhere" and order and len(job.cuts) > 1 else "Split them"
        raise FastresidError(
            f"{rows:,} or more records must be held at once. That needs {need / 1e9:.1f} GB, and the limits are "
            f"{limit / 1e9:.1f} GB and {MAX_BATCH:,} records. {remedy}, or ask for more memory."
        )


def _pieces(job: Job, cut: str) -> Iterator[_Piece]:
    size, tables = job.fewer(BATCH), job.source.tables(job.columns())
    held, start, searched, before = None, 0, 0, 0
    for table in tables if isinstance(job.source, MemorySource) else _ahead(tables):
        held = table if held is None or not len(held) else pa.concat_tables([held, table])
        while len(held) > size and cut != "nowhere":
            found = _find_cut(job, held, size, searched, split=cut == "clusters", within=before > 0)
            if found is None:
                searched = len(held) - 1
                break
            at, inside = found
            yield _Piece(held.slice(0, at), start, before, inside)
            held, start, searched, before = held.slice(at), start + at, 0, before + at if inside else 0
        if len(held) > size:
            rows = (cut == "nowhere" and job.source.count_rows()) or len(held)
            _refuse_if_too_large(job, rows, table.nbytes * rows // max(len(table), 1), cut)
    assert held is not None
    if not start and not len(held):
        raise NoRecords(f"There are no records in {job.source.description}.")
    if before and job.by and len(ends := _edges(held, [job.by], 0, len(held))):
        yield _Piece(held.slice(0, ends[0]), start, before, unfinished=False)
        held, start, before = held.slice(ends[0]), start + int(ends[0]), 0
    yield _Piece(held, start, before, unfinished=False, only=not start)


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
                    raise CannotCut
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

    groups: np.ndarray  # keys of the groups that begin in it
    clusters: list[np.ndarray]  # for each factor, if the batch is part of a group
    unfinished: bool
    levels: Levels
    doubts: list[tuple[int, str]]


def _all_clusters(batch: Batch, factor: Grouping) -> pa.Table:
    """The labels, also of clusters with no record in use."""
    if batch.rows is None:
        return factor.labels
    labels = pa.table({name: clean_labels(name, batch.table[name]) for name in factor.columns.column_names})
    return labels.take(Partition.of(labels.columns, len(labels)).first).drop_null()


@np.errstate(all="ignore")  # a group whose numbers overflow fails with a reason
def _work(job: Job, work: Callable[[Batch], T], flawed: threading.Event, piece: _Piece) -> tuple[_Trace, T]:
    """The host reads the values only once the device has found a fault among them, and from then on."""
    if job.direct and not flawed.is_set() and not any(column.null_count for column in piece.table.columns):
        with contextlib.suppress(Unsound, FastresidError):  # a refusal may rest on a row that would be left out
            return _bound_and_done(job, work, piece, trusting=True)
        flawed.set()
    return _bound_and_done(job, work, piece, trusting=False)


def _bound_and_done(job: Job, work: Callable[[Batch], T], piece: _Piece, *, trusting: bool) -> tuple[_Trace, T]:
    partial = bool(piece.before or piece.unfinished)
    if partial and any(has_numerals(piece.table[name]) for name in job.covariates):
        raise CannotCut
    batch = bind(job, piece.table, piece.start, trusting=trusting)
    batch.before, batch.unfinished = piece.before, piece.unfinished
    if not piece.only and not batch.all_groups.grouped:
        raise CannotCut
    if partial and batch.factors and batch.n:  # spare the work that a later batch would prove wasted
        units = units_of([factor.clusters for factor in batch.factors], batch.groups)
        if units is batch.groups or not units.grouped:
            raise CannotCut
    bound = batch.status[0]
    result = work(batch)
    if partial and batch.status[0] != bound:
        raise CannotCut  # a group fails whole, so its other batches cannot stand
    clusters = [_keys(_all_clusters(batch, factor)) for factor in batch.factors if partial]
    begun = _keys(batch.labels)[1 if piece.before else 0 :]
    return _Trace(begun, clusters, piece.unfinished, batch.levels, batch.doubts), result


def _results(job: Job, work: Callable[[Batch], T], cut: str, levels: Levels | None) -> Generator[T, None, None]:
    groups, clusters = _Seen(), collections.defaultdict[int, _Seen](_Seen)
    seen: Levels = {} if levels is None else levels
    doubts, large = [], 2 * job.fewer(BATCH)
    for trace, result in job.runtime.stream(
        functools.partial(_work, job, work, threading.Event()),
        _pieces(job, cut),
        lambda piece: piece.only or len(piece.table) > large,
        brief=not (job.tails or job.ordered),
    ):
        groups.add(trace.groups)
        for k, keys in enumerate(trace.clusters):
            clusters[k].add(keys)
        while clusters and not trace.unfinished:
            clusters.popitem()[1].check()
        for column, found in trace.levels.items():
            seen.setdefault(column, {}).update(found)
        doubts += trace.doubts
        yield result
    groups.check()
    if levels is None:
        audit_levels(job.model, seen, new=not job.observed)
    warn_of_doubts(doubts)


def warn_of_doubts(doubts: list[tuple[int, str]]) -> None:
    if doubts:
        warnings.warn(
            f"The supplied modes of {sum(count for count, _ in doubts):,} clusters (first: {doubts[0][1]}) are far "
            "from stationary, and were used as given. Check the estimates, or remove `modes` to solve for them.",
            FastresidWarning,
            stacklevel=2,
        )


def run(job: Job, work: Callable[[Batch], T], finish: Callable[[Iterator[T]], R], levels: Levels | None = None) -> R:
    """`finish` of the results of `work` on each batch. Either may be started over, so neither may keep state.

    Given `levels`, the factor levels that occur are gathered there for the caller to audit.
    """
    constants = any(not job.estimated(name) for name in group_parameters(job.model))  # checked a group at a time
    possible = {"clusters": not constants, "groups": bool(job.by), "nowhere": True}
    for cut in filter(possible.get, job.cuts):
        with contextlib.suppress(CannotCut):
            while True:
                with contextlib.suppress(Reread), contextlib.closing(_results(job, work, cut, levels)) as results:
                    return finish(results)
    raise AssertionError("a single batch is always in order")
