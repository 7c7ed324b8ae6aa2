"""What a column is wanted for, how it is found by name, and which Arrow type holds it."""

import contextlib
import enum
import unicodedata
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from fastresid.errors import FastresidError, listing, suggest


class Role(enum.IntEnum):
    """How a column is typed. A column wanted twice takes the higher role."""

    NUMBER = 0  # float64; left as text if some cell is no number, so that the caller can name it
    VALUE = 1  # whatever it looks like
    ORDER = 2  # a value that sorts the records, so an ordered factor is an ordered dictionary, or is refused
    COPY = 3  # only copied to the result: numbers, unless they are codes such as 250.10 and 250.1
    LABEL = 4  # a number only if no spelling is lost: 007 and 7 stay apart
    ORDERED_LABEL = 5  # a label that sorts the records too

    @property
    def is_label(self) -> bool:
        return self >= Role.LABEL

    @property
    def keeps_order(self) -> bool:
        return self in (Role.ORDER, Role.ORDERED_LABEL)


class Reread(Exception):
    """Rows already handed out have too narrow a type. The source remembers, and reading again gets it right."""


class UnreadableFile(FastresidError):
    """A file that is damaged or not a table."""


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def find_column(name: str, present: Sequence[str], where: object) -> str | None:
    """The column called `name`, or else the one that differs from it only in letter case or padding."""
    found = [c for c in present if c == name] or [c for c in present if _folded(c) == _folded(name)]
    if len(found) > 1:
        raise FastresidError(f"{where} has {len(found)} columns that could be {name!r} ({listing(found)}). Rename one.")
    return found[0] if found else None


def require_column(name: str, present: Sequence[str], where: object) -> str:
    found = find_column(name, present, where)
    if found is None:
        raise FastresidError(f"No column {name!r} in {where}. {suggest(name, present)}")
    return found


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def any_true(flags: pa.ChunkedArray) -> bool:
    return bool(pc.any(flags).as_py())


def decoded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A dictionary column as its values."""
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column in a type that all of Arrow's functions take: Polars' views and run-end encoding fail in some."""
    kind = column.type
    if pa.types.is_run_end_encoded(kind):
        return plain(pc.run_end_decode(column))
    if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
        return column.cast(pa.dictionary(kind.index_type, pa.large_string(), kind.ordered))
    replacements = {
        pa.string_view(): pa.large_string(),
        pa.binary_view(): pa.large_binary(),
        pa.float16(): pa.float32(),
    }
    return column.cast(replacements[kind]) if kind in replacements else column


def common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    """A type that holds the values of both, and in which equal labels stay equal. Text is the last resort."""
    if a == b or pa.types.is_null(b):
        return a
    if pa.types.is_null(a):
        return b
    if pa.float32() in (a, b):  # widened, its 0.1 would not be another file's 0.1
        return pa.string()
    if all(is_number(kind) or pa.types.is_boolean(kind) for kind in (a, b)):
        return pa.float64() if pa.types.is_floating(a) or pa.types.is_floating(b) else pa.int64()
    if pa.types.is_temporal(a) and pa.types.is_temporal(b):
        with contextlib.suppress(pa.ArrowException):
            schemas = [pa.schema({"x": _as_timestamp(kind)}) for kind in (a, b)]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return pa.string()


def _as_timestamp(kind: pa.DataType) -> pa.DataType:
    """A date as its midnight, and any zone as UTC. Other types stay as they are."""
    if pa.types.is_date(kind):
        return pa.timestamp("ms")
    return pa.timestamp(kind.unit, "UTC") if pa.types.is_timestamp(kind) and kind.tz else kind
