"""A table, with what its columns alone cannot say."""

import collections
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from fastresid.errors import FastresidError, choose
from fastresid.io.sources import is_path

SCALES = ("linear", "log")
MAX_CANDIDATES = 24


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A table of predictions or simulations, with declarations about it.

    data: a NONMEM, Monolix, delimited, Parquet or Arrow file, a dict of arrays, or a data frame.
    columns: the column for a role (subject, time, observed, trials, endpoint, replicate) or a target,
        where its name is not a usual one.
    labels: the names of all columns, for a NONMEM table that was written without them.
    scale: "log" if outcomes and predictions are natural logarithms already.
    additive, proportional: the error model's standard deviations, on the table's own scale.
    combine: with both, "sum" for a + b|f|, or "variance" for sqrt(a² + b²f²).
    estimates: NONMEM's .ext file. `additive` and `proportional` may then name a THETA, or a SIGMA (a variance).
    """

    data: Any
    _: dataclasses.KW_ONLY
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    labels: Sequence[str] | None = None
    scale: str = "linear"
    additive: float | str | None = None
    proportional: float | str | None = None
    combine: str | None = None
    estimates: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        choose("scale", self.scale, SCALES)
        if not isinstance(self.columns, Mapping) or not all(isinstance(name, str) for name in self.columns.values()):
            raise FastresidError(f"columns is {self.columns!r}, but must map roles to names, as {{'time': 'TAD'}}.")
        if self.combine is not None:
            choose("way to combine errors", self.combine, ("sum", "variance"))
        elif self.additive is not None and self.proportional is not None:
            raise FastresidError(
                "A combined error model has two forms. Add combine=sum for a + b|f|, "
                "or combine=variance for sqrt(a² + b²f²)."
            )


def finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise FastresidError(f"{name} is {value!r}, but must be a finite number.")
    return float(value)


def candidate(data: Any) -> Candidate:
    return data if isinstance(data, Candidate) else Candidate(data)


def default_names(tables: Sequence[Any]) -> list[str]:
    """Each file's name without its extension, or its path where that is not enough to tell them apart."""
    places = [candidate(table).data for table in tables]
    stems = [Path(place).stem if is_path(place) else f"model{k}" for k, place in enumerate(places, 1)]
    counts = collections.Counter(stems)
    return [stem if counts[stem] == 1 else str(place) for stem, place in zip(stems, places, strict=True)]


def table_name(table: Any, otherwise: str) -> str:
    return default_names([table])[0] if is_path(candidate(table).data) else otherwise


def named(tables: Any) -> dict[str, Candidate]:
    """From a mapping of names to tables, or a list of tables."""
    if not isinstance(tables, Mapping | list | tuple):
        raise FastresidError("Give the candidates as a mapping from names to tables, as {'run1': a, 'run2': b}.")
    if len(tables) > MAX_CANDIDATES:
        raise FastresidError(f"There are {len(tables):,} candidates, over the limit of {MAX_CANDIDATES}. Give fewer.")
    if isinstance(tables, Mapping):
        return unique_names(list(map(str, tables)), list(tables.values()))
    return unique_names(default_names(tables), tables)


def unique_names(names: Sequence[str], tables: Sequence[Any]) -> dict[str, Candidate]:
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise FastresidError(f"{count} candidates are called {name!r}. Give each its own name, as NAME=TABLE.")
    return dict(zip(names, map(candidate, tables), strict=True))
