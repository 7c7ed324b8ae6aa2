"""A model and its records, as a converter gathers them."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastresid.errors import FastresidError, FastresidWarning, names
from fastresid.io.sources import open_source
from fastresid.io.values.columns import Role
from fastresid.model.glmm import GLMM

_RESERVED = ("outcome", "fixed", "row", "draw")  # the last two name columns of results
_WHOLE = 1e-6  # a proportion times its trials that is this close to a whole number is that number


class Linear(NamedTuple):
    """A linear predictor."""

    names: Sequence[str]
    design: np.ndarray
    coefficients: np.ndarray
    offset: np.ndarray | None = None

    def values(self) -> np.ndarray:
        return self.design @ self.coefficients + (0 if self.offset is None else self.offset)


def labels(values: Any) -> np.ndarray:
    values = np.asarray(values)
    return np.array([str(value) for value in values]) if values.dtype == object else values


class Draft:
    def __init__(self, row_names: np.ndarray) -> None:
        self.columns: dict[str, Any] = {"row_name": row_names}
        self.keys: dict[str, Any] = {}  # of the model
        self._linear: Linear | None = None

    def add(self, wanted: str, values: Any, *, share: bool = False) -> str:
        """Adds a column, under a name that is free and reads as one term. To `share` is to reuse an equal namesake."""
        name = re.sub(r"[^\w.]+", "_", wanted).strip("_")
        name = name if name[:1].isalpha() else f"z{name}"
        while name in self.columns or name in _RESERVED:
            if share and name not in _RESERVED and _equal_numbers(self.columns[name], values):
                return name
            name += "_"
        self.columns[name] = values
        return name

    def term(self, name: str, values: np.ndarray, *, share: bool = False) -> str:
        return "1" if np.all(values == 1) else self.add(name, values, share=share)

    def set_parameters(self, **parameters: Any) -> None:
        """Each is a number in the model, or a column if it differs by record."""
        for key, values in parameters.items():
            first = float(np.ravel(values)[0])
            self.keys[key] = first if np.all(values == first) else self.add(key, values)

    def set_outcome(self, y: np.ndarray, *, trials: np.ndarray | None = None, weights: Any = None) -> None:
        """With `trials`, the outcome is given as a proportion."""
        if trials is not None:
            y = y * trials
            y = np.where(np.abs(y - np.round(y)) < _WHOLE, np.round(y), y)  # other fractions are refused when read
        for key, values in {"trials": trials, "weights": weights}.items():
            if values is not None and np.any(values != 1):
                self.keys[key] = self.add(key, np.array(values))
        self.columns["outcome"] = y

    def set_fixed(self, predictor: Linear | np.ndarray, n_fixed: int | None) -> None:
        """The design is kept only if each of its coefficients was free, since a refit would free them all."""
        self.keys["n_fixed"] = n_fixed
        self.columns["fixed"] = predictor.values() if isinstance(predictor, Linear) else predictor
        if isinstance(predictor, Linear) and n_fixed == len(predictor.coefficients) > 0:
            self._linear = predictor

    def _fixed_keys(self) -> dict[str, Any]:
        if (linear := self._linear) is None:
            return {"fixed": "fixed"}
        table: dict[str, float] = {}
        for name, values, beta in zip(linear.names, linear.design.T, linear.coefficients, strict=True):
            term = self.term(str(name), values, share=True)
            table[term] = table.get(term, 0.0) + float(beta)  # a column may repeat
        offset = None if linear.offset is None else self.add("offset", linear.offset, share=True)
        return {"fixed": table, "offset": offset}

    def finish(
        self, keep: str | Sequence[str] | None, order: str | None, original: Callable[[str], Any], *, converged: bool
    ) -> tuple[GLMM, pa.Table]:
        """`original` gives a column of the user's data, at the rows that were fitted."""
        for name in names([*names(keep), *names(order)]):
            values = original(name)
            if name in self.columns and not np.array_equal(self.columns[name], values):
                raise FastresidError(f"The records already have another column {name!r}. Rename it in the data.")
            self.columns[name] = values
        # The design's columns are named last, so that they give way to the user's.
        model = GLMM(outcome="outcome", order=order, **self._fixed_keys(), **self.keys)
        records = open_source(self.columns).read(dict.fromkeys(self.columns, Role.VALUE))
        if not converged:
            warnings.warn("The fit did not converge, and is converted as it stands.", FastresidWarning, stacklevel=3)
        return model, records


def _equal_numbers(column: Any, values: np.ndarray) -> bool:
    """Up to rounding, since GPBoost gives back a design that it has scaled and unscaled."""
    numeric = getattr(getattr(column, "dtype", None), "kind", "") in ("f", "i", "u")
    return numeric and np.allclose(column, values, rtol=0, atol=1e-14 * np.abs(values).max())
