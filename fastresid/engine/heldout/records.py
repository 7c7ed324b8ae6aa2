"""Puts a batch's records in the order of conditioning, integrates them, and puts the results back."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fastresid.engine.binding.batch import Batch
from fastresid.engine.device.runtime import per_record
from fastresid.engine.execution.direct import uniforms
from fastresid.engine.execution.layout import bounds_of
from fastresid.engine.heldout.integrate import Forecast, Integration, Series
from fastresid.kernels.families.base import is_linear_gaussian
from fastresid.kernels.predictive import Record
from fastresid.kernels.residuals import from_integrals
from fastresid.model.covariance import Roots


def integrated(
    batch: Batch, target: str, kinds: Sequence[str], invalid: Collection[int], seen: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """The kinds by record. Groups that are `invalid` have no such target, and are spared the attempt.

    If only some records are `seen`, the results are for the others, each given all that are seen in its cluster.
    """
    job, factor = batch.job, batch.factors[0]
    z: tuple[Any, ...]
    root: np.ndarray | Roots
    if target == "marginal":  # each record is the first of a new cluster, with one term
        order, z, sizes, root = None, (None,), np.ones(batch.n, int), np.broadcast_to(batch.sd, batch.n)[:, None, None]
    else:
        order = batch.sequence if target == "sequential" else factor.clusters.order
        order = order if seen is None else np.lexsort((~seen, factor.clusters.codes))
        z, sizes, root = tuple(factor.z), factor.clusters.sizes, batch.cluster_roots(factor)
    if invalid:
        usable = batch.groups.spread(~np.isin(batch.live, list(invalid)))
        order = np.flatnonzero(usable) if order is None else order[usable[order]]
        kept = usable if target == "marginal" else usable[factor.clusters.first]
        sizes, root = sizes[kept], root[kept]
    if not len(sizes) or (seen is not None and seen[order].all()):
        return {kind: np.full(batch.n, np.nan) for kind in kinds}

    records = Record(batch.distribution, batch.eta, z, uniforms(batch, kinds))
    records = records if order is None else per_record(lambda x: x[order], records)
    needs = {"moments": set(kinds) - {"quantile", "zero", "log_density"}, "tail": "quantile" in kinds}
    needs |= {"zero": "zero" in kinds, "density": "log_density" in kinds}
    wanted = () if is_linear_gaussian(job.family, job.link) else tuple(key for key, needed in needs.items() if needed)
    series = Series(records, bounds_of(sizes), root)
    if seen is None:
        sums, failed = Integration(job, series, wanted, leave_out=target == "loo").run()
    else:
        sums, failed = Forecast(job, series, wanted, leave_out=False, seen=seen[order]).run()
    values = job.runtime.over_records(from_integrals, (job.family, tuple(kinds)), len(failed), records.d, sums)

    def restored(sorted_values: np.ndarray) -> np.ndarray:
        if order is None:
            return sorted_values
        out = np.zeros(batch.n, sorted_values.dtype)
        out[order] = sorted_values
        return out

    batch.fail_inexact(target, restored(failed))
    return {kind: restored(column) for kind, column in values.items()}
