"""One row for each scenario: what became of its replicates, and their means with Monte Carlo standard errors."""

import numpy as np
import pyarrow as pa

from fastresid.engine.binding.batch import OK
from fastresid.glmm.checks.faults.base import LEVEL
from fastresid.io.values.partition import Partition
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
_ALWAYS_SHOWN = ("n_planned", "n_analysed", "n_singular", "n_failed")
COUNTS = (*_ALWAYS_SHOWN, *dict.fromkeys(REASONS.values()), "n_numerical")
MEASURES = ("dispersion", "rmse", "mean_resid")
# The columns of the long table of means, and how each is named after its measure in the overview.
SUFFIXES = {"mean": "", "mcse": "_mcse", "n_replicates": "_n"}
_DOUBLED = ("dispersion", "zeros", "serial", "variance", "cluster_spread")  # p is twice the smaller of two tails
_NOT_SIMULATED = ("outliers", "cluster_extremes")


def _counts(accounts: Accounts, scenarios: Partition) -> dict[str, pa.Array]:
    """A count of none is null where nothing could have been found."""
    status, analysed = accounts.status, accounts.status == OK
    reason = np.array([REASONS.get(words.split(":")[0], "n_numerical") if words != OK else "" for words in status])
    singular = accounts.summary["singular"].fill_null(False).to_numpy().reshape(len(status), -1)[:, 0]
    flags = {name: reason == name for name in COUNTS}
    flags |= {"n_planned": accounts.is_replicate, "n_analysed": analysed, "n_singular": singular}
    flags["n_failed"] = accounts.is_replicate & ~analysed

    unknown = {REASONS[fault]: scenarios.sum(sought) == 0 for fault, sought in accounts.sought.items()}
    unknown["n_singular"] = scenarios.sum(analysed) == 0
    unknown["n_failed"] = scenarios.sum(~accounts.is_replicate) > 0  # a file whose replicates have no names
    counts = {name: scenarios.sum(flag).astype(np.int64) for name, flag in flags.items()}
    return {name: pa.array(n, mask=(n == 0) & unknown.get(name, False)) for name, n in counts.items()}


def _mean(scenarios: Partition, name: str, values: np.ndarray, *, rate: bool) -> dict[str, pa.Array]:
    present = ~np.isnan(values)
    n = scenarios.sum(present)
    with np.errstate(all="ignore"):
        mean = scenarios.sum(np.where(present, values, 0.0)) / n
        squares = scenarios.sum(np.where(present, values - scenarios.spread(mean), 0.0) ** 2)
        error = np.sqrt(squares / (n if rate else n - 1) / n)
    return {
        name: pa.array(mean, mask=np.isnan(mean)),
        f"{name}_mcse": pa.array(error, mask=np.isnan(error) | (n < 2)),
        f"{name}_n": pa.array(n.astype(np.int64)),
    }


def _can_reject(check: str, draws: int | None) -> bool:
    """Among whole data sets a tail is at least 1 / (draws + 1), so with few a rate would be 0 whatever the data."""
    stem = check.split(":")[0]
    return draws is None or stem in _NOT_SIMULATED or (2 if stem in _DOUBLED else 1) / (draws + 1) <= LEVEL


def overview(accounts: Accounts, replicate: str, draws: int | None) -> pa.Table:
    """`draws` is the number of whole data sets that each p-value rests on, if it rests on such."""
    labels, count = accounts.labels.drop_columns(replicate), len(accounts.status)
    scenarios = Partition.of(labels.columns, count)
    columns = {name: labels[name].take(scenarios.first) for name in labels.column_names} | _counts(accounts, scenarios)

    for k, target in enumerate(accounts.summary["target"][: len(accounts.summary) // count].to_pylist()):
        for measure in MEASURES:
            values = accounts.summary[measure].to_numpy().reshape(count, -1)[:, k]
            columns |= _mean(scenarios, f"{target}_{measure}", values, rate=False)
    p_values = accounts.checks["p_value"].to_numpy().reshape(count, -1)
    for row, p in zip(accounts.checks[: p_values.shape[1]].to_pylist(), p_values.T, strict=True):
        if row["check"] == "estimates":  # it has no p-value
            continue
        tested = ~np.isnan(p) & _can_reject(row["check"], draws)
        columns |= _mean(scenarios, f"{row['check']}_rejection", np.where(tested, p <= LEVEL, np.nan), rate=True)
    return pa.table(columns)


def measures_of(table: pa.Table) -> list[str]:
    """The names of an overview's means and rates."""
    return table.column_names[table.column_names.index(COUNTS[-1]) + 1 :: len(SUFFIXES)]


def split_overview(table: pa.Table) -> tuple[pa.Table, pa.Table]:
    """For reading: the main counts with the reasons that occur, and every mean and rate in a long table."""
    scenario = table.column_names[: table.column_names.index(COUNTS[0])]
    shown = [name for name in COUNTS if name in _ALWAYS_SHOWN or any(table[name].to_pylist())]
    measures = measures_of(table)
    rows = np.arange(len(table)).repeat(len(measures))
    long = {name: table[name].take(rows) for name in scenario}
    long["measure"] = pa.array(measures * len(table), pa.string())
    by_scenario = np.tile(np.arange(len(measures)), len(table)) * len(table) + rows
    for column, suffix in SUFFIXES.items():
        long[column] = pa.concat_arrays([table[name + suffix].combine_chunks() for name in measures]).take(by_scenario)
    return table.select(scenario + shown), pa.table(long)
