"""A fitted model with its records, which serves every verb as one argument."""

import dataclasses
import json
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fastresid.model.glmm import GLMM

_MOST_FAILURES = 5  # kinds of failure that are printed


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """What `fit` returns.

    model, estimates: as the other verbs take them. Without `by` the model holds numbers, and `estimates` is None.
    parameters: a row for each group and parameter, with its `estimate` and `std_error`.
    summary: a row for each group, with `loglik`, `n_parameters`, `aic`, `method`, `singular` and `status`.
    """

    records: Any
    model: GLMM
    by: list[str]
    estimates: pa.Table | None
    parameters: pa.Table
    summary: pa.Table

    def __repr__(self) -> str:
        model, first = self.model, self.summary.slice(0, 1).to_pylist()[0]
        family = ("zero-inflated " if model.zero_inflation else "") + model.family
        how = "REML" if first["reml"] else "maximum likelihood"
        lines = [f"{family} model of {model.outcome}, {model.link} link, by {how} ({first['method']})"]
        lines += self._of_groups() if self.by else self._of_one(first)
        known = [*self.parameters["parameter"].unique().to_pylist()]
        held = [f"{key} from {value}" for key, value in model.distribution_parameters.items() if key not in known]
        lines += [f"Taken as given from the records' columns: {', '.join(held)}."] if held else []
        return "\n".join(line if line.isprintable() else json.dumps(line)[1:-1] for line in lines)

    def _of_one(self, row: dict[str, Any]) -> list[str]:
        missing = f" ({row['n_missing']:,} more lack a value)" if row["n_missing"] else ""
        lines = [f"{row['n_records']:,} records{missing}; log-likelihood {row['loglik']:.4f}, AIC {row['aic']:.2f}", ""]
        lines += _aligned(self.parameters)
        return (
            lines
            + ["", "Singular: a parameter lies at the edge of its range, and has no standard error."] * row["singular"]
        )

    def _of_groups(self) -> list[str]:
        counts = {row["values"]: row["counts"] for row in self.summary["status"].value_counts().to_pylist()}
        singular = self.summary["singular"].to_pylist().count(True)
        lines = [f"{len(self.summary):,} groups: {counts.pop('ok', 0):,} fitted, of which {singular:,} are singular"]
        lines += [f"{count:,} failed: {status}" for status, count in list(counts.items())[:_MOST_FAILURES]]
        lines += [f"{sum(list(counts.values())[_MOST_FAILURES:]):,} failed otherwise"] * (len(counts) > _MOST_FAILURES)
        measures = [("estimate", "mean"), ("estimate", "stddev", pc.VarianceOptions(ddof=1)), ("std_error", "mean")]
        table = self.parameters.group_by("parameter", use_threads=False).aggregate(measures)
        return [
            *lines,
            "",
            *_aligned(table.rename_columns(["parameter", "mean estimate", "their sd", "mean std_error"])),
        ]


def _aligned(table: pa.Table) -> list[str]:
    names, *numbers = ([name, *values] for name, values in table.to_pydict().items())
    cells = [[x if isinstance(x, str) else "-" if x is None else f"{x:.6g}" for x in column] for column in numbers]
    columns = [[name.ljust(max(map(len, names))) for name in names]]
    columns += [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
    return ["  ".join(row) for row in zip(*columns, strict=True)]
