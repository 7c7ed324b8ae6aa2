"""Reads the model's `order` column as numbers that sort exactly as it does within each group."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.engine.binding.cells import Cells
from fastresid.io.values.columns import decoded, is_number, is_text
from fastresid.io.values.numbers import as_numbers
from fastresid.io.values.partition import Partition, flat

_EXACT = 2.0**53  # float64 holds every whole number below this
_DATES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
_DATE = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}"


def _ranks(column: pa.Array) -> np.ndarray:
    return pc.rank(column, tiebreaker="dense").to_numpy().astype(np.int64)


def _parsed(text: pa.Array) -> np.ndarray | None:
    """Ranks of text that is all numbers or all ISO dates."""
    for kind in (pa.int64(), pa.decimal128(38), pa.float64(), *_DATES):
        with contextlib.suppress(pa.ArrowInvalid):
            values = text.cast(kind)
            if kind != pa.float64() or pc.all(pc.is_finite(values)).as_py():
                return _ranks(values)
    return None


def _of_text(cells: Cells, name: str, text: pa.Array, groups: Partition) -> np.ndarray:
    numbers = as_numbers(pa.chunked_array([text]))[0]
    # One group's fractions must not round another's long integers.
    if (groups.count == 1 or not np.any(np.abs(numbers) >= _EXACT)) and (times := _parsed(text)) is not None:
        return times
    times, unknown = np.zeros(cells.n, np.int64), np.zeros(cells.n, bool)
    order = np.arange(cells.n) if groups.order is None else groups.order
    for rows in np.split(order, np.cumsum(groups.sizes)[:-1]):
        if (own := _parsed(text.take(rows))) is not None:
            times[rows] = own
            continue
        is_date = pc.match_substring_regex(text.take(rows), _DATE).fill_null(True).to_numpy(zero_copy_only=False)
        odd = ~(is_date | np.isfinite(numbers[rows]))
        unknown[rows] = odd if odd.any() else True
    cells.forbid(unknown, name, "its order is unknown. Use finite numbers, ISO dates or an ordered factor throughout")
    return times


def read_times(cells: Cells, name: str, groups: Partition) -> np.ndarray:
    """Records that have no time are left out."""
    column = cells.labels(name)
    if pa.types.is_dictionary(column.type) and column.type.ordered:
        return column.indices.fill_null(0).to_numpy()
    column = flat(decoded(column))
    if is_text(column.type):
        return _of_text(cells, name, pc.utf8_trim_whitespace(column), groups)
    if pa.types.is_null(column.type):
        return np.zeros(cells.n)
    if not is_number(column.type):
        return _ranks(column)
    times = column.fill_null(0).to_numpy()
    cells.forbid(np.isinf(times), name, "an order must be finite")
    return times
