"""Pearson statistics, deviance and prediction error, by group or by cluster."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa

from fastresid.engine import stream
from fastresid.engine.binding.batch import OK, Batch, Grouping
from fastresid.engine.binding.job import Job
from fastresid.engine.execution.direct import load_of
from fastresid.engine.execution.modes import Modes, conditional_modes
from fastresid.engine.targets import is_direct, refuse_alone, sum_up
from fastresid.errors import FastresidError, choose, names
from fastresid.glmm.requests import NO_POPULATION, check_targets, lacks, refuse_clashes
from fastresid.glmm.residuals import refuse_target_as_model
from fastresid.glmm.totals import NO_RECORDS, SKIPPED, Totals, long_table, merge
from fastresid.io.values.labels import clean_labels
from fastresid.io.values.partition import Partition
from fastresid.kernels.stages import TargetSums
from fastresid.model.files import ModelLike
from fastresid.settings import Settings

DEFAULT_TARGETS = ("conditional", "marginal")
_OVERFLOW = "overflow: the residuals are too large to square"
DF_RULES = ("records", "fixed", "parameters")
_COLUMNS = (
    *("target", "n_records", "n_missing", "n_clusters", "pearson_chi2", "df", "df_rule", "dispersion"),
    *("deviance", "rmse", "mean_resid", "status"),
)


def summarize(
    records: Any,
    model: ModelLike | None = None,
    target: str | Sequence[str] | None = None,
    *,
    by: str | Sequence[str] | None = None,
    estimates: Any = None,
    df_rule: str | None = None,
    per_cluster: bool = False,
    seed: int = 0,
    device: Any = None,
    threads: int | None = None,
    encoding: str | None = None,
) -> pa.Table:
    """The Pearson statistic, dispersion ratio, deviance, RMSE and mean residual of each group and target.

    target: by default conditional and marginal.
    df_rule: the ratio's denominator. `records` is n, `fixed` is n - p, and `parameters` also subtracts the variance
        parameters, as lme4's df.residual does. The default is `parameters`, or `records` if p is unknown.
    per_cluster: one row for each cluster and target, with the modes and, for one factor, their conditional sds.

    The other arguments are those of `residuals`. `status` is "ok", or says why a row has no result.
    """
    refuse_target_as_model(model)
    job = Job.open(records, model, Settings(device, threads, encoding), by=by, estimates=estimates, seed=seed)
    job = dataclasses.replace(job, ordered="sequential" in names(target))
    if target is not None and "conditional" not in names(target) and not per_cluster:
        job = job.without_modes()
    summary = Summary(job, target, df_rule)
    if per_cluster:
        if not job.model.random:
            raise FastresidError("A summary per cluster needs a model with random effects.")
        return stream.run(job, summary.clusters, lambda tables: _sorted_by_factor(pa.concat_tables(tables), job))
    direct = all(is_direct(job.model, name, "pearson") for name in summary.targets)
    return summary.table(stream.run(dataclasses.replace(job, direct=direct), summary.totals, merge))


def _sorted_by_factor(table: pa.Table, job: Job) -> pa.Table:
    """The same order of rows however the input was cut into batches."""
    if len(job.model.factors) == 1:
        return table
    groups = Partition.of([table[name] for name in job.by], len(table))
    return table.take(np.lexsort((Partition.of([table["grouping"]], len(table)).codes, groups.codes)))


class _Summed(NamedTuple):
    """Of one target."""

    sums: list[TargetSums]  # over each partition
    status: np.ndarray  # of each group


class Summary:
    def __init__(self, job: Job, target: str | Sequence[str] | None, df_rule: str | None) -> None:
        self.job, self.named = job, target is not None
        self.targets = list(DEFAULT_TARGETS) if target is None else check_targets(job.model, target)
        model = job.model
        counted = not isinstance(model.fixed, str) or model.n_fixed is not None
        known = {"records": True, "fixed": counted, "parameters": counted or model.n_parameters is not None}
        self.df_rule = choose("df rule", df_rule or ("parameters" if known["parameters"] else "records"), DF_RULES)
        if not known[self.df_rule]:
            raise FastresidError(
                f"The df rule {df_rule!r} needs the number of coefficients behind the column {model.fixed!r}. "
                "Set n_fixed in the model, or use the rule 'records'."
            )
        refuse_clashes(job.by, _COLUMNS)

    def _sums(self, batch: Batch, parts: list[Partition], modes: Modes | None) -> dict[str, _Summed]:
        model, out = self.job.model, {}
        optional = [] if self.named else ["marginal"]  # a default that does not exist is skipped, and no failure
        unknown = optional if model.conditional_only else []
        deviance = {t: lacks(model, t, "deviance") is None for t in self.targets if t not in unknown}
        found = sum_up(batch, deviance, parts, modes)
        for target in unknown:
            nothing = [TargetSums(*np.full((3, own.count), np.nan)) for own in parts]
            found[target] = nothing, dict.fromkeys(range(len(batch.status)), NO_POPULATION)
        for target in self.targets:
            (sums, invalid), status = found[target], np.full(len(batch.status), OK, object)
            if target not in optional:
                refuse_alone(batch, target, invalid)
            for group, reason in invalid.items():
                status[group] = SKIPPED + reason if target in optional else reason
            out[target] = _Summed(sums, status)
        return out

    def totals(self, batch: Batch) -> Totals:
        found = self._sums(batch, [batch.groups], None)
        sums: dict[str, Any] = {target: jax.tree.map(batch.by_group, own.sums[0]) for target, own in found.items()}
        sums["n_clusters"] = batch.count_clusters(batch.factors[0]) if batch.factors else np.zeros(len(batch.status))
        return Totals.of(batch, sums, {target: own.status for target, own in found.items()})

    def table(self, totals: Totals) -> pa.Table:
        blocks, n = [], totals.sums["n_records"]
        for target in self.targets:
            status, sums = totals.status(target), totals.sums[target]
            status = np.where((status == OK) & ~np.isfinite(sums.response_square), _OVERFLOW, status)
            clusters = np.where(totals.statuses["group"] == OK, totals.sums["n_clusters"], np.nan)
            counts = {"n_records": n, "n_missing": totals.sums["n_missing"], "n_clusters": clusters}
            statistics = _statistics(sums, n, n - totals.constants[self.df_rule], self.df_rule, status)
            blocks.append({"target": target} | counts | statistics)
        return long_table(totals.labels, blocks)

    def clusters(self, batch: Batch) -> pa.Table:
        modes = conditional_modes(batch, load_of(batch), want_sd=True) if batch.n else None
        results = self._sums(batch, [factor.clusters for factor in batch.factors], modes)
        labels = cluster_labels(batch)
        terms = names(term for factor in batch.factors for term in factor.terms)
        refuse_clashes(labels.column_names, [*_COLUMNS, "grouping", *(f"mode_{term}" for term in terms)])
        tables = []
        for k, factor in enumerate(batch.factors):
            rows, blocks = ClusterRows(batch, factor, labels), []
            effects = rows.effects("mode", terms, modes.b[k] if modes else None)
            if len(batch.factors) == 1:
                effects |= rows.effects("mode_sd", terms, modes.sd if modes else None)
            for target, (sums, statuses) in results.items():
                status = np.where(rows.status == OK, statuses[rows.group], rows.status)
                own = jax.tree.map(rows.placed, sums[k])
                head = {"grouping": factor.name, "target": target, "n_records": rows.n, "n_missing": rows.missing}
                blocks.append(head | effects | _statistics(own, rows.n, rows.n, "records", status))
            tables.append(long_table(rows.labels, blocks).filter(rows.named.repeat(len(blocks))))
        return pa.concat_tables(tables)


def cluster_labels(batch: Batch) -> pa.Table:
    return pa.table(
        {name: clean_labels(name, batch.table[name]) for name in batch.job.by + batch.job.model.cluster_columns}
    )


class ClusterRows:
    """A row for each of a factor's clusters, also for those whose records all lack a value."""

    def __init__(self, batch: Batch, factor: Grouping, labels: pa.Table) -> None:
        columns, self._terms = factor.columns.column_names, factor.terms
        every = Partition.of([labels[name] for name in columns], len(labels), batch.all_groups)
        self._count, self._place = every.count, batch.in_use(every.codes)[factor.clusters.first]
        self.group, self.n = batch.all_groups.at(every.first), self.placed(factor.clusters.sizes, 0)
        status = batch.status[self.group]
        self.status = np.where(status != OK, status, np.where(self.n > 0, OK, NO_RECORDS))
        self.missing = np.where(status == OK, every.sizes - self.n, np.nan)
        heads, shown = labels.take(every.first), batch.job.by + columns
        self.labels = pa.table(
            {
                name: heads[name] if name in shown else pa.nulls(len(heads), heads[name].type)
                for name in heads.column_names
            }
        )
        self.named = np.logical_and.reduce([heads[name].is_valid().to_numpy() for name in columns])  # else no cluster

    def placed(self, values: Any, fill: float = np.nan) -> np.ndarray:
        """From a value for each cluster in use."""
        out = np.full(self._count, fill)
        out[self._place] = values
        return out

    def effects(self, prefix: str, terms: list[str], values: np.ndarray | None) -> dict[str, np.ndarray]:
        """A column for each of the model's terms, from `values` for the factor's own."""
        own = {} if values is None else dict(zip(self._terms, values, strict=True))
        return {f"{prefix}_{t}": np.where(self.status == OK, self.placed(own.get(t, np.nan)), np.nan) for t in terms}


def _statistics(sums: TargetSums, n: np.ndarray, df: np.ndarray, rule: str, status: np.ndarray) -> Any:
    def known(values: Any) -> np.ndarray:
        return np.where(status == OK, values, np.nan)

    with np.errstate(all="ignore"):
        return {
            "pearson_chi2": known(sums.pearson_square),
            "df": known(df),
            "df_rule": rule,
            "dispersion": known(np.where(df > 0, sums.pearson_square / df, np.nan)),
            "deviance": known(np.nan if sums.deviance_square is None else sums.deviance_square),
            "rmse": known(np.sqrt(sums.response_square / n)),
            "mean_resid": known(sums.response / n),
            "status": status,
        }
