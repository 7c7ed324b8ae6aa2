"""The log-likelihood of a model as it is given."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastresid.engine import stream
from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.binding.job import Job
from fastresid.engine.execution.layout import units_of
from fastresid.engine.likelihood import laplace, quadrature
from fastresid.engine.likelihood.sample import Sample, Values
from fastresid.errors import FastresidError
from fastresid.glmm.fitting.methods import chosen_method, refuse_crowded, takes_quadrature
from fastresid.glmm.requests import refuse_clashes, require_population
from fastresid.glmm.summarize import ClusterRows, cluster_labels
from fastresid.glmm.totals import Totals, long_table, merge
from fastresid.model.files import ModelLike
from fastresid.settings import Settings

_COLUMNS = ("n_records", "n_missing", "loglik", "method", "status")
_NOT_FINITE = "inexact: the likelihood is 0, or too extreme to compute accurately"


def loglik(
    records: Any,
    model: ModelLike | None = None,
    *,
    by: str | Sequence[str] | None = None,
    estimates: Any = None,
    method: str = "auto",
    per_cluster: bool = False,
    device: Any = None,
    threads: int | None = None,
    encoding: str | None = None,
) -> pa.Table:
    """The marginal log-likelihood of each group, with every constant.

    method: auto, quadrature or laplace, as for `fit`. The result names the one that was used.
    per_cluster: one row for each cluster; of the outermost factor, if they are nested.

    The other arguments are those of `residuals`. `status` is "ok", or says why a row has no result.
    """
    job = Job.open(records, model, Settings(device, threads, encoding), by=by, estimates=estimates).without_modes()
    name = chosen_method(job.model, method)
    require_population(job.model, "likelihoods")
    refuse_clashes([*job.by, *job.model.cluster_columns * per_cluster], _COLUMNS)
    if per_cluster:
        if not job.model.random:
            raise FastresidError("A likelihood per cluster needs a model with random effects.")
        return stream.run(job, lambda batch: _of_clusters(batch, name), pa.concat_tables)
    totals = stream.run(job, lambda batch: Totals.of(batch, {"loglik": _of_groups(batch, name)}, {}), merge)
    counts = {key: totals.sums[key] for key in _COLUMNS[:2]}
    return long_table(totals.labels, [counts | _results(totals.sums["loglik"], name, totals.status("group"))])


def _results(values: np.ndarray, method: str, status: np.ndarray) -> dict[str, Any]:
    status = np.where((status == OK) & ~np.isfinite(values), _NOT_FINITE, status)
    return {"loglik": np.where(status == OK, values, np.nan), "method": method, "status": status}


def _of_units(batch: Batch, method: str) -> np.ndarray:
    """In the batch's own order."""
    sample, values = Sample.of(batch, sort=False), Values.of(batch)
    if method != "laplace" and takes_quadrature(batch.job.model):
        return quadrature.by_cluster(sample, values)
    refuse_crowded(batch, sample)
    out = np.empty(laplace.units_in(sample).count)
    for units, lot in laplace.lots(sample):
        out[units] = lot.evaluate(values, None)[0]
    return out


def _of_groups(batch: Batch, method: str) -> np.ndarray:
    count = len(batch.status)
    if not batch.n:
        return np.zeros(count)
    if not batch.factors:
        return quadrature.by_group(Sample.of(batch), Values.of(batch), None, np.zeros(count, int)).value
    units = units_of([factor.clusters for factor in batch.factors], batch.groups)
    return np.bincount(batch.live[batch.groups.at(units.first)], _of_units(batch, method), count)


def _of_clusters(batch: Batch, method: str) -> pa.Table:
    outer = min(batch.factors, key=lambda factor: factor.clusters.count)
    if batch.n and units_of([factor.clusters for factor in batch.factors], batch.groups) is not outer.clusters:
        raise FastresidError(
            "The factors are crossed, so no cluster has a likelihood of its own. Leave out per_cluster."
        )
    rows = ClusterRows(batch, outer, cluster_labels(batch))
    values = rows.placed(_of_units(batch, method) if batch.n else [])
    block = {"n_records": rows.n, "n_missing": rows.missing} | _results(values, method, rows.status)
    return long_table(rows.labels, [block]).filter(rows.named)
