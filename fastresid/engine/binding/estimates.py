"""A table with one row of estimates for each group."""

import threading
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fastresid.engine.binding.keys import hash_labels
from fastresid.errors import FastresidError
from fastresid.io.sources import Source
from fastresid.io.values.columns import Role
from fastresid.io.values.labels import clean_labels, comparable
from fastresid.io.values.numbers import as_numbers
from fastresid.io.values.spelling import without_point_zero

ABSENT, REPEATED = -1, -2


class Estimates:
    def __init__(self, source: Source, by: Sequence[str], columns: Sequence[str]) -> None:
        self.names = source.names
        if not by and not columns:
            raise FastresidError(
                "The model names no column of the estimates. Put their names in it, or leave them out."
            )
        self.table = source.read(dict.fromkeys(columns, Role.NUMBER) | dict.fromkeys(by, Role.LABEL))
        if not by and len(self.table) != 1:
            raise FastresidError(
                f"The estimates have {len(self.table)} rows. Name the columns that tell them apart with `by` (--by)."
            )
        self.labels = pa.table({name: clean_labels(name, self.table[name]) for name in by})
        self.numbers = {name: as_numbers(self.table[name])[0] for name in columns}
        self._indexes: dict[pa.Schema, tuple[np.ndarray, np.ndarray]] = {}

    def rows(self, groups: pa.Table) -> np.ndarray:
        """Each group's row, or ABSENT or REPEATED."""
        if not groups.num_columns:
            return np.zeros(1, int)
        if not len(self.table):
            return np.full(len(groups), ABSENT)
        with _LOCK:
            if groups.schema not in self._indexes:
                keys, first, counts = np.unique(_keys(self.labels, groups), return_index=True, return_counts=True)
                self._indexes[groups.schema] = keys, np.where(counts > 1, REPEATED, first)
        keys, rows = self._indexes[groups.schema]
        wanted = _keys(groups, self.labels)
        place = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        return np.where(keys[place] == wanted, rows[place], ABSENT)

    def values(self, name: str, rows: np.ndarray) -> np.ndarray:
        """NaN for a group with no single row."""
        return np.where(rows < 0, np.nan, self.numbers[name][np.maximum(rows, 0)] if len(self.table) else np.nan)

    def unmatched(self, groups: pa.Table) -> pa.Table:
        """The labels, each once, that none of these groups has."""
        keys, first = np.unique(_keys(self.labels, groups), return_index=True)
        return self.labels.take(np.sort(first[~np.isin(keys, _keys(groups, self.labels))]))


_LOCK = threading.Lock()


def _keys(labels: pa.Table, other: pa.Table) -> np.ndarray:
    texts = [comparable(labels[name], other[name].type) for name in labels.column_names]
    return hash_labels(list(map(without_point_zero, texts)), len(labels))
