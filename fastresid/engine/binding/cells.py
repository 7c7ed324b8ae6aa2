"""Reads a batch's cells as numbers and labels, noting which are missing and which are not allowed."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from fastresid.io.values.labels import clean_labels
from fastresid.io.values.numbers import as_numbers
from fastresid.kernels.families.domains import Domain
from fastresid.model.terms import computed


class Cells:
    """If `trusting`, the values that every kernel reads are left for the device to check."""

    def __init__(self, table: pa.Table, *, trusting: bool) -> None:
        self.table, self.n, self.trusting = table, len(table), trusting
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

    def numbers(self, name: str, what: str = "", domain: Domain | None = None) -> np.ndarray:
        """The column as float64. With a domain, rows that lack a value are left out, and those outside it noted."""
        if name not in self.table.column_names and (call := computed(name)):
            inner = self.numbers(call[1], what, domain)
            values = getattr(np, call[0])(inner)
            self.forbid(np.isfinite(inner) & ~np.isfinite(values), call[1], f"{name} must be finite")
            return values  # type: ignore[no-any-return]
        if name not in self._numbers:
            values, wrong = as_numbers(self.table[name])
            if wrong is not None:
                # Infinity keeps the cell from counting as missing, which would hide the fault.
                values = np.where(wrong, np.inf, values)
                factor = ", or write a factor's term as column[level]" if what == "a predictor" else ""
                self.forbid(wrong, name, f"it must hold numbers. Recode it{factor}")
            self._numbers[name] = values
        values = self._numbers[name]
        if domain is not None and not (allowed := domain.holds(values)).all():
            absent = np.isnan(values)
            self.leave_out(absent)
            self.forbid(~allowed & ~absent, name, f"{what} must be {domain.words}")
        return values

    def for_kernels(self, name: str, what: str, domain: Domain) -> np.ndarray:
        """As `numbers`, for a column that the device can check."""
        return self.numbers(name, what, None if self.trusting else domain)

    def labels(self, name: str) -> pa.Array:
        labels = clean_labels(name, self.table[name])
        if labels.null_count:
            self.leave_out(labels.is_null().to_numpy(zero_copy_only=False))
        return labels
