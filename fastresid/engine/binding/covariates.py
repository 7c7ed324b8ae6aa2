"""Reads a covariate of the checks as numbers or as a factor. Each group is judged by its own values alone."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.engine.binding.cells import Cells
from fastresid.io.values.columns import decoded, is_number, is_text
from fastresid.io.values.labels import clean_labels
from fastresid.io.values.numbers import as_numbers
from fastresid.io.values.partition import Partition

MAX_LEVELS = 200
_MAX_CATEGORIES = 20  # numbers that may stand beside a word, as 0, 1 and 2 do beside `3+`
_RANGE = r"^([<>≤≥]=? ?[0-9.]+|[0-9.]+ ?(\+|- ?[0-9.]+))$"


class Covariate(NamedTuple):
    """A part is None if no group has the covariate in that form."""

    numbers: np.ndarray | None  # NaN where missing, and in groups that have a factor
    labels: pa.Array | None  # null where missing, and in groups that have numbers

    def take(self, rows: np.ndarray) -> "Covariate":
        return Covariate(*(None if part is None else part.take(rows) for part in self))


def has_numerals(column: pa.ChunkedArray) -> bool:
    """Whether it is text with numbers among it, so that only a whole group can tell what it is."""
    column = decoded(column)
    return is_text(column.type) and bool(np.isfinite(as_numbers(pa.chunked_array([column.unique()]))[0]).any())


def _factor_groups(labels: pa.Array, numbers: np.ndarray, is_word: np.ndarray, groups: Partition) -> np.ndarray:
    """The groups in which words are levels, rather than slips among numbers."""
    words, numerals = groups.sum(is_word), groups.sum(~np.isnan(numbers))
    levels = Partition.of([labels], len(labels), groups)
    is_range = (
        pc.match_substring_regex(labels.take(levels.first), _RANGE).fill_null(False).to_numpy(zero_copy_only=False)
    )
    slip = is_word[levels.first] & (levels.sizes == 1) & ~is_range
    group, is_numeral = groups.at(levels.first), ~np.isnan(numbers[levels.first])
    slips, distinct = (np.bincount(group, x, groups.count) for x in (slip, is_numeral))
    return (words > 0) & ((words >= numerals) | ((slips == 0) & (distinct <= _MAX_CATEGORIES)))


def _limited(cells: Cells, name: str, labels: pa.Array, groups: Partition) -> pa.Array:
    levels = Partition.of([labels], cells.n, groups)
    if levels.count > MAX_LEVELS:
        named = labels.take(levels.first).is_valid().to_numpy(zero_copy_only=False)
        crowded = np.bincount(groups.at(levels.first), named, groups.count) > MAX_LEVELS
        cells.forbid(groups.spread(crowded), name, f"a covariate may have {MAX_LEVELS} levels. Use numbers, or fewer")
    return labels


def read_covariate(cells: Cells, name: str, groups: Partition) -> Covariate:
    column, labels = decoded(cells.table[name]), None
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.int32() if column.type.bit_width == 32 else pa.int64())
    if not (is_text(column.type) or is_number(column.type) or pa.types.is_decimal(column.type)):
        return Covariate(None, _limited(cells, name, clean_labels(name, column), groups))
    numbers, is_word = as_numbers(column)
    if is_word is not None and is_word.any():
        labels = clean_labels(name, column)
        in_factor = groups.spread(_factor_groups(labels, numbers, is_word, groups))
        cells.forbid(is_word & ~in_factor, name, "the covariate's other values are numbers. Correct or empty the cell")
        labels = _limited(cells, name, pc.if_else(in_factor, labels, None), groups)
        if in_factor.all():
            return Covariate(None, labels)
        numbers = np.where(in_factor, np.nan, numbers)
    cells.forbid(np.isinf(numbers), name, "a covariate must be finite")
    return Covariate(numbers, labels)
