"""Labels as text, so that they match and hash alike whatever type a file gave them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.errors import FastresidError
from fastresid.io.values.columns import decoded, is_number, is_text
from fastresid.io.values.partition import flat
from fastresid.io.values.spelling import NO_LABEL, NO_NUMBER, TOTALS, short_dates, spelt


def clean_labels(name: str, column: pa.ChunkedArray) -> pa.Array:
    """A column fit for use as labels, with NaN as null."""
    array = flat(column)
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_nested(array.type):
        raise FastresidError(f"Column {name!r} holds {array.type} values, which cannot be labels. Use numbers or text.")
    if pa.types.is_dictionary(array.type) and array.dictionary.is_null(nan_is_null=True).true_count:
        array = decoded(array)
    if pa.types.is_floating(array.type) and pc.any(pc.is_nan(array)).as_py():
        array = pc.if_else(pc.is_nan(array), None, array)
    return array


def _doubtful(labels: Any) -> Any:
    """Labels that could be names, but not among numbers."""
    doubtful = pc.is_in(labels, pa.array(NO_NUMBER + TOTALS))
    if pc.all(pc.string_is_ascii(labels)).as_py():
        return doubtful
    return pc.or_(doubtful, pc.match_substring_regex(labels, r"^[0-9]*[\x{FF10}-\x{FF19}][0-9\x{FF10}-\x{FF19}]*$"))


def stray_labels(labels: pa.ChunkedArray, everywhere: Callable[[], Sequence[pa.Array]] | None = None) -> np.ndarray:
    """Which labels would pool unrelated records, as `n/a` does, or split a cluster, as full-width digits do.

    If these are one batch's labels, `everywhere` gives the whole column's, so that batches are judged alike.
    """
    labels = decoded(labels)
    if not is_text(labels.type):
        return np.zeros(len(labels), bool)
    stray, doubtful = pc.is_in(labels, pa.array(NO_LABEL)), _doubtful(labels)
    if pc.any(doubtful).as_py() and _among_numbers(labels) is not False:
        whole = pa.chunked_array(map(label_text, everywhere()), pa.string()) if everywhere else labels
        stray = pc.or_(stray, doubtful) if _among_numbers(whole) else stray
    return stray.to_numpy()


def _among_numbers(labels: pa.ChunkedArray) -> bool | None:
    """Whether all labels but the doubtful ones are whole numbers; None if there are no others."""
    others = labels.filter(pc.invert(_doubtful(labels)))
    return pc.all(pc.match_substring_regex(others, r"^[0-9]+(\.0)?$")).as_py()  # type: ignore[no-any-return]


def label_text(labels: Any) -> pa.Array:
    """One spelling for each label: 2.0 is `2`, true is `TRUE`, R's `1e+05` is `100000`, and midnight is its date."""
    labels = decoded(flat(labels))
    try:
        return spelt(labels)
    except pa.ArrowException:
        return pa.array([None if label is None else str(label) for label in labels.to_pylist()], pa.string())


def comparable(labels: Any, other: pa.DataType) -> pa.Array:
    """`label_text`, with text read as numbers, dates or booleans if that is what it will be matched to."""
    labels = decoded(flat(labels))
    other = other.value_type if pa.types.is_dictionary(other) else other
    if not is_text(labels.type):
        return label_text(labels)
    if pa.types.is_temporal(other):
        return label_text(short_dates(labels))
    if is_number(other) or pa.types.is_decimal(other):
        decimal = pc.match_substring_regex(labels, r"^-?[0-9]{1,15}\.[0-9]+([eE][+-]?[0-9]+)?$|^-?[0-9]e-[0-9]+$")
        return pc.coalesce(label_text(pc.if_else(decimal, labels, None).cast(pa.float64())), label_text(labels))
    return label_text(pc.utf8_upper(labels) if pa.types.is_boolean(other) else labels)


def describe(labels: pa.Table, row: int) -> str:
    """`scenario=a, replicate=3`."""
    return ", ".join(f"{name}={label_text(labels[name][row : row + 1])[0].as_py()}" for name in labels.column_names)
