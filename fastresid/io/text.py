"""Delimited text files: cut into pieces between rows, and parsed by Arrow, one piece to a thread."""

import codecs
import contextlib
import functools
import re
from collections.abc import Generator, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fastresid.errors import FastresidError
from fastresid.io.dialect import BLANKS, LINES, UnclearHeader, sniff, squeezed
from fastresid.io.stored import Stored
from fastresid.io.values.columns import Role, UnreadableFile, is_number
from fastresid.io.values.numbers import AmbiguousNumber, plain_numbers, with_points
from fastresid.io.values.spelling import MISSING, NO_NUMBER, typed, without
from fastresid.io.values.twins import Spellings
from fastresid.threads import in_threads

PIECE = 1 << 21  # bytes
MAX_ROW = 1 << 24
_HEAD = 1 << 20  # bytes that are searched for the header
_MAX_THREADS = 32
_RAGGED = re.compile(r"Row #(\d+): Expected (\d+) columns, got (\d+): (.*)", re.DOTALL)


class _Damage(Exception):
    """Holds words for what is wrong with a row, and that row's position within its piece."""


def _whole_rows(data: bytes, delimiter: str) -> int:
    """The length of the complete rows that the data start with."""
    end = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1
    if b'"' not in data or np.count_nonzero(np.frombuffer(data, np.uint8, end) == ord('"')) % 2 == 0:
        return end
    # Either a quoted cell holds that line break, or a quote within a cell is only a character, as in 5" or \".
    inside = rb"[^\r\n%s]" % (rb" \t" if delimiter == BLANKS else delimiter.encode())
    quoted = rb'"(?:\\"|[^"]|"")*+"' if delimiter == BLANKS else rb'"(?:[^"]++|"")*+"'
    rows = re.match(rb'(?:(?:[^"\r\n]++|(?<=%s)"|%s)*+[\r\n])*+' % (inside, quoted), data)
    return rows.end() if rows else 0


class TextFile:
    """A delimited text file. `names` lists its columns."""

    def __init__(self, stored: Stored, encoding: str | None) -> None:
        self.path, self._stored, self._encoding = stored.path, stored, encoding or "utf-8"
        try:
            "a".encode(self._encoding)
        except (LookupError, ValueError):
            raise FastresidError(f"Unknown encoding {encoding!r}. Try cp1252, latin-1 or utf-16.") from None
        with self._open() as stream:
            head = stream.read(_HEAD)
            marked = head.startswith(codecs.BOM_UTF8)
            lines = head.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
            lines = (lines[:-1] if stream.read(1) else lines)[:LINES]  # if the file goes on, the last may be cut short
            if b"\0" in b"".join(lines):
                raise self._unreadable(
                    "it is not plain text. Save it as CSV or Parquet, or for UTF-16 add --encoding utf-16."
                )
            dialect = sniff(lines)
        if dialect is None:
            raise self._unreadable(f"there is no header in its first {LINES} lines or first megabyte.")
        self._dialect, self.names = dialect, dialect.names
        self._start = (len(codecs.BOM_UTF8) if marked else 0) + sum(map(len, lines[: dialect.header_lines]))

    def _unreadable(self, cause: str) -> UnreadableFile:
        return UnreadableFile(f"Cannot read {self.path}: {cause}")

    @contextlib.contextmanager
    def _open(self) -> Iterator[pa.NativeFile]:
        """The text as UTF-8 bytes."""
        try:
            with self._stored.stream() as stream:
                yield pa.transcoding_input_stream(stream, self._encoding, "utf-8")
        except UnicodeError:
            raise self._unreadable(
                f"it is not {self._encoding} text. Name its encoding with --encoding (in Python, encoding=), "
                "such as cp1252 for Excel on Windows, or utf-16."
            ) from None
        except UnclearHeader as error:
            raise self._unreadable(str(error)) from None

    def _pieces(self, stream: pa.NativeFile) -> Generator[bytes, None, None]:
        stream.read(self._start)
        rest = b""
        while len(data := rest + stream.read(max(PIECE, len(rest)))) > len(rest):
            end = _whole_rows(data, self._dialect.delimiter)
            rest = data[end:]
            if len(rest) > MAX_ROW:
                raise self._unreadable(f"a row is longer than {MAX_ROW >> 20} MB. Look for a quote that is not closed.")
            if end:
                yield data[:end]
        if _whole_rows(rest + b"\n", self._dialect.delimiter) <= len(rest):
            raise self._unreadable(
                f"a quote is never closed, from {rest[:60].decode(errors='replace')!r}. Is it cut short?"
            )
        yield rest

    def _parse(self, data: bytes, types: Mapping[str, pa.DataType], mark: str) -> pa.Table:
        places = {name: str(self.names.index(name)) for name in types}
        table = csv.read_csv(
            pa.BufferReader(data or b"\n"),
            csv.ReadOptions(
                column_names=list(map(str, range(len(self.names)))), use_threads=False, block_size=len(data) + 1
            ),
            csv.ParseOptions(delimiter=self._dialect.delimiter, newlines_in_values=b'"' in data),
            csv.ConvertOptions(
                include_columns=list(places.values()),
                column_types={places[name]: kind for name, kind in types.items()},
                null_values=MISSING,
                strings_can_be_null=True,
                quoted_strings_can_be_null=not self._dialect.quotes_mark_text,
                decimal_point=mark,
            ),
        )
        return table.rename_columns(list(types))

    def _cells(self, data: bytes, types: Mapping[str, pa.DataType], mark: str) -> pa.Table:
        """As `types` if the piece is clean. Otherwise without its empty rows, and as text."""
        with contextlib.suppress(pa.ArrowInvalid):
            table = self._parse(data, types, mark)
            if not any(column.null_count == 0 for column in table.columns) and _has_empty_row(table):
                tidy = self._without_empty_rows(data)
                table = table if len(tidy) == len(data) else self._parse(tidy, types, mark)
            return table
        try:
            return self._parse(self._without_empty_rows(data), dict.fromkeys(types, pa.string()), mark)
        except pa.ArrowInvalid as error:
            if not (ragged := _RAGGED.search(str(error))):
                data.decode()  # tells whether the encoding is the cause
                raise
            row, expected, found, text = ragged.groups()
            raise _Damage(
                f"has {found} cells, but the header has {expected}: {text[:80]!r}. "
                "Correct or delete that line, or check that the file was not cut short.",
                int(row) - 1,
            ) from None

    def _without_empty_rows(self, data: bytes) -> bytes:
        empty = rf'(^|[\r\n])([ \t{self._dialect.delimiter}]|"")+([\r\n]|$)'
        text = pa.array([data], pa.large_binary())
        for _ in range(2):  # a match takes the line break that the next would start with
            text = pc.replace_substring_regex(text, empty, "\\1\n")
        return bytes(text[0].as_py())

    def _table(
        self, data: bytes, wanted: Mapping[str, Role], as_text: set[str], spellings: Mapping[str, Spellings]
    ) -> tuple[pa.Table, dict[str, pa.Array]]:
        """A piece, and the distinct spellings of its numbers in the columns that `spellings` still asks about."""
        dialect = self._dialect
        if b"\0" in data:
            raise self._unreadable("it holds NUL bytes, so it is damaged. Write it again.")
        data = squeezed(data) if dialect.delimiter == BLANKS else data
        marks = [dialect.marks[self.names.index(name)] for name, role in wanted.items() if not role.is_label]
        proven = max(".,", key=marks.count) if any(marks) else None
        usual = "," if dialect.delimiter == ";" else "."
        mark = proven or usual
        numbers = {name for name, role in wanted.items() if role == Role.NUMBER} - as_text
        table = self._cells(data, {c: pa.float64() if c in numbers else pa.string() for c in wanted}, mark)
        padded = b" " in data or (dialect.delimiter != "\t" and b"\t" in data)
        columns, distinct = {}, {}
        for name, role in wanted.items():
            column = table[name]
            if column.type == pa.string():
                if role == Role.NUMBER or (padded and not dialect.quotes_mark_text):
                    column = without(pc.ascii_trim_whitespace(column), NO_NUMBER if role == Role.NUMBER else MISSING)
                elif dialect.quotes_mark_text and pc.min(pc.binary_length(column)).as_py() == 0:
                    column = without(column, [""])
                if role == Role.NUMBER or (not role.is_label and mark == ","):
                    column = self._plain_numbers(name, column, proven, usual)
                elif mark == ",":
                    column = with_points(column)
                text, column = column, column if name in as_text else typed(column, role)
                if name in spellings and not spellings[name].settled and is_number(column.type):
                    distinct[name] = pc.unique(text)
            columns[name] = column
        return pa.table(columns), distinct

    def _plain_numbers(self, name: str, text: pa.ChunkedArray, proven: str | None, usual: str) -> pa.ChunkedArray:
        try:
            return plain_numbers(text, proven, usual)
        except AmbiguousNumber as cell:
            raise self._unreadable(
                f"column {name!r} has {str(cell)!r}, which could hold a decimal mark or a thousands separator. "
                "Save it with one decimal mark throughout, and no thousands separators."
            ) from None

    def tables(
        self, wanted: Mapping[str, Role], as_text: set[str], spellings: Mapping[str, Spellings]
    ) -> Iterator[pa.Table]:
        """The wanted columns in pieces, at least one, each typed by itself. Those in `as_text` stay text."""
        work, rows = functools.partial(self._table, wanted=wanted, as_text=as_text, spellings=spellings), 0
        with self._open() as stream:
            try:
                for table, distinct in in_threads(work, self._pieces(stream), min(pa.cpu_count(), _MAX_THREADS)):
                    for name, cells in distinct.items():
                        spellings[name].add(cells)
                    rows += len(table)
                    yield table
            except _Damage as damage:
                words, row = damage.args
                raise self._unreadable(f"row {rows + row} (counting from 0) {words}") from None


def _has_empty_row(table: pa.Table) -> bool:
    return bool(pc.any(functools.reduce(pc.and_, (column.is_null() for column in table.columns))).as_py())
