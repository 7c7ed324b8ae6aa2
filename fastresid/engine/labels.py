"""Labels as text, so that they match and hash alike whatever type a file gave them."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.engine.partition import flat
from fastresid.errors import FastresidError
from fastresid.io.columns import decoded, is_number, is_text
from fastresid.io.spelling import NO_LABEL, NO_NUMBER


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


def stray_labels(labels: pa.ChunkedArray) -> np.ndarray:
    """Which labels would pool unrelated records, as `n/a` does, or split a cluster, as full-width digits do."""
    labels = decoded(labels)
    if not is_text(labels.type):
        return np.zeros(len(labels), bool)
    stray, doubtful = (pc.is_in(labels, pa.array(words)) for words in (NO_LABEL, NO_NUMBER))
    if not pc.all(pc.string_is_ascii(labels)).as_py():
        doubtful = pc.or_(
            doubtful, pc.match_substring_regex(labels, r"^[0-9]*[\x{FF10}-\x{FF19}][0-9\x{FF10}-\x{FF19}]*$")
        )
    if pc.any(doubtful).as_py() and pc.all(pc.ascii_is_decimal(labels.filter(pc.invert(doubtful)))).as_py():
        stray = pc.or_(stray, doubtful)  # these could be names, but not among numbers
    return stray.to_numpy()


def label_text(labels: Any) -> pa.Array:
    """One spelling for each label: 2.0 is `2`, true is `TRUE`, and R's `1e+05` is `100000`."""
    labels = decoded(flat(labels))
    if pa.types.is_boolean(labels.type):
        return pc.if_else(labels, "TRUE", "FALSE")
    try:
        text = labels.cast(pa.string())
    except pa.ArrowException:
        return pa.array([None if label is None else str(label) for label in labels.to_pylist()], pa.string())
    if (is_text(labels.type) or pa.types.is_floating(labels.type)) and pc.any(pc.match_substring(text, "e+")).as_py():
        short = pc.match_substring_regex(text, r"^-?[1-9](\.[0-9]{1,4})?e\+(0?[5-9]|1[0-4])$")
        text = pc.coalesce(pc.if_else(short, text, None).cast(pa.float64()).cast(pa.int64()).cast(pa.string()), text)
    return text


def comparable(labels: Any, other: pa.DataType) -> pa.Array:
    """`label_text`, with text read as numbers or booleans if that is what it will be matched to."""
    labels = decoded(flat(labels))
    other = other.value_type if pa.types.is_dictionary(other) else other
    if not is_text(labels.type):
        return label_text(labels)
    if is_number(other):
        decimal = pc.match_substring_regex(labels, r"^-?[0-9]{1,15}\.[0-9]+([eE][+-]?[0-9]+)?$|^-?[0-9]e-[0-9]+$")
        return pc.coalesce(label_text(pc.if_else(decimal, labels, None).cast(pa.float64())), label_text(labels))
    return label_text(pc.utf8_upper(labels) if pa.types.is_boolean(other) else labels)


def describe(labels: pa.Table, row: int) -> str:
    """`scenario=a, replicate=3`."""
    return ", ".join(f"{name}={label_text(labels[name][row : row + 1])[0].as_py()}" for name in labels.column_names)
