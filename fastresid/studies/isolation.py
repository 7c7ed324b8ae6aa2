"""Keeps a fault in one replicate from stopping the others in its batch."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import pyarrow as pa

from fastresid.engine.binding.batch import Batch
from fastresid.engine.binding.bind import bind
from fastresid.errors import FastresidError
from fastresid.io.sources import Source

T = TypeVar("T")


class _SomeRows(Source):
    """Some rows of a batch, which messages still locate in their file."""

    def __init__(self, batch: Batch, rows: np.ndarray) -> None:
        self._whole, self._places = batch.job.source, batch.start + rows
        self.description, self.names = self._whole.description, self._whole.names

    def distinct(self, name: str) -> list[pa.Array]:
        return self._whole.distinct(name)

    def locate(self, row: int) -> str:
        return self._whole.locate(int(self._places[row]))


def _only(batch: Batch, rows: np.ndarray) -> Batch:
    return bind(dataclasses.replace(batch.job, source=_SomeRows(batch, rows)), batch.table.take(rows), 0)


def _failed(batch: Batch, reason: str) -> Batch:
    """The batch's only group with no record in use, so that nothing is computed for it."""
    outcome = batch.job.model.outcome
    table = batch.table.drop_columns(outcome).append_column(outcome, pa.nulls(len(batch.table), pa.float64()))
    empty = bind(batch.job, table, batch.start)
    empty.n_missing, empty.status[0] = batch.n_missing, reason
    return empty


def isolated(work: Callable[[Batch], T], batch: Batch) -> list[T]:
    """`work` on the batch. If that is refused, on each half, and so on until the groups at fault fail alone."""
    try:
        return [work(batch)]
    except FastresidError as error:
        reason = f"invalid records: {error}"
    groups = batch.all_groups
    if groups.count == 1:
        return [work(_failed(batch, reason))]
    early = groups.codes < groups.count // 2
    return [result for half in (early, ~early) for result in isolated(work, _only(batch, np.flatnonzero(half)))]
