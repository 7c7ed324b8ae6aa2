"""Normalised residuals: each model's own yardstick, which says nothing about which model is better."""

import re
from typing import NamedTuple

import numpy as np

from fastresid.errors import FastresidError, choose
from fastresid.io.nonmem import final_estimates
from fastresid.io.values.partition import Partition
from fastresid.predictions.reading.candidate import Candidate, finite
from fastresid.predictions.reading.columns import TARGETS, first_of
from fastresid.predictions.reading.precision import RECOMPUTED
from fastresid.predictions.reading.records import Records
from fastresid.predictions.reading.rows import is_set
from fastresid.predictions.reading.zeros import by_rounding

_SAMPLE = 10_000  # records, about, whose signs are compared
_REVERSED_ODDS = 9  # of opposite to equal signs, above which a residual is taken for predicted minus observed
_IMPORTED = {
    "conditional": ("IWRES", "IWRE", "CIWRES", "CIWRESI", "IWRESI"),
    "typical": ("CWRES", "CWRESI", "WRES", "popWRes"),
    "marginal": ("EWRES", "meanWRes"),
}


class Normalised(NamedTuple):
    values: np.ndarray
    definition: str


def _sd(candidate: Candidate, name: str) -> float:
    value = getattr(candidate, name)
    if isinstance(value, str):
        if candidate.estimates is None:
            raise FastresidError(f"The {name} error is {value!r}. Give a number, or the .ext file as estimates.")
        estimates = final_estimates(candidate.estimates)
        number = estimates[choose("estimate", value, estimates)]
        value = abs(finite(value, number)) ** (0.5 if value.startswith(("SIGMA", "OMEGA")) else 1)
    if (sd := 0.0 if value is None else finite(name, value)) < 0:
        raise FastresidError(f"The {name} error is {sd:g}, but a standard deviation cannot be negative.")
    return sd


def has_error_model(candidate: Candidate) -> bool:
    return candidate.additive is not None or candidate.proportional is not None


def _computed(table: Records) -> Normalised:
    candidate, f = table.candidate, table.prediction("conditional")
    a, b = _sd(candidate, "additive"), _sd(candidate, "proportional")
    if a and b and candidate.combine == "variance":
        sd, words = np.hypot(a, b * f), f"sqrt({a:g}² + ({b:g} f)²)"
    else:
        sd, words = a + b * np.abs(f), f"({a:g} + {b:g} |f|)" if a and b else f"({b:g} |f|)" if b else f"{a:g}"
    table.refuse(table.roles["conditional"], sd == 0, "The error model has no variance there: add an additive part")
    scale = ", on the log scale" if candidate.scale == "log" else ""
    return Normalised((table.outcome() - f) / sd, f"(y - f) / {words}{scale}")


def _without_placeholders(table: Records, name: str, target: str) -> np.ndarray:
    """NaN for a subject whose values are all 0 although it is not predicted perfectly: none was computed."""
    values = table.numbers(name)
    zeros = np.flatnonzero(values == 0)
    odd = zeros[RECOMPUTED.differ(table.outcome()[zeros], table.prediction(target)[zeros])]
    if not len(odd) or by_rounding(table, name, len(odd)):
        return values
    subject = Partition.of([table.subjects()], table.n).codes if "subject" in table.roles else np.arange(table.n)
    lacking = np.zeros(table.n, bool)
    lacking[subject[odd]] = True
    lacking[subject[is_set(values)]] = False
    return np.where(lacking[subject], np.nan, values)


def normalised(table: Records, target: str) -> Normalised | None:
    """From the declared error model, which describes individual predictions only; or else imported, as it is."""
    role = TARGETS[target]
    if role == "conditional" and has_error_model(table.candidate):
        return _computed(table)
    # Monolix has three individual predictions, each with its own residual.
    monolix = re.sub("^ind(iv)?pred", "indwres", table.roles[role].strip().lower())
    usual = (monolix,) if monolix.startswith("indwres") else _IMPORTED.get(role, ())
    if not (name := first_of(table.source, f"{role}_pearson_resid", *usual)):
        return None
    values, step = _without_placeholders(table, name, target), table.n // _SAMPLE + 1
    table.refuse(name, np.isinf(values), "A residual must be finite")
    if np.isnan(values[0]) and np.isnan(values).all():
        return None
    agreement = np.sign(values[::step]) * np.sign(table.outcome()[::step] - table.prediction(target)[::step])
    reversed_sign = np.sum(agreement < 0) > _REVERSED_ODDS * np.sum(agreement > 0)
    return Normalised(values, f"imported {name.strip()}" + (", sign reversed" if reversed_sign else ""))
