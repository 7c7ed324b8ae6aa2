"""Puts result tables together."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from fastresid.errors import FastresidError
from fastresid.predictions.reading.values import alike


def beside(constants: Mapping[str, Any], n: int, *columns: Mapping[str, Any]) -> pa.Table:
    """A table of n rows. Users' columns may be among them, so a name that occurs twice is refused."""
    names = [*constants, *itertools.chain(*columns)]
    for name in (name for name in names if names.count(name) > 1):
        raise FastresidError(f"The column {name!r} has the name of a result. Rename it in the input.")
    arrays = [*(pa.repeat(value, n) for value in constants.values()), *(a for more in columns for a in more.values())]
    return pa.table(arrays, names=names)


def stacked(tables: Sequence[pa.Table]) -> pa.Table:
    """One table, although candidates may lack a column or hold it in another type."""
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table.column_names):
        parts = [table[name] for table in tables if name in table.column_names]
        numeric = all(part.type in (pa.int64(), pa.float64()) for part in parts)
        if len({part.type for part in parts}) > 1:
            parts = [part.cast(pa.float64(), safe=False) for part in parts] if numeric else alike(parts)
        kind, found = parts[0].type, iter(parts)
        pieces = [next(found) if name in table.column_names else pa.nulls(len(table), kind) for table in tables]
        columns[name] = pa.chunked_array(
            [chunk for piece in pieces for chunk in getattr(piece, "chunks", [piece])], kind
        )
    return pa.table(columns)
