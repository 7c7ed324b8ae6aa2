"""The one place where text becomes numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.io.values.columns import decoded, is_number, is_text
from fastresid.io.values.partition import flat
from fastresid.memory import pooled

_NUMBER = r"(?i)^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)$"


def as_numbers(column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray | None]:
    """float64 with NaN for a missing value, and which cells are no number at all (None if all are)."""
    column = decoded(column)
    kind = column.type
    if is_number(kind) and not column.null_count and (kind != pa.float64() or column.num_chunks != 1):
        out = pooled(len(column))
        np.concatenate([out[:0], *(chunk.to_numpy() for chunk in column.chunks)], out=out)
        return out, None
    wrong = None
    if is_text(kind):
        text = pc.utf8_lower(pc.utf8_trim_whitespace(column))
        text = pc.if_else(pc.equal(text, "true"), "1", pc.if_else(pc.equal(text, "false"), "0", text.cast(pa.string())))
        good = pc.match_substring_regex(text, _NUMBER)
        column, wrong = pc.if_else(good, text, None), pc.invert(good).fill_null(False).to_numpy()
    elif not (is_number(kind) or pa.types.is_boolean(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind)):
        return np.full(len(column), np.nan), column.is_valid().to_numpy()
    return flat(column.cast(pa.float64(), safe=False)).to_numpy(zero_copy_only=False), wrong
