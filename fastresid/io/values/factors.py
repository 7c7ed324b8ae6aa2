"""Ordered factors, which Arrow holds as ordered dictionaries: an index is a place in the declared order."""

import base64
import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastresid.errors import FastresidError, listing
from fastresid.io.values.columns import is_text

_BRACKETS = {"right": ("(", "]"), "left": ("[", ")"), "both": ("[", "]"), "neither": ("(", ")")}


def is_ordered(kind: pa.DataType) -> bool:
    return bool(pa.types.is_dictionary(kind) and kind.ordered)


def named_intervals(column: pa.ChunkedArray, metadata: dict[bytes, bytes] | None = None) -> pa.ChunkedArray:
    """The categories of pandas' `cut` as text, such as `(0, 2]`. Without pandas, a field's `metadata` marks them."""
    if not pa.types.is_dictionary(column.type):
        return column
    kind, metadata = column.type, metadata or {}
    if getattr(kind.value_type, "extension_name", "") == "pandas.interval":
        closed = kind.value_type.closed
    elif metadata.get(b"ARROW:extension:name") == b"pandas.interval":
        closed = json.loads(metadata[b"ARROW:extension:metadata"])["closed"]
    else:
        return column
    low, high = _BRACKETS[closed]

    def named(chunk: pa.DictionaryArray) -> pa.DictionaryArray:
        names = [f"{low}{ends['left']}, {ends['right']}{high}" for ends in chunk.dictionary.to_pylist()]
        return pa.DictionaryArray.from_arrays(chunk.indices, pa.array(names, pa.string()), ordered=kind.ordered)

    return pa.chunked_array(map(named, column.chunks), pa.dictionary(kind.index_type, pa.string(), kind.ordered))


def order_is_lost(file: pq.ParquetFile, name: str) -> bool:
    """Whether a column was an ordered factor, and the file does not say in which order.

    Parquet keeps the order only as that of a dictionary page, and Arrow's writer keeps it there only for text.
    """
    metadata = file.metadata
    if is_ordered(file.schema_arrow.field(name).type):
        place = [column.path for column in file.schema].index(name)
        chunks = (metadata.row_group(k).column(place) for k in range(metadata.num_row_groups))
        return not all(chunk.has_dictionary_page or _is_empty(chunk) for chunk in chunks)
    notes = metadata.metadata or {}
    if b"ARROW:schema" in notes:
        written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(notes[b"ARROW:schema"])))
        return name in written.names and is_ordered(written.field(name).type)
    columns = json.loads(notes.get(b"pandas", b"{}")).get("columns", [])
    return any(column["name"] == name and (column.get("metadata") or {}).get("ordered") for column in columns)


def _is_empty(chunk: Any) -> bool:
    return bool(chunk.num_values == (chunk.statistics.null_count if chunk.is_stats_set else 0))


class Order:
    """The one order that all pieces of a column must declare, if any of them declares one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.levels: pa.Array | None = None
        self._first: str | None = None  # where the first values were

    def admit(self, column: pa.ChunkedArray, where: str) -> None:
        for chunk in column.chunks:
            if chunk.null_count == len(chunk):  # missing values alone may come without a dictionary
                continue
            levels = chunk.dictionary if is_ordered(chunk.type) else None
            if levels is not None and is_text(levels.type):
                levels = levels.cast(pa.string())
            if self._first is None:
                self.levels, self._first = levels, where
            elif not _same(levels, self.levels):
                raise FastresidError(
                    f"Column {self.name!r} has {_words(self.levels)} in {self._first}, but {_words(levels)} in "
                    f"{'a later part' if where == self._first else where}. Give it the same ordered levels throughout."
                )

    def impose(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """An admitted column, with the one dictionary and one type of index."""
        chunks = (c.indices if is_ordered(c.type) else pa.nulls(len(c)) for c in column.chunks)
        return pa.chunked_array(
            [pa.DictionaryArray.from_arrays(c.cast(pa.int32()), self.levels, ordered=True) for c in chunks]
        )


def _same(a: pa.Array | None, b: pa.Array | None) -> bool:
    return a is b if a is None or b is None else bool(a.equals(b) or a.to_pylist() == b.to_pylist())


def _words(levels: pa.Array | None) -> str:
    return "no declared order" if levels is None else f"the order {listing(levels.to_pylist(), 6)}"
