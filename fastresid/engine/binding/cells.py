"""Reads a batch's cells as numbers and labels, noting which are missing and which are not allowed."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.io.values.columns import decoded, is_number, is_text
from fastresid.io.values.labels import clean_labels
from fastresid.io.values.partition import flat
from fastresid.memory import pooled
from fastresid.model.glmm import Rule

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


class Cells:
    def __init__(self, table: pa.Table) -> None:
        self.table, self.n = table, len(table)
        self.missing: np.ndarray | None = None
        self.faults: list[tuple[np.ndarray, Callable[[int, str], str]]] = []  # rows, and words for one at a place
        self._numbers: dict[str, np.ndarray] = {}

    def leave_out(self, rows: np.ndarray) -> None:
        self.missing = rows if self.missing is None else self.missing | rows

    def shown(self, name: str, row: int) -> str:
        value = self.table[name][row].as_py()
        return (
            f"{value:.15g}" if isinstance(value, float) else repr(value)[:60] if isinstance(value, str) else str(value)
        )

    def forbid(self, rows: np.ndarray, name: str, remedy: str) -> None:
        if rows.any():
            self.faults.append(
                (rows, lambda row, at: f"Column {name!r} has {self.shown(name, row)} in {at}: {remedy}.")
            )

    def numbers(self, name: str, what: str = "", rule: Rule | None = None) -> np.ndarray:
        """The column as float64. With a rule, rows that lack a value are left out, and those that break it noted."""
        if name not in self._numbers:
            values, wrong = as_numbers(self.table[name])
            if wrong is not None:
                # Infinity keeps the cell from counting as missing, which would hide the fault.
                values = np.where(wrong, np.inf, values)
                factor = ", or write a factor's term as column[level]" * (what == "a predictor")
                self.forbid(wrong, name, f"it must hold numbers. Recode it{factor}")
            self._numbers[name] = values
        values = self._numbers[name]
        if rule is not None and not (allowed := rule[1](values)).all():
            absent = np.isnan(values)
            self.leave_out(absent)
            self.forbid(~allowed & ~absent, name, f"{what} must be {rule[0]}")
        return values

    def labels(self, name: str) -> pa.Array:
        labels = clean_labels(name, self.table[name])
        if labels.null_count:
            self.leave_out(labels.is_null().to_numpy(zero_copy_only=False))
        return labels
