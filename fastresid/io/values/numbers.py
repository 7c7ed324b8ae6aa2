"""The one place that says which text is a number, and which number it is.

`as_numbers` reads any column. A text file's cells first go through `plain_numbers`, which deals with decimal commas and
thousands separators, and those of a NONMEM table go through `fortran_numbers`.
"""

import contextlib
import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.io.values.columns import any_true, decoded, is_number, is_text
from fastresid.io.values.partition import flat
from fastresid.memory import pooled

_NUMBER = r"(?i)^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)$"
_NUMBER_WITH_ANY_MARKS = re.compile(r"[+-]?([.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)?|inf)|true|false", re.IGNORECASE)
# As in -1.2345E+02. The group holds the digits after the point.
FORTRAN_NUMBER = re.compile(rb"[+-]?[0-9]?\.([0-9]+)(?:[ED][+-][0-9]{2}|[+-][0-9]{3})")
_FORTRAN_MISSING = ["", ".", "NA"]
_OTHER = {".": ",", ",": "."}  # for each decimal mark, the one between thousands


def looks_like_number(cell: str) -> bool:
    """Whether a cell is likely a number and not a column's name, while the file's decimal mark is still unknown."""
    return _NUMBER_WITH_ANY_MARKS.fullmatch(cell) is not None


def _parsed(text: pa.ChunkedArray) -> tuple[pa.ChunkedArray, np.ndarray]:
    """float64 with null for a cell that is missing or no number, and which cells are no number."""
    good = pc.match_substring_regex(text, _NUMBER)
    return pc.if_else(good, text, None).cast(pa.float64()), pc.invert(good).fill_null(False).to_numpy()


def as_numbers(column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray | None]:
    """float64 with NaN for a missing value, and which cells are no number at all (None if the type rules that out).

    Text may be padded, and may spell 1 and 0 as true and false.
    """
    column = decoded(column)
    kind = column.type
    if is_number(kind) and not column.null_count:
        if pa.types.is_float64(kind) and column.num_chunks == 1:
            return column.chunk(0).to_numpy(), None
        out = pooled(len(column))
        np.concatenate([out[:0], *(chunk.to_numpy() for chunk in column.chunks)], out=out)
        return out, None
    wrong = None
    if is_text(kind):
        text = pc.utf8_lower(pc.utf8_trim_whitespace(column))
        text = pc.if_else(pc.equal(text, "true"), "1", pc.if_else(pc.equal(text, "false"), "0", text.cast(pa.string())))
        column, wrong = _parsed(text)
    elif not (is_number(kind) or pa.types.is_boolean(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind)):
        return np.full(len(column), np.nan), column.is_valid().to_numpy()
    return flat(column.cast(pa.float64(), safe=False)).to_numpy(zero_copy_only=False), wrong


def fortran_numbers(text: pa.ChunkedArray) -> tuple[pa.ChunkedArray, np.ndarray | None]:
    """As `as_numbers`, with null for a missing value, for text that Fortran wrote. It need not be valid UTF-8."""
    text = pc.ascii_trim_whitespace(text)
    with contextlib.suppress(pa.ArrowInvalid):
        return text.cast(pa.float64()), None
    # Fortran drops the E to make room for a third digit of the exponent, and may write D for it.
    text = pc.replace_substring_regex(text, r"([0-9.])[dD]?([+-][0-9]+)$", r"\1E\2")
    return _parsed(pc.if_else(pc.is_in(text, pa.array(_FORTRAN_MISSING)), None, text))


def _decimal(mark: str) -> str:
    return rf"^[+-]?([0-9]+[{mark}][0-9]*|[{mark}][0-9]+)([eE][+-]?[0-9]+)?$"


def _grouped(mark: str) -> str:
    """A number with this decimal mark, and the other between its thousands."""
    return rf"^[+-]?[1-9][0-9]{{0,2}}([{_OTHER[mark]}][0-9]{{3}})+([{mark}][0-9]*)?$"


def _proof(mark: str) -> str:
    """A number whose decimal mark cannot be a thousands separator."""
    whole = rf"0?[{mark}][0-9]+|[0-9]{{4,}}[{mark}][0-9]+|[0-9]+[{mark}]([0-9]{{1,2}}|[0-9]{{4,}})"
    return rf"^[+-]?({whole}|[0-9]+[{mark}][0-9]+[eE][+-]?[0-9]+|[0-9]+([{_OTHER[mark]}][0-9]{{3}})+[{mark}][0-9]+)$"


_PROOFS = {mark: re.compile(_proof(mark)) for mark in _OTHER}


def proven_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark that most of these cells prove, if any does."""
    cells = list(cells)
    counts = {mark: sum(1 for cell in cells if proof.match(cell)) for mark, proof in _PROOFS.items()}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


class AmbiguousNumber(Exception):
    """Holds a cell such as 1,234 that could be a fraction or over a thousand."""


def with_points(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Numbers with a decimal comma get a point. Other cells stay as they are."""
    if not any_true(pc.match_substring(text, ",")):
        return text
    return pc.if_else(pc.match_substring_regex(text, _decimal(",")), pc.replace_substring(text, ",", "."), text)


def plain_numbers(text: pa.ChunkedArray, proven: str | None, usual: str) -> pa.ChunkedArray:
    """Numbers with a decimal point and no thousands separators. Other cells stay as they are.

    proven: the decimal mark that the file's first lines prove. usual: the one to assume if nothing proves either.
    """
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    if (proven or usual) == "." and not any_true(pc.match_substring(text, ",")):
        return text
    proofs = {mark: pc.sum(pc.match_substring_regex(text, _proof(mark))).as_py() or 0 for mark in _OTHER}
    proven = proven or (max(proofs, key=proofs.__getitem__) if any(proofs.values()) else None)
    mark = proven or usual
    grouped = pc.match_substring_regex(text, _grouped(mark))
    if any_true(grouped):
        if not proven or proofs[_OTHER[mark]]:
            raise AmbiguousNumber(text.filter(grouped)[0].as_py())
        text = pc.if_else(grouped, pc.replace_substring(text, _OTHER[mark], ""), text)
    return with_points(text) if mark == "," else text
