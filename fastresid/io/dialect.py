"""Works out, from the first lines of a text file, what separates its cells and which line is the header."""

import collections
import contextlib
import csv
from typing import NamedTuple

import numpy as np

from fastresid.io.values.numbers import looks_like_number, proven_mark
from fastresid.io.values.spelling import NO_NUMBER

LINES = 100  # how many are looked at
BLANKS = " "  # as a delimiter, any run of spaces and tabs
_DELIMITERS = ("\t", ";", "|", ",", BLANKS)  # a tie goes to the one least likely inside a cell


class Dialect(NamedTuple):
    delimiter: str
    names: list[str]
    header_lines: int  # the header and whatever is above it
    quotes_mark_text: bool  # as R writes: "NA" in quotes is then a label, and padding in quotes is meant
    marks: list[str | None]  # the decimal mark that each column's first cells prove


class UnclearHeader(Exception):
    pass


def squeezed(data: bytes) -> bytes:
    """Whitespace-separated lines with exactly one space between cells."""
    codes = np.frombuffer(b"\n" + data.replace(b'\\"', b'""') + b"\n", np.uint8)  # write.table escapes quotes
    blank, end = (codes == ord(" ")) | (codes == ord("\t")), (codes == ord("\n")) | (codes == ord("\r"))
    if b'"' in data:
        blank &= ~np.logical_xor.accumulate(codes == ord('"'))
    keep = ~(blank & np.roll(blank | end, 1))
    codes, blank, end = codes[keep], blank[keep], end[keep]
    codes[blank] = ord(" ")
    return codes[~(blank & np.roll(end, -1))][1:-1].tobytes()


class _Row(NamedTuple):
    cells: list[str]
    end: int  # lines up to and including its last
    numbers: set[int]  # places that hold a number
    words: set[int]  # and those that hold anything else


class _Rank(NamedTuple):
    """How well a delimiter suits the lines. Earlier fields count first."""

    convincing: bool
    named_numbers: int
    several_columns: bool


class _Reading(NamedTuple):
    """The lines as one delimiter would have them."""

    delimiter: str
    header: _Row
    body: list[_Row]
    width: int

    def rank(self) -> _Rank:
        """The right delimiter puts the most numbers under names."""
        short = self.width - len(self.header.cells)
        named = {place + shift for place in self.header.words for shift in {0, max(short, 0)}}
        score = sum(len(row.numbers & named) for row in self.body)
        # Spaces inside cells can mimic columns, so blanks count only if no other delimiter fits.
        convincing = score > 0 and self.delimiter != BLANKS and self.width > 1 + abs(short)
        return _Rank(convincing, named_numbers=score, several_columns=self.width > 1)


def _rows(lines: list[bytes], delimiter: str) -> list[_Row]:
    texts = ((squeezed(line) if delimiter == BLANKS else line).decode() for line in lines)
    reader, rows = csv.reader(texts, delimiter=delimiter, skipinitialspace=True), []
    for found in reader:
        cells = [cell.strip() for cell in found]
        if any(cells):
            numbers = {k for k, cell in enumerate(cells) if looks_like_number(cell)}
            words = {k for k, cell in enumerate(cells) if cell not in NO_NUMBER} - numbers
            rows.append(_Row(cells, reader.line_num, numbers, words))
    return rows


def _reading(rows: list[_Row], delimiter: str) -> _Reading:
    data = [row for row in rows if row.numbers] or rows
    widths = collections.Counter(len(row.cells) for row in data)
    width = max(widths, key=lambda n: (widths[n], n))

    first = next(row for row in data if len(row.cells) == width)

    def fits(row: _Row) -> bool:
        return abs(len(row.cells) - width) <= 1 and len(row.words) > len(data[-1].words)

    # Names are words, and a title has fewer cells or fewer words. Of equals, the first is taken.
    header = max(rows, key=lambda row: (fits(row), min(len(row.words), width), not row.cells[0].startswith("#")))
    if delimiter == BLANKS:  # any title is then a row of words, so take the last above the numbers
        header = next((row for row in reversed(rows) if row.end < first.end and fits(row) and not row.numbers), header)
    body = [row for row in rows if row.end > header.end and len(row.cells) == width]
    return _Reading(delimiter, header, body, width if body else len(header.cells))


def _names(reading: _Reading, *, quoted: bool) -> list[str]:
    names, body = reading.header.cells, reading.body
    if len(names) == reading.width + 1 and not names[-1]:  # a delimiter ends the header alone
        return names[:-1]
    if len(names) != reading.width - 1:
        return names
    row_names = len({row.cells[0] for row in body}) == len(body)
    trailing = not any(row.cells[-1] for row in body)
    if trailing and not (row_names and quoted):
        return [*names, ""]
    # One column with decimal commas looks like row names and a column.
    if row_names and not trailing and (quoted or reading.width > 2 or reading.delimiter != ","):
        return ["", *names]
    raise UnclearHeader(
        f"its header has {len(names)} names but its rows have {reading.width} cells, and it is unclear which column "
        "has no name. Name every column, and quote any cell that holds the delimiter."
    )


def _is_comment(row: _Row) -> bool:
    return row.cells[0].startswith("#") and 0 in row.words


def _is_preamble(above: list[_Row], table: _Reading) -> bool:
    """Whether the pairs among these rows are keys with values. Under a header, most values would be numbers."""
    pairs = [row for row in above if len(row.cells) == 2 and not _is_comment(row)]
    keys = {row.cells[0] for row in pairs if 0 in row.words}
    if table.width <= 2 or not pairs or len(keys) < len(pairs):
        return False
    names = {name.casefold() for name in table.header.cells}
    words = sum(1 in row.words for row in pairs)
    # One pair of words above numbers is just what a header looks like.
    return words > 1 and 2 * words >= len(pairs) and pairs[0].cells[1].casefold() not in names


def _is_record(row: _Row, earlier: list[_Row], delimiter: str, table: _Reading, *, preamble: bool) -> bool:
    """Whether a row above the table's header looks like data, and not like a title."""
    names = {name.casefold() for name in table.header.cells}
    for other in earlier:
        words = [other.cells[k].lstrip("# ").casefold() for k in other.words]
        if len(words) > 1 and 2 * sum(word in names for word in words) > len(words):  # an earlier header
            return True
    if delimiter != table.delimiter or not row.numbers or (preamble and len(row.cells) == 2):
        return False
    if not row.words or (len(row.numbers) > 1 and delimiter != BLANKS):
        return True
    headers = [other for other in earlier if len(other.words) > 1 and not other.numbers and not _is_comment(other)]
    return any(len(other.cells) == len(row.cells) for other in headers) or any(
        (other.numbers, other.words) == (row.numbers, row.words) and all(other.cells) for other in table.body
    )


def _refuse_records_above(table: _Reading, parsed: dict[str, list[_Row]]) -> None:
    """What is above the header is skipped, so it must hold no data, under this delimiter or another."""
    for delimiter, rows in parsed.items():
        above = [row for row in rows if row.end < table.header.end]
        preamble = _is_preamble(above, table)
        for k, row in enumerate(above):
            if not _is_comment(row) and _is_record(row, above[:k], delimiter, table, preamble=preamble):
                raise UnclearHeader(
                    f"line {table.header.end} looks like its header, but line {row.end} above it looks like data. "
                    "Give each table a file of its own, or delete the lines above the header."
                )


def sniff(lines: list[bytes]) -> Dialect | None:
    """None if the lines hold no table."""
    parsed, head = {}, b"".join(lines)
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):  # under the wrong delimiter, a wide row is one enormous cell
            if (delimiter == "," or delimiter.encode() in head) and (rows := _rows(lines, delimiter)):
                parsed[delimiter] = rows
    if not parsed:
        return None
    best = max((_reading(rows, delimiter) for delimiter, rows in parsed.items()), key=_Reading.rank)
    _refuse_records_above(best, parsed)
    quoted = lines[best.header.end - 1].rstrip().endswith(b'"')
    bare = any(lines[row.end - 1].count(b'"') < 2 * sum(map(bool, row.cells)) for row in best.body)
    names = _names(best, quoted=quoted)
    marks = [proven_mark(row.cells[k] for row in best.body if k < len(row.cells)) for k in range(len(names))]
    return Dialect(best.delimiter, names, header_lines=best.header.end, quotes_mark_text=quoted and bare, marks=marks)
