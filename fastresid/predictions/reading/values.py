"""Columns as numbers or as labels."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.errors import FastresidError
from fastresid.io.nonmem import NonmemSource
from fastresid.io.sources import Source
from fastresid.io.values.columns import decoded, is_number, is_text, require_column
from fastresid.io.values.labels import clean_labels, comparable
from fastresid.io.values.numbers import as_numbers

LARGEST = 1e100  # sums of squares of larger values could overflow


def require_numbers(name: str, column: Any, source: Source, start: int = 0) -> np.ndarray:
    """float64, with NaN for what is missing. A lone dot is missing, as in NONMEM's data sets, and a word is refused.

    start: the row of the source where this piece of the column begins.
    """
    column = decoded(pa.chunked_array([column]) if isinstance(column, pa.Array) else column)
    if is_text(column.type):
        column = pc.if_else(pc.equal(column, "."), None, column)
    values, wrong = as_numbers(column)
    if wrong is None or not wrong.any():
        return values
    if not is_text(column.type):
        raise FastresidError(f"Column {name!r} of {source.description} holds {column.type}. Give numbers.")
    row = int(wrong.argmax())
    place = source.locate(start + row).removesuffix(f" of {source.description}")
    raise FastresidError(
        f"Column {name!r} of {source.description} holds {column[row].as_py()[:40]!r} in "
        f"{place}, which is no number. Correct it, or leave the cell empty."
    )


def as_labels(name: str, column: Any) -> pa.Array:
    """Whole numbers become integers: NONMEM's 1.0000E+00 is subject 1."""
    labels = decoded(clean_labels(name, column))
    if is_number(labels.type):
        with contextlib.suppress(pa.ArrowInvalid):
            return labels.cast(pa.int64())
    return labels


def span(values: np.ndarray) -> float:
    """The largest magnitude, or NaN if a value is missing."""
    return float(np.maximum(-values.min(), values.max())) if len(values) else 0.0


def printed_digits(source: Source, name: str, kind: pa.DataType) -> int | None:
    """The significant digits of a column, where its format fixes them."""
    if isinstance(source, NonmemSource):
        return source.digits.get(require_column(name, source.names, source.description))
    return 7 if kind == pa.float32() else None


def alike(labels: Sequence[pa.Array]) -> list[pa.Array]:
    """Several tables' labels in one type."""
    kinds = [array.type for array in labels]
    if len(set(kinds)) == 1:
        return list(labels)
    other = next((kind for kind in kinds if not is_text(kind)), kinds[0])
    return [comparable(array, other) for array in labels]


def labels_differ(a: pa.Array, b: pa.Array) -> np.ndarray:
    a, b = alike([a, b])
    if a.equals(b):
        return np.zeros(len(a), bool)
    return pc.coalesce(pc.not_equal(a, b), pc.xor(a.is_null(), b.is_null())).to_numpy(zero_copy_only=False)
