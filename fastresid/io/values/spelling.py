"""What the cells of a text file mean: missing values, and whether a column holds amounts or labels."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fastresid.io.values.columns import Role, any_true, is_text

MISSING = ["", "NA", ".", "NaN", "nan", "#N/A", "<NA>"]
NO_NUMBER = [*MISSING, "N/A", "n/a", "NULL", "null", "None"]  # the further words could be labels
NO_LABEL = ["N/A", "n/a", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"]
TOTALS = ["Total", "TOTAL", "total", "Grand Total", "Sum"]  # what a spreadsheet calls its last row


def without(text: pa.ChunkedArray, words: list[str]) -> pa.ChunkedArray:
    """Null in place of these words."""
    found = pc.is_in(text, pa.array(words))
    return pc.if_else(found, None, text) if any_true(found) else text


def _cast(text: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | None:
    try:
        text[:64].cast(kind)  # Arrow carries on after a failure, and slowly
        return text.cast(kind)
    except pa.ArrowInvalid:
        return None


def without_point_zero(text: Any) -> Any:
    """`3.0`, as pandas writes a whole number among floats, as `3`."""
    return pc.replace_substring_regex(text, r"^(-?(0|[1-9][0-9]*))\.0$", r"\1")


def short_dates(text: Any) -> Any:
    """ISO dates and times without the zeros that only their type put there."""
    text = pc.replace_substring_regex(text, r"^([0-9]{4}-[0-9]{2}-[0-9]{2})T", r"\1 ")
    text = pc.replace_substring_regex(text, r"(:[0-9]{2})(?:(\.[0-9]*[1-9])0*|\.0+)(Z?)$", r"\1\2\3")
    return pc.replace_substring_regex(text, r" 00:00:00$", "")


def _in_digits(text: Any) -> Any:
    """Whole numbers that R or Arrow wrote with an exponent, in plain digits."""
    if not any_true(pc.match_substring(text, "e+")):
        return text
    short = pc.match_substring_regex(text, r"^-?[1-9](\.[0-9]{1,15})?e\+(0?[5-9]|1[0-5])$")
    numbers = pc.if_else(short, text, None).cast(pa.float64())
    whole = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less_equal(pc.abs(numbers), 2.0**53))
    return pc.coalesce(pc.if_else(whole, numbers, None).cast(pa.int64()).cast(pa.string()), text)


def spelt(labels: Any) -> Any:
    """Labels as text that does not depend on their type's width, unit or zone."""
    kind = labels.type
    if pa.types.is_boolean(kind):
        return pc.if_else(labels, "TRUE", "FALSE")
    if pa.types.is_timestamp(kind) and kind.tz:
        return short_dates(pc.binary_join_element_wise(labels.cast(pa.timestamp(kind.unit)).cast(pa.string()), "Z", ""))
    text = labels.cast(pa.string())
    if pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        return short_dates(text)
    if pa.types.is_decimal(kind):
        return pc.replace_substring_regex(text, r"(?:(\.[0-9]*[1-9])0*|\.0+)$", r"\1")
    return _in_digits(text) if is_text(kind) or pa.types.is_floating(kind) else text


def _keeps_spelling(text: pa.ChunkedArray, kind: pa.DataType) -> bool:
    if pa.types.is_integer(kind):  # one that starts with 1 to 9 has no other spelling
        text = text.filter(pc.less(text, "1"))
    else:
        text = _in_digits(without_point_zero(pc.unique(text)))
    return not any_true(pc.not_equal(spelt(text.cast(kind)), text))


def _are_amounts(text: pa.ChunkedArray, role: Role) -> bool:
    """Digits alone, as in a 20-digit id, are a code, and so is a copy of 008.45. But 1.50 and 1e+05 are amounts."""
    if role.is_label or pc.all(pc.utf8_is_digit(text)).as_py():
        return False
    return role != Role.COPY or not any_true(pc.and_(pc.greater_equal(text, "00"), pc.less(text, "0:")))


def typed(text: pa.ChunkedArray, role: Role) -> pa.ChunkedArray:
    """A column of text as integers, floats or booleans, where its role allows."""
    if text.null_count == len(text):
        return pa.chunked_array([pa.nulls(len(text), pa.float64() if role == Role.NUMBER else pa.null())])
    for kind in [pa.float64()] if role == Role.NUMBER else [pa.int64(), pa.float64()]:
        if (numbers := _cast(text, kind)) is None:
            continue
        amounts = role == Role.NUMBER or (kind == pa.float64() and _are_amounts(text, role))
        return numbers if amounts or _keeps_spelling(text, kind) else text
    truths = None if role.is_label else _cast(text, pa.bool_())
    return text if truths is None else truths
