"""One row for each scenario: what became of its replicates, and their means with Monte Carlo standard errors."""

import numpy as np
import pyarrow as pa

from fastresid.checks.reading import LEVEL
from fastresid.engine.batch import OK
from fastresid.engine.partition import Partition
from fastresid.studies.accounts import Accounts

# How a status starts, and the column that counts it. Any other failure is numerical.
REASONS = {
    "missing records": "n_missing_records",
    "missing estimates": "n_missing_estimates",
    "invalid estimates": "n_invalid_estimates",
    "not converged": "n_not_converged",
    "count mismatch": "n_count_mismatch",
    "unreadable file": "n_unreadable",
    "duplicate": "n_duplicate",
    "invalid records": "n_invalid_records",
    "missing label": "n_invalid_records",
}
MEASURES = ("dispersion", "rmse", "mean_resid")


def _mean(scenarios: Partition, name: str, values: np.ndarray, rate: bool) -> dict[str, pa.Array]:
    present = ~np.isnan(values)
    n = scenarios.sum(present)
    with np.errstate(all="ignore"):
        mean = scenarios.sum(np.where(present, values, 0.0)) / n
        squares = scenarios.sum(np.where(present, values - scenarios.spread(mean), 0.0) ** 2)
        error = np.sqrt(squares / (n if rate else n - 1) / n)
    return {name: pa.array(mean, mask=np.isnan(mean)), f"{name}_mcse": pa.array(error, mask=np.isnan(error))}


def overview(accounts: Accounts, replicate: str) -> pa.Table:
    labels, status, count = accounts.labels.drop_columns(replicate), accounts.status, len(accounts.status)
    scenarios = Partition.of(labels.columns, count)
    reason = np.array([REASONS.get(words.split(":")[0], "n_numerical") if words != OK else "" for words in status])
    singular = accounts.summary["singular"].fill_null(False).to_numpy().reshape(count, -1)[:, 0]
    flags = {"n_planned": accounts.is_replicate, "n_analysed": status == OK, "n_singular": singular}
    flags["n_failed"] = accounts.is_replicate & (status != OK)
    flags |= {name: reason == name for name in [*REASONS.values(), "n_numerical"]}
    columns = {name: labels[name].take(scenarios.first) for name in labels.column_names}
    columns |= {name: pa.array(scenarios.sum(flag).astype(np.int64)) for name, flag in flags.items()}

    for k, target in enumerate(accounts.summary["target"][: len(accounts.summary) // count].to_pylist()):
        for measure in MEASURES:
            values = accounts.summary[measure].to_numpy().reshape(count, -1)[:, k]
            columns |= _mean(scenarios, f"{target}_{measure}", values, rate=False)
    p_values = accounts.checks["p_value"].to_numpy().reshape(count, -1)
    for name, p in zip(accounts.checks["check"][: p_values.shape[1]].to_pylist(), p_values.T, strict=True):
        columns |= _mean(scenarios, f"{name}_rejection", np.where(np.isnan(p), np.nan, p <= LEVEL), rate=True)
    return pa.table(columns)


def split_overview(table: pa.Table) -> tuple[pa.Table, pa.Table]:
    """For reading: the counts that are not all zero, and the means in a long table."""
    names = table.column_names
    scenario = names[: names.index("n_planned")]
    counts = names[len(scenario) : names.index("n_numerical") + 1]
    shown = [name for k, name in enumerate(counts) if k < 4 or table[name].to_numpy().any()]
    measures = [name for name in names[len(scenario) + len(counts) :: 2] if table[name].null_count < len(table)]
    rows = np.arange(len(table)).repeat(len(measures))
    long = {name: table[name].take(rows) for name in scenario} | {
        "measure": pa.array(measures * len(table), pa.string())
    }
    for column, suffix in (("mean", ""), ("mcse", "_mcse")):
        values = np.array([table[name + suffix].to_numpy() for name in measures], float).T.ravel()
        long[column] = pa.array(values, mask=np.isnan(values))
    return table.select(scenario + shown), pa.table(long)
