"""Finds one value under two spellings, as when two programs wrote parts of a column."""

import datetime
import decimal
import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.errors import FastresidError
from fastresid.io.values.columns import any_true, is_text
from fastresid.io.values.spelling import spelt

_WHOLE_AS_FLOAT = r"^-?([0-9]+\.0+|[0-9](\.[0-9]+)?[eE]\+[0-9]+)$"
_WHOLE = re.compile(r"-?(0|[1-9][0-9]*)(\.0+)?")
_EXPONENT = re.compile(r"-?[0-9](\.[0-9]+)?[eE]\+[0-9]{1,2}")  # with its sign, since 1E2 may be a well of a plate
_PADDED = r"^0[0-9]+$"
_PLAIN_SPELLING = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")  # no + or leading 0
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9:]+(\.[0-9]+)?(Z|[+-][0-9:]+)?)?")
_TRUTHS = {"TRUE": "TRUE", "FALSE": "TRUE", "True": "True", "False": "True", "true": "true", "false": "true"}
_MOST_CODES = 1 << 16  # a column with more distinct numbers holds measurements


class Signs:
    """Cheap signs that a column of text labels may hold twins. Most columns show none, and are spared the search."""

    def __init__(self) -> None:
        self._forms: set[str] = set()

    def seen_in(self, labels: pa.ChunkedArray) -> bool:
        for chunk in labels.chunks:
            text = chunk.dictionary if pa.types.is_dictionary(chunk.type) else chunk
            if not is_text(text.type) or text.null_count == len(text):
                continue
            if _may_hold_floats(text) and pc.any(pc.match_substring_regex(text, _WHOLE_AS_FLOAT)).as_py():
                return True
            # A program writes all its dates or truths in one form, so the two ends of a piece tell of a change.
            for label in filter(None, (text[0].as_py(), text[-1].as_py())):
                if _DATE.fullmatch(label) or label in _TRUTHS:
                    self._forms.add(_TRUTHS.get(label) or re.sub("[0-9]", "0", label))
        return len(self._forms) > 1


def _may_hold_floats(text: pa.Array) -> bool:
    """A search of the raw bytes for one character is far faster than any search of the labels."""
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int64 if pa.types.is_large_string(text.type) else np.int32)
    raw = bytes(data[bounds[text.offset] : bounds[text.offset + len(text)]]) if data else b""
    if b"." in raw and any(pc.any(pc.ends_with(text, end)).as_py() for end in (".0", "00")):
        return True
    return b"+" in raw and (b"e+" in raw or b"E+" in raw)


class Padding:
    """A cheap sign that some file may have lost the zeros of 007: padded labels, and labels of unequal length."""

    def __init__(self) -> None:
        self._padded = False
        self._lengths: set[int] = set()

    def seen_in(self, text: pa.ChunkedArray) -> bool:
        if len(self._lengths) < 2:
            self._lengths |= set(pc.min_max(pc.binary_length(text)).as_py().values()) - {None}
        if not self._padded:
            self._padded = any_true(pc.match_substring_regex(text.filter(pc.starts_with(text, "0")), _PADDED))
        return self._padded and len(self._lengths) > 1


class _Moment(NamedTuple):
    time: datetime.datetime
    fraction: str  # of a second, in digits, since it may be finer than Python's


def _moment(label: str) -> _Moment | None:
    try:
        match = _DATE.fullmatch(label)
        return _Moment(datetime.datetime.fromisoformat(label), (match[2] or "").rstrip(".0")) if match else None
    except ValueError:
        return None


def _precision(kinds: set[pa.DataType]) -> Callable[[str], Hashable] | None:
    if pa.float32() in kinds:
        return np.float32
    if pa.float64() in kinds:
        return float
    return decimal.Decimal if any(map(pa.types.is_decimal, kinds)) else None


def _meaning(label: str, precision: Callable[[str], Hashable] | None) -> Hashable:
    """`precision` is that of any fractions stored as numbers. They have no spelling, so 1.50 could be their 1.5."""
    if precision and _PLAIN_SPELLING.fullmatch(label):
        with np.errstate(over="ignore"):
            return precision(label)
    if _WHOLE.fullmatch(label):
        return label.partition(".")[0]
    if _EXPONENT.fullmatch(label):
        return f"{decimal.Decimal(label).normalize():f}"
    return label.upper() if label in _TRUTHS else _moment(label) or label


def refuse_twins(name: str, pieces: Sequence[pa.Array], where: str) -> None:
    """`pieces` hold a column's distinct labels, each in the type that its file stores."""
    kinds = {piece.type for piece in pieces if len(piece)}
    labels: dict[str, str] = {}  # as the label will be read, and with whole numbers in plain digits
    for piece in pieces:
        plain = spelt(piece).to_pylist()
        labels.update(zip(piece.to_pylist() if is_text(piece.type) else plain, plain, strict=True))
    if any(pa.types.is_timestamp(kind) or pa.types.is_date(kind) for kind in kinds):
        moments = list(map(_moment, labels))
        if None in moments or len({moment.time.tzinfo is None for moment in moments if moment}) > 1:
            raise FastresidError(
                f"Column {name!r} of {where} holds dates in some files, and in others labels that cannot be matched "
                "to them. Give it one type in all files, with a time zone in all or none."
            )
    first: dict[Hashable, str] = {}
    precision = _precision(kinds)
    for label, plain in labels.items():
        if (other := first.setdefault(_meaning(plain, precision), label)) != label:
            raise _twins(name, where, other, label)


def refuse_lost_zeros(name: str, files: Sequence[tuple[Sequence[pa.Array], bool]], where: str) -> None:
    """A column of numbers cannot spell 007, so its 7 may be that label of another file.

    files: each one's distinct labels, and whether it declares their type.
    """
    numbers: set[str] = set()
    padded: dict[str, str] = {}
    for pieces, stored in files:
        labels = {label for piece in pieces for label in spelt(piece).to_pylist()}
        if not (stored and any(is_text(piece.type) for piece in pieces)) and all(map(_WHOLE.fullmatch, labels)):
            numbers.update(label.partition(".")[0] for label in labels)
        bare = {label.lstrip("0") or "0": label for label in labels if re.match(_PADDED, label)}
        padded |= {number: label for number, label in bare.items() if number not in labels}  # else shown to be two
    if both := numbers & padded.keys():
        raise _twins(name, where, padded[min(both)], min(both))


def _twins(name: str, where: str, one: str, other: str) -> FastresidError:
    return FastresidError(
        f"Column {name!r} of {where} has both {one!r} and {other!r}, which may be one label. "
        "Write it in one way and one type throughout, or rename one."
    )


class Spellings:
    """How a copied column spells its numbers. Two spellings of one value, as 250.10 and 250.1, `clash`."""

    def __init__(self) -> None:
        self.clash = False
        self._seen: set[str] = set()
        self._values: set[float] = set()

    @property
    def settled(self) -> bool:
        return self.clash or len(self._seen) > _MOST_CODES

    def add(self, distinct: pa.Array) -> None:
        if not self.settled:
            new = set(distinct.drop_null().to_pylist()) - self._seen
            self._seen |= new
            self._values.update(int(cell) if cell.removeprefix("-").isdecimal() else float(cell) for cell in new)
            self.clash = len(self._values) < len(self._seen)
