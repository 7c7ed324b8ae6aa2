"""NONMEM's tables: runs of lines are cut at titles and repeated labels, and parsed by Arrow in a few threads."""

import codecs
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fastresid.errors import FastresidError, listing
from fastresid.io.files import list_files
from fastresid.io.fortran import read_fixed
from fastresid.io.sources import Source, is_path, open_source
from fastresid.io.stored import Stamp, Stored
from fastresid.io.values.columns import Role, require_column
from fastresid.io.values.numbers import FORTRAN_NUMBER, fortran_numbers
from fastresid.memory import pooled
from fastresid.threads import in_threads

TABLE = "TABLE NO."  # asked for as a column, it gives the number of titles before each row
MAX_LINE = 1 << 17  # bytes
_PIECE = 1 << 21  # bytes
_TITLE = TABLE.encode()
_FINAL = -1_000_000_000  # the ITERATION that marks the final estimates in an .ext file


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with Stored(path).stream() as stream:
            yield stream
    except (OSError, pa.ArrowException) as error:
        raise FastresidError(f"Cannot read {path}: {str(error).splitlines()[0][:300]}") from None


def _head(path: Path) -> list[bytes]:
    with _open(path) as stream:
        text = stream.read(3 * MAX_LINE).removeprefix(codecs.BOM_UTF8)
    return [line.strip() for line in text.split(b"\n", 20)[:20] if line.strip()]


def _fields(line: bytes) -> list[bytes]:
    """Commas separate too, except inside a label such as OMEGA(2,1)."""
    return [field.strip(b"\"'") for field in re.findall(rb"(?:\([0-9]+,[0-9]+\)|[^\s,])+", line)]


def _is_data(line: bytes) -> bool:
    return re.match(rb"[+-]?\.?[0-9]|NaN\b|\*", line) is not None


def _find(piece: bytes, line: bytes, start: int) -> int:
    """As `piece.find`, but skipping ahead to a letter that no number has: a search for one byte is far faster."""
    if (rare := re.search(rb"[^-+.,0-9E\s]", line)) is None:
        return piece.find(line, start)
    at = piece.find(rare[0], start)
    return at if at < 0 else piece.find(line, max(start, at - rare.start()))


def _without_blanks(text: bytes | memoryview) -> bytes:
    """Without empty lines, and without padding at either end of a line."""
    lines = pc.split_pattern(pa.array([bytes(text)]).view(pa.string()), "\n").flatten()
    lines = pc.ascii_trim_whitespace(lines)
    lines = lines.filter(pc.greater(pc.binary_length(lines), 0))
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
    return joined.view(pa.binary())[0].as_py() + (b"\n" if len(lines) else b"")


class _Run(NamedTuple):
    """Whole lines of numbers, from one table."""

    text: bytes | memoryview
    table: int


class NonmemSource(Source):
    """A table that NONMEM wrote. Every column is float64, whatever its role."""

    def __init__(self, path: Path, head: list[bytes], labels: Sequence[str] | None, encoding: str | None) -> None:
        self.path, self.description, self._stamp = path, str(path), Stamp(path)
        self.titled = bool(head) and head[0].startswith(_TITLE)
        head = head[1:] if self.titled else head
        self._label_line = head.pop(0) if head and not _is_data(head[0]) else b""
        if not head or not _is_data(head[0]):
            raise FastresidError(f"{path} has no rows of numbers under its labels. Check that the run finished.")
        if max(len(head[0]), len(self._label_line)) > MAX_LINE:
            raise self._too_long()
        cells = _fields(head[0])
        self._separator = "," if b"," in head[0] else "\t" if b"\t" in head[0] else " "
        try:
            self.labels = list(labels or (field.decode(encoding or "utf-8") for field in _fields(self._label_line)))
        except (UnicodeError, LookupError) as error:
            raise FastresidError(f"Cannot read the labels of {path}: {error}. Give its --encoding.") from None
        if len(self.labels) != len(cells):
            raise FastresidError(
                f"{path} has {len(cells)} columns and {len(self.labels) or 'no'} labels. "
                "Name each column in order, with --labels."
            )
        self.names = list(dict.fromkeys(self.labels))  # NONMEM appends DV, PRED, RES and WRES even if they are listed
        printed = zip(self.labels[::-1], map(FORTRAN_NUMBER.fullmatch, cells[::-1]), strict=True)
        self.digits = {name: len(match[1]) + 1 for name, match in printed if match}  # significant ones

    def _too_long(self) -> FastresidError:
        return FastresidError(f"{self.path} has a line of over {MAX_LINE:,} bytes. Check that it is a NONMEM table.")

    def _pieces(self) -> Iterator[list[_Run]]:
        table = 0
        with _open(self.path) as stream:
            rest = stream.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
            while (more := stream.read(_PIECE)) or rest.strip():
                if not more:
                    self._check_last(rest)
                piece = rest + (more or b"\n")
                end = piece.rfind(b"\n") + 1
                if len(rest := piece[end:]) > MAX_LINE:
                    raise self._too_long()
                runs, start, view = [], 0, memoryview(piece)
                ahead = {line: _find(piece, line, 0) for line in (_TITLE, self._label_line) if line}
                while found := [(at, line) for line, at in ahead.items() if 0 <= at < end]:
                    at, line = min(found)
                    runs.append(_Run(view[start : piece.rfind(b"\n", 0, at) + 1], table))
                    after = piece.index(b"\n", at) + 1
                    whole = piece[piece.rfind(b"\n", 0, at) + 1 : after].strip()
                    if not (whole.startswith(_TITLE) or whole == self._label_line):
                        raise self._misshapen(whole)
                    start, table = after, table + 1 if line == _TITLE else table
                    ahead = {line: _find(piece, line, start) if 0 <= at < start else at for line, at in ahead.items()}
                yield [run for run in (*runs, _Run(view[start:end], table)) if len(run.text)]

    def _check_last(self, line: bytes) -> None:
        """A last line without its line break may end in part of a number, which would read as another number."""
        last = (_fields(line) or [b""])[-1]
        if self.labels[-1] in self.digits and _is_data(line.strip()) and not FORTRAN_NUMBER.fullmatch(last):
            raise FastresidError(f"{self.path} stops in the middle of a line. Check that the run finished.")

    def _misshapen(self, line: bytes) -> FastresidError:
        shown = " ".join(line[:400].decode("ascii", "backslashreplace").split())[:80]
        return FastresidError(
            f"The line {shown!r} of {self.path} is not a row of {len(self.labels)} numbers under "
            f"{listing(self.labels, 6)}. Give a complete file with one kind of table."
        )

    def _parse(self, text: np.ndarray, columns: list[str], kind: pa.DataType) -> pa.Table:
        if kind == pa.float64():
            values = read_fixed(text, len(self.labels), [self.labels.index(name) for name in columns])
            if values is not None:
                return pa.table(list(values), columns)
        if self._separator == " ":  # the first space after each value becomes a comma; Arrow trims the others
            ends = (text[1:] == ord(" ")) & (text[:-1] > ord(" "))
            text[1:] += ends.view(np.uint8) * np.uint8(ord(",") - ord(" "))
        places = [str(self.labels.index(name)) for name in columns]
        read = csv.ReadOptions(
            use_threads=False, block_size=len(text) + 1, column_names=[str(k) for k in range(len(self.labels))]
        )
        parse = csv.ParseOptions(
            delimiter=self._separator.replace(" ", ","), quote_char=False, ignore_empty_lines=False
        )
        types = dict.fromkeys(places, kind)
        convert = csv.ConvertOptions(check_utf8=False, column_types=types, include_columns=places, null_values=[])
        return csv.read_csv(pa.py_buffer(text), read, parse, convert).rename_columns(columns)

    def _numbers(self, name: str, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        numbers, wrong = fortran_numbers(cells)
        if wrong is not None and wrong.any():
            shown = (
                cells.cast(pa.binary())[int(wrong.argmax())].as_py().strip()[:40].decode("ascii", "backslashreplace")
            )
            raise FastresidError(
                f"Column {name!r} of {self.path} holds {shown!r}, which is no number. "
                "Write the table again, with a wider FORMAT if the value overflowed."
            )
        return numbers

    def _table(self, runs: list[_Run], columns: list[str], *, tidied: bool = False) -> pa.Table:
        if not runs:
            return pa.table({name: pa.array([], pa.float64()) for name in (*columns, TABLE)})
        texts = [np.frombuffer(run.text, np.uint8) for run in runs]
        try:
            whole = np.concatenate(texts, out=pooled(sum(map(len, texts)), np.uint8))
            table = self._parse(whole, columns, pa.string() if tidied else pa.float64())
            sizes = [np.count_nonzero(text == ord("\n")) for text in texts] if len(runs) > 1 else [len(table)]
            numbers = pa.array(np.repeat([float(run.table) for run in runs], sizes))
            table = table.append_column(TABLE, numbers)
        except pa.ArrowInvalid:
            if not tidied:
                tidy = [_Run(text, run.table) for run in runs if (text := _without_blanks(run.text))]
                return self._table(tidy, columns, tidied=True)
            lines = b"".join(run.text for run in runs).split(b"\n")
            raise self._misshapen(next((x for x in lines if len(_fields(x)) != len(self.labels)), lines[0])) from None
        return pa.table({c: self._numbers(c, table[c]) for c in columns} | {TABLE: numbers}) if tidied else table

    def tables(self, wanted: Mapping[str, Role]) -> Iterator[pa.Table]:
        actual = {name: name if name == TABLE else require_column(name, self.names, self.path) for name in wanted}
        columns = [name for name in self.names if name in actual.values() and name != TABLE] or self.names[:1]
        for table in in_threads(lambda runs: self._table(runs, columns), self._pieces()):
            self._stamp.refuse_if_changed()
            yield pa.table({name: table[column] for name, column in actual.items()})


def open_table(data: Any, description: str, labels: Sequence[str] | None = None, encoding: str | None = None) -> Source:
    """As `open_source`, but a file with NONMEM's title or number format, or given `labels`, is read as NONMEM's."""
    if is_path(data) and len(files := list_files([data])) == 1:
        head = _head(files[0])
        rows = [_fields(line[:MAX_LINE]) for line in head[:2]]
        fortran = any(row and all(map(FORTRAN_NUMBER.fullmatch, row)) for row in rows)
        if labels or fortran or (head and head[0].startswith(_TITLE)):
            return NonmemSource(files[0], head, labels, encoding)
    elif labels:
        raise FastresidError(f"Labels name the columns of one NONMEM file, which {description} is not. Leave them out.")
    return open_source(data, description, encoding)


def final_estimates(path: Any) -> dict[str, float]:
    """The final estimates of the last estimation step in an .ext file."""
    source = open_table(path, "the estimates")
    if isinstance(source, NonmemSource) and source.has("ITERATION"):
        # Each estimation method has its own name for the last column, so the steps are read one at a time.
        with _open(source.path) as stream:
            last = stream.read().rsplit(_TITLE, 1)[-1]
        for cells in map(_fields, last.split(b"\n")):
            if cells[:1] == [b"%d" % _FINAL] and len(cells) == len(source.names):
                text = pa.chunked_array([pa.array(cells).view(pa.string())])
                return dict(zip(source.names, source._numbers("estimates", text).to_pylist(), strict=True))
    raise FastresidError(
        f"{source.description} has no ITERATION {_FINAL} in its last table. Give a finished run's .ext."
    )
