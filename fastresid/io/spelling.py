"""What the cells of a text file mean: missing values, numbers with either decimal mark, and labels."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from fastresid.io.columns import Role

MISSING = ["", "NA", ".", "NaN", "nan", "#N/A", "<NA>"]
NO_NUMBER = [*MISSING, "N/A", "n/a", "NULL", "null", "None"]  # the further words could be labels
NO_LABEL = ["N/A", "n/a", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"]
_OTHER = {".": ",", ",": "."}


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


def _any(flags: pa.ChunkedArray) -> bool:
    return bool(pc.any(flags).as_py())


def without(text: pa.ChunkedArray, words: list[str]) -> pa.ChunkedArray:
    """Null in place of these words."""
    found = pc.is_in(text, pa.array(words))
    return pc.if_else(found, None, text) if _any(found) else text


def with_points(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Numbers with a decimal comma get a point. Other cells stay as they are."""
    if not _any(pc.match_substring(text, ",")):
        return text
    return pc.if_else(pc.match_substring_regex(text, _decimal(",")), pc.replace_substring(text, ",", "."), text)


def plain_numbers(text: pa.ChunkedArray, proven: str | None, usual: str) -> pa.ChunkedArray:
    """Numbers with a decimal point and no thousands separators. Other cells stay as they are."""
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    if (proven or usual) == "." and not _any(pc.match_substring(text, ",")):
        return text
    proofs = {mark: pc.sum(pc.match_substring_regex(text, _proof(mark))).as_py() or 0 for mark in _OTHER}
    proven = proven or (max(proofs, key=proofs.__getitem__) if any(proofs.values()) else None)
    mark = proven or usual
    grouped = pc.match_substring_regex(text, _grouped(mark))
    if _any(grouped):
        if not proven or proofs[_OTHER[mark]]:
            raise AmbiguousNumber(text.filter(grouped)[0].as_py())
        text = pc.if_else(grouped, pc.replace_substring(text, _OTHER[mark], ""), text)
    return with_points(text) if mark == "," else text


def _cast(text: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | None:
    try:
        text[:64].cast(kind)  # Arrow carries on after a failure, and slowly
        return text.cast(kind)
    except pa.ArrowInvalid:
        return None


def _keeps_spelling(text: pa.ChunkedArray, kind: pa.DataType) -> bool:
    if pa.types.is_integer(kind):  # one that starts with 1 to 9 has no other spelling
        text = text.filter(pc.less(text, "1"))
    elif pc.all(pc.match_substring(text, ".")).as_py():  # as pandas writes floats: 3.0 is another file's 3
        text = pc.replace_substring_regex(pc.unique(text), r"\.0$", "")
    return not _any(pc.not_equal(text.cast(kind).cast(pa.string()), text))


def typed(text: pa.ChunkedArray, role: Role) -> pa.ChunkedArray:
    """A column of text as integers, floats or booleans, where its role allows."""
    if text.null_count == len(text):
        return pa.chunked_array([pa.nulls(len(text), pa.float64() if role == Role.NUMBER else pa.null())])
    for kind in [pa.int64()] * (role != Role.NUMBER) + [pa.float64()]:
        if (numbers := _cast(text, kind)) is None:
            continue
        if role == Role.NUMBER or _keeps_spelling(text, kind):
            return numbers
        # Digits alone, as in 007 or a 20-digit id, are a code; 1.50 and 1e+05 are amounts.
        amounts = role == Role.VALUE and kind == pa.float64() and not pc.all(pc.utf8_is_digit(text)).as_py()
        return numbers if amounts else text
    truths = None if role == Role.LABEL else _cast(text, pa.bool_())
    return text if truths is None else truths
