"""Tables from files or from memory, read by column and in pieces."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fastresid.errors import FastresidError
from fastresid.io.files import ParquetFile, Reader, list_files, open_file, partitions, refuse_copies
from fastresid.io.results import refuse_stray_results
from fastresid.io.stored import Stamp
from fastresid.io.text import TextFile
from fastresid.io.values.columns import (
    Reread,
    Role,
    UnreadableFile,
    decoded,
    find_column,
    is_number,
    plain,
    require_column,
)
from fastresid.io.values.factors import Order, is_ordered, named_intervals
from fastresid.io.values.joining import Joined
from fastresid.io.values.spelling import typed
from fastresid.io.values.twins import Signs, Spellings, refuse_lost_zeros, refuse_twins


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

    def distinct(self, name: str) -> list[pa.Array]:
        """The labels that occur in each piece of a column, as they are stored. It may be called during a reading."""
        return [_distinct(table[name]) for table in self.tables({name: Role.LABEL})]

    def count_rows(self) -> int | None:
        """How many rows there are, if that is known without reading them."""
        return None

    def locate(self, row: int) -> str:
        """Words for a row that has been read."""
        return f"row {row} (counting from 0)"


def _distinct(column: pa.ChunkedArray) -> pa.Array:
    found = decoded(pc.unique(column))
    return found.filter(pc.invert(found.is_null(nan_is_null=True)))


def _with_arrow_categories(values: Any) -> Any:
    """A pandas categorical whose categories Arrow has no plain type for, such as 0, 1 and "3+", with text for them."""
    categories = getattr(getattr(values, "dtype", None), "categories", None)
    if getattr(categories, "inferred_type", "") in ("interval", "period", "mixed", "mixed-integer"):
        return getattr(values, "array", values).rename_categories(str)
    return values


class MemorySource(Source):
    def __init__(self, data: Any, description: str) -> None:
        self.description = description
        if hasattr(data, "columns") and hasattr(data, "iloc"):  # pandas: convert only the columns that are needed
            levels = {name: data.index.get_level_values(name) for name in data.index.names if name is not None}
            pairs = [(name, data.iloc[:, k]) for k, name in enumerate(data.columns)]
            pairs += [(name, values) for name, values in levels.items() if name not in data.columns]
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
                return named_intervals(
                    plain(values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values]))
                )
            if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "iloc"):
                return plain(pa.chunked_array(values))
            if hasattr(values, "__array_namespace__") and not hasattr(values, "flags"):  # a JAX array
                values = values.__array__()
            floats = getattr(getattr(values, "dtype", None), "kind", "") == "f"  # NaN needs no validity bitmap
            array = pa.array(_with_arrow_categories(values), from_pandas=not floats)
            return plain(array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array]))
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise FastresidError(
                f"Column {name!r} of {self.description} must hold values of one type: {error}"
            ) from None

    def distinct(self, name: str) -> list[pa.Array]:
        return [_distinct(self._column(name))]

    def tables(self, wanted: Mapping[str, Role]) -> Iterator[pa.Table]:
        columns = {name: self._column(name) for name in wanted}
        if len({len(column) for column in columns.values()}) > 1:
            sizes = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
            raise FastresidError(f"The columns of {self.description} must be equally long, but {sizes}.")
        for name, role in wanted.items():
            if role.is_label and Signs().seen_in(columns[name]):
                refuse_twins(name, self.distinct(name), self.description)
            if role.keeps_order and is_ordered(columns[name].type) and columns[name].num_chunks > 1:
                order = Order(name)
                order.admit(columns[name], self.description)
                columns[name] = columns[name] if order.levels is None else order.impose(columns[name])
        yield pa.table(columns)


class FileSource(Source):
    """With `gaps`, a column that only some files have is null in the others."""

    def __init__(self, paths: list[Path], encoding: str | None = None, *, gaps: bool = False) -> None:
        self.paths, self._encoding, self._gaps = paths, encoding, gaps
        self.description = str(paths[0])
        self._readers: dict[Path, Reader] = {}
        self._stamps: dict[Path, Stamp] = {}
        self._joined: dict[tuple[str, Role], Joined] = {}
        self._distinct: dict[tuple[str, Path], list[pa.Array]] = {}
        self._without_twins: set[str] = set()
        self._starts: dict[Path, int] = {}
        self.names = self._names(paths[0])
        for path in paths[1:] if gaps else ():
            self.names += [name for name in self._names(path) if not self.has(name)]

    def _names(self, path: Path) -> list[str]:
        own = self._reader(path).names
        return own + [key for key in partitions(path) if key not in own]

    @contextlib.contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        """A change to the file is the likely cause of any other fault in it, so it is named first."""
        stamp = self._stamps.setdefault(path, Stamp(path))
        stamp.refuse_if_changed()
        try:
            yield
        except (OSError, pa.ArrowException, FastresidError) as error:
            stamp.refuse_if_changed()
            if isinstance(error, FastresidError):
                raise
            cause = getattr(error, "strerror", None) or str(error).splitlines()[0][:300]
            remedy = ". It is damaged: copy or write it again." if "CRC" in cause else ""
            raise UnreadableFile(f"Cannot read {path}: {cause}{remedy}") from None
        stamp.refuse_if_changed()

    def _reader(self, path: Path) -> Reader:
        if path not in self._readers:
            with self._reading(path):
                self._readers[path] = open_file(path, self._encoding)
        return self._readers[path]

    def refuse_stray_results(self, *, as_records: bool) -> None:
        if len(self.paths) > 1:
            refuse_stray_results({path: self._reader(path).names for path in self.paths}, as_records=as_records)

    def _file_pieces(
        self, path: Path, wanted: Mapping[str, Role], as_text: set[str], spellings: Mapping[str, Spellings]
    ) -> Iterator[dict[str, pa.ChunkedArray]]:
        """Each piece's columns, in types of their own, with the columns that the file's folders give."""
        reader, folders, present = self._reader(path), partitions(path), self._names(path)
        if self._gaps:
            absent = [name for name in wanted if self.has(name) and find_column(name, present, path) is None]
            folders, present = folders | dict.fromkeys(absent), present + absent
        actual = {name: require_column(name, present, path) for name in wanted}
        roles = {actual[name]: wanted[name] for name in sorted(wanted, key=wanted.__getitem__)}
        inside = {c: role for c, role in roles.items() if c in reader.names} or {reader.names[0]: Role.LABEL}
        as_text, spellings = {actual[name] for name in as_text}, {actual[c]: s for c, s in spellings.items()}
        constants = {}
        for c in roles.keys() - inside.keys():
            text = pa.chunked_array([[folders[c]]], pa.string())
            constants[c] = text if c in as_text else typed(text, roles[c])
            if c in spellings and is_number(constants[c].type):
                spellings[c].add(text.chunk(0))

        def column(table: pa.Table, name: str) -> pa.ChunkedArray:
            c = actual[name]
            if c in constants:
                return pa.chunked_array([pa.repeat(constants[c][0], len(table))])
            values = named_intervals(plain(table[c]), table.field(c).metadata)
            return values if wanted[name].keeps_order and is_ordered(values.type) else decoded(values)

        with self._reading(path):
            tables = (
                reader.tables(inside, as_text, spellings) if isinstance(reader, TextFile) else reader.tables(inside)
            )
            for table in tables:
                self._stamps[path].refuse_if_changed()
                yield {name: column(table, name) for name in wanted}

    def distinct(self, name: str) -> list[pa.Array]:
        return [labels for path in self.paths for labels in self._distinct_in(path, name)]

    def _distinct_in(self, path: Path, name: str) -> list[pa.Array]:
        if (name, path) not in self._distinct:
            pieces = self._file_pieces(path, {name: Role.LABEL}, {name}, {})
            self._distinct[name, path] = [_distinct(piece[name]) for piece in pieces]
        return self._distinct[name, path]

    def _refuse_twins(self, name: str, where: str) -> None:
        if len(self.paths) > 1:
            where += " and the other files"
            files = [(self._distinct_in(p, name), not isinstance(self._reader(p), TextFile)) for p in self.paths]
            refuse_lost_zeros(name, files, where)
        refuse_twins(name, self.distinct(name), where)

    def _join(self, path: Path, piece: Mapping[str, pa.ChunkedArray], joined: Mapping[str, Joined]) -> pa.Table:
        """The piece in the types of the whole source. May raise Reread."""
        stored, where = not isinstance(self._reader(path), TextFile), str(path)
        widened = [joined[name].admit(values, where) for name, values in piece.items()]
        # If the column is text but this piece was parsed as floats or booleans, its spelling is lost: 1.50 is now 1.5.
        respelt = not stored and any(
            joined[name].as_text and joined[name].role != Role.NUMBER and values.type in (pa.float64(), pa.bool_())
            for name, values in piece.items()
        )
        if any(widened) or respelt:
            raise Reread
        table = pa.table({name: joined[name].cast(values, where) for name, values in piece.items()})
        for name, values in piece.items():
            if name not in self._without_twins and joined[name].may_hold_twins(
                values, stored=stored, several_files=len(self.paths) > 1
            ):
                self._refuse_twins(name, where)
                self._without_twins.add(name)
        return table

    def tables(self, wanted: Mapping[str, Role]) -> Iterator[pa.Table]:
        joined = {name: self._joined.setdefault((name, role), Joined(name, role)) for name, role in wanted.items()}
        spellings = {name: column.spellings for name, column in joined.items() if column.role == Role.COPY}
        rows, last = 0, None
        for path in self.paths:
            self._starts[path] = rows
            as_text = {name for name, column in joined.items() if column.as_text}
            for piece in self._file_pieces(path, wanted, as_text, spellings):
                if len(last := pa.table(piece)):
                    rows += len(last)
                    yield self._join(path, piece, joined)
        if not rows:
            yield last

    def count_rows(self) -> int | None:
        readers = [self._reader(path) for path in self.paths]
        return sum(reader.rows for reader in readers if isinstance(reader, ParquetFile)) or None

    def locate(self, row: int) -> str:
        path, start = [(path, start) for path, start in self._starts.items() if start <= row][-1]
        return f"{super().locate(row - start)} of {path}"


def is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def open_source(
    data: Any,
    description: str = "the records",
    encoding: str | None = None,
    *,
    gaps: bool = False,
    as_records: bool = False,
) -> Source:
    """A file, folder or glob (or a list of them), a dict of arrays, or anything with the Arrow stream interface.

    Several results of one command are read as one table, but not `as_records` of a model, unless they are simulations.
    """
    if isinstance(data, Source):
        return data
    places = [data] if is_path(data) else data
    if isinstance(places, list | tuple) and places and all(map(is_path, places)):
        source = FileSource(list_files(places), encoding, gaps=gaps)
        source.refuse_stray_results(as_records=as_records)
        refuse_copies(source.paths)
        return source
    return MemorySource(data, description)
