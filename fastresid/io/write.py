"""Writes results, so that a file is either whole or left as it was."""

import contextlib
import itertools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from fastresid.errors import FastresidError
from fastresid.io.files import ARROW, PARQUET
from fastresid.io.values.columns import decoded, is_text
from fastresid.io.values.factors import is_ordered

_TEXT = {".csv": ",", ".tsv": "\t"}


def same_file(a: Path, b: Path) -> bool:
    """Whether writing to one would write to the other, through links too. Neither need exist."""
    return a.samefile(b) if a.exists() and b.exists() else os.path.realpath(a) == os.path.realpath(b)


def refuse_replacing(path: Path, inputs: Iterable[Path]) -> None:
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise FastresidError(f"{path} is also an input, and would be overwritten. Choose another name.")


def check_output(path: Path, *, table: bool = True) -> None:
    """Refuse, before any work, an output that cannot be written."""
    if table and path.suffix.lower() not in (*PARQUET, *ARROW, *_TEXT):
        raise FastresidError(f"Cannot tell the format of {path}. End its name in .parquet, .arrow, .csv or .tsv.")
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        folder = target.parent if path.is_symlink() else path.parent
        raise FastresidError(f"Cannot write {path}: the folder {folder} does not exist. Create it first.")
    if os.path.lexists(target) and not target.is_file():
        raise FastresidError(f"Cannot write {path}: it is not a regular file. Choose another name.")


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which becomes `path` only if all goes well."""
    path = path.resolve()
    temporary = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}.tmp")
    try:
        # A file that is replaced keeps its permissions, and is never more open than that meanwhile.
        mode = path.stat().st_mode & 0o777 if path.exists() else None
        temporary.touch(0o666 if mode is None else 0o600, exist_ok=False)
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        if mode is not None:
            temporary.chmod(mode)
        temporary.replace(path)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise FastresidError(f"Cannot write {path}: {cause}.") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _inert(text: Any) -> Any:
    """Text that a spreadsheet would run as a formula, behind an apostrophe."""
    formula = r"^([=@\t\r]|[+-].*[^0-9.eE+-]|[+-].*[0-9][+-])"
    if not pc.any(pc.match_substring_regex(pc.unique(text), formula)).as_py():
        return text
    return pc.replace_substring_regex(text, formula, r"'\1", max_replacements=1)


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    if nested := [field.name for field in table.schema if pa.types.is_nested(field.type)]:
        raise FastresidError(f"Column {nested[0]!r} holds lists or records, which a text file cannot. Write Parquet.")
    columns = [_inert(c) if is_text(c.type) else c for c in map(decoded, table.columns)]
    return pa.table(columns, names=_inert(pa.array(table.column_names)).to_pylist())


def _for_parquet(table: pa.Table) -> pa.Table:
    """Parquet keeps the order of a factor only if its levels are text."""
    for k, field in enumerate(table.schema):
        if is_ordered(field.type) and not is_text(field.type.value_type):
            kind = pa.dictionary(field.type.index_type, pa.string(), ordered=True)
            table = table.set_column(k, field.name, table[k].cast(kind))
    return table


def _writer(file: Any, suffix: str, schema: pa.Schema) -> Any:
    if suffix in PARQUET:
        # On floats, dictionaries, compression and statistics double the time and save next to nothing.
        others = [field.name for field in schema if not pa.types.is_floating(field.type)]
        compression = {name: "snappy" if name in others else "none" for name in schema.names}
        text = [field.name for field in schema if is_text(field.type) or is_ordered(field.type)]
        return pq.ParquetWriter(file, schema, use_dictionary=text, compression=compression, write_statistics=others)
    if suffix in ARROW:
        return (pa.ipc.new_stream if suffix == ".arrows" else pa.ipc.new_file)(file, schema)
    return csv.CSVWriter(file, schema, write_options=csv.WriteOptions(delimiter=_TEXT[suffix], batch_size=1 << 14))


def write_tables(path: Path, tables: Iterable[pa.Table], suffix: str | None = None) -> None:
    """Write the pieces of a table as Parquet, Arrow, CSV or TSV, by the extension or another `suffix`."""
    suffix = suffix or path.suffix.lower()
    pieces = map(_for_spreadsheets, tables) if suffix in _TEXT else iter(tables)
    pieces = map(_for_parquet, pieces) if suffix in PARQUET else pieces
    first = next(pieces)
    with atomic(path) as temporary, pa.OSFile(str(temporary), "wb") as file, _writer(file, suffix, first.schema) as out:
        for table in itertools.chain([first], pieces):
            out.write_table(table)


def write_both(output: Path | None, table: pa.Table, report: Path | None, page: Callable[[Path], None] | None) -> None:
    """The table and the report that are asked for: both or neither. `page` writes the report to a given path."""
    with contextlib.ExitStack() as stack:
        if report and page:
            page(stack.enter_context(atomic(report)))
        if output:
            write_tables(output, [table])
