"""Tables from files or from memory, read by column and in pieces."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastresid.errors import FastresidError
from fastresid.io.columns import (
    Reread,
    Role,
    UnreadableFile,
    common_type,
    decoded,
    find_column,
    is_text,
    plain,
    require_column,
)
from fastresid.io.files import ParquetFile, Reader, list_files, open_file, partitions
from fastresid.io.spelling import typed


class Source:
    """A table that can be read more than once. Columns come back under the names they were asked for."""

    description: str
    names: list[str]

    def has(self, name: str) -> bool:
        return find_column(name, self.names, self.description) is not None

    def tables(self, wanted: Mapping[str, Role]) -> Iterator[pa.Table]:
        """Consecutive pieces with one schema, at least one. May raise Reread."""
        raise NotImplementedError

    def read(self, wanted: Mapping[str, Role]) -> pa.Table:
        while True:
            with contextlib.suppress(Reread):
                return pa.concat_tables(self.tables(wanted))

    def count_rows(self) -> int | None:
        """How many rows there are, if that is known without reading them."""
        return None

    def locate(self, row: int) -> str:
        """Words for a row that has been read."""
        return f"row {row} (counting from 0)"


class MemorySource(Source):
    def __init__(self, data: Any, description: str) -> None:
        self.description = description
        if hasattr(data, "columns") and hasattr(data, "iloc"):  # pandas: convert only the columns that are needed
            levels = {name: data.index.get_level_values(name) for name in data.index.names if name is not None}
            pairs = [(name, data.iloc[:, k]) for k, name in enumerate(data.columns)]
            pairs += [pair for pair in levels.items() if pair[0] not in data.columns]
        elif isinstance(data, Mapping):
            pairs = list(data.items())
        elif hasattr(data, "__arrow_c_stream__"):
            try:
                table = data if isinstance(data, pa.Table) else pa.RecordBatchReader.from_stream(data).read_all()
            except pa.ArrowException as error:
                raise FastresidError(f"Cannot read {description} as a table: {error}") from None
            pairs = list(zip(table.column_names, table.columns, strict=True))
        else:
            raise FastresidError(
                f"Cannot read {description} from a {type(data).__name__}. "
                "Give a file, folder or glob, a dict of arrays, or a data frame."
            )
        self.names, self._columns = [str(name) for name, _ in pairs], [column for _, column in pairs]

    def _column(self, name: str) -> pa.ChunkedArray:
        values = self._columns[self.names.index(require_column(name, self.names, self.description))]
        try:
            if isinstance(values, pa.Array | pa.ChunkedArray):
                return plain(values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values]))
            if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "iloc"):
                return plain(pa.chunked_array(values))
            if hasattr(values, "__array_namespace__") and not hasattr(values, "flags"):  # a JAX array
                values = values.__array__()
            floats = getattr(getattr(values, "dtype", None), "kind", "") == "f"  # NaN needs no validity bitmap
            array = pa.array(values, from_pandas=not floats)
            return plain(array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array]))
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise FastresidError(
                f"Column {name!r} of {self.description} must hold values of one type: {error}"
            ) from None

    def tables(self, wanted: Mapping[str, Role]) -> Iterator[pa.Table]:
        columns = {name: self._column(name) for name in wanted}
        if len({len(column) for column in columns.values()}) > 1:
            sizes = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
            raise FastresidError(f"The columns of {self.description} must be equally long, but {sizes}.")
        yield pa.table(columns)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0][:300]
        raise UnreadableFile(f"Cannot read {path}: {cause}") from None


class FileSource(Source):
    """With `gaps`, a column that only some files have is null in the others."""

    def __init__(self, paths: list[Path], encoding: str | None = None, gaps: bool = False) -> None:
        self.paths, self._encoding, self._gaps = paths, encoding, gaps
        self.description = str(paths[0])
        self._readers: dict[Path, Reader] = {}
        self._types: dict[str, pa.DataType] = {}
        self._starts: dict[Path, int] = {}
        self.names = self._names(paths[0])
        for path in paths[1:] if gaps else ():
            self.names += [name for name in self._names(path) if not self.has(name)]

    def _names(self, path: Path) -> list[str]:
        own = self._reader(path).names
        return own + [key for key in partitions(path) if key not in own]

    def _reader(self, path: Path) -> Reader:
        if path not in self._readers:
            with _reading(path):
                self._readers[path] = open_file(path, self._encoding)
        return self._readers[path]

    def _file_tables(self, path: Path, wanted: Mapping[str, Role]) -> Iterator[dict[str, pa.ChunkedArray]]:
        reader, folders, present = self._reader(path), partitions(path), self._names(path)
        if self._gaps:
            absent = [name for name in wanted if self.has(name) and find_column(name, present, path) is None]
            folders, present = folders | dict.fromkeys(absent), present + absent
        actual = {name: require_column(name, present, path) for name in wanted}
        roles = {actual[name]: wanted[name] for name in sorted(wanted, key=wanted.__getitem__)}
        inside = {c: role for c, role in roles.items() if c in reader.names} or {reader.names[0]: Role.LABEL}
        as_text = {actual[name] for name in wanted if is_text(self._types.get(name, pa.null()))}
        constants = {c: pa.chunked_array([[folders[c]]], pa.string()) for c in roles if c not in inside}
        constants = {c: text if c in as_text else typed(text, roles[c]) for c, text in constants.items()}
        with _reading(path):
            for table in reader.tables(inside, as_text):
                yield {
                    name: decoded(plain(table[c])) if c in inside else pa.repeat(constants[c][0], len(table))
                    for name, c in actual.items()
                }

    def tables(self, wanted: Mapping[str, Role]) -> Iterator[pa.Table]:
        rows, last = 0, None
        for path in self.paths:
            self._starts[path] = rows
            for columns in self._file_tables(path, wanted):
                last = pa.table(columns)
                if not len(last):
                    continue
                before = self._types
                self._types = before | {c: common_type(before.get(c, v.type), v.type) for c, v in columns.items()}
                if any(c in before and self._types[c] != before[c] for c in wanted):
                    raise Reread
                rows += len(last)
                with _reading(path):
                    last = pa.table({c: values.cast(self._types[c]) for c, values in columns.items()})
                yield last
        if not rows:
            yield last

    def count_rows(self) -> int | None:
        readers = [self._reader(path) for path in self.paths]
        return sum(reader.rows for reader in readers if isinstance(reader, ParquetFile)) or None

    def locate(self, row: int) -> str:
        path, start = [pair for pair in self._starts.items() if pair[1] <= row][-1]
        return f"{super().locate(row - start)} of {path}"


def is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def open_source(data: Any, description: str = "the records", encoding: str | None = None, gaps: bool = False) -> Source:
    """A file, folder or glob (or a list of them), a dict of arrays, or anything with the Arrow stream interface."""
    if isinstance(data, Source):
        return data
    places = [data] if is_path(data) else data
    if isinstance(places, list | tuple) and places and all(map(is_path, places)):
        return FileSource(list_files(places), encoding, gaps)
    return MemorySource(data, description)
