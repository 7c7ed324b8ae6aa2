"""Record-level results for a batch, under each target."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.binding.ordering import sequence
from fastresid.engine.device.runtime import per_record
from fastresid.engine.execution.layout import bounds_of
from fastresid.engine.execution.modes import Modes, conditional_modes
from fastresid.engine.execution.tables import tabulate
from fastresid.engine.heldout.integrate import Integration, Series
from fastresid.errors import FastresidError
from fastresid.kernels.families import is_linear_gaussian
from fastresid.kernels.predictive import Record
from fastresid.kernels.residuals import from_integrals, needs_spread, residuals

_LOG_MAX = np.log(np.finfo(float).max)
HELD_OUT = ("loo", "sequential")


class Outcome(NamedTuple):
    values: dict[str, np.ndarray]  # by kind, for the records in use
    invalid: dict[int, str]  # the groups for which the target does not exist, and why
    order: np.ndarray | None = None  # of a sequential target's records, unless they were in order already


def evaluate(batch: Batch, target: str, kinds: Sequence[str], modes: Modes | None = None) -> Outcome:
    """Besides the public kinds there is "zero", the probability of a zero."""
    if not batch.n:
        return Outcome({kind: np.empty(0) for kind in kinds}, {})
    if target == "conditional":
        return _direct(batch, target, kinds, (modes or conditional_modes(batch)).eta)
    if target == "typical" or not batch.factors:
        return _direct(batch, target, kinds, batch.eta)
    direct = [kind for kind in kinds if target == "marginal" and kind != "quantile"]
    values, invalid, order = _direct(batch, target, direct, batch.eta, batch.sd)
    if rest := [kind for kind in kinds if kind not in direct]:
        order = (
            sequence(batch) if target == "sequential" else batch.factors[0].clusters.order if target == "loo" else None
        )
        values |= _integrated(batch, target, rest, order, invalid)
    return Outcome(values, invalid, order)


def _uniforms(batch: Batch, kinds: Sequence[str]) -> np.ndarray | None:
    return batch.keys.uniforms("randomising") if "quantile" in kinds and batch.job.family.discrete else None


def _table(batch: Batch, kinds: Sequence[str], sd: Any) -> np.ndarray | None:
    """Of the marginal moments, if the records are many, share an sd, and all lie where it holds."""
    job = batch.job
    if sd is None or np.ndim(sd) or not job.link.integrated or job.runtime.block_for(batch.n) < job.runtime.block:
        return None
    table = tabulate(job.runtime, job.link, float(sd), needs_spread(job.family, batch.data, kinds))
    return table.coefficients if table.low <= batch.eta_range[0] and batch.eta_range[1] < table.high else None


def _direct(batch: Batch, target: str, kinds: Sequence[str], eta: np.ndarray, sd: Any = None) -> Outcome:
    job = batch.job
    if not kinds and not job.link.limits(job.family.means):
        return Outcome({}, {})
    data = batch.distribution if "quantile" in kinds else batch.data
    static = (job.family, job.link, tuple(kinds))
    table = _table(batch, kinds, sd)
    light = "quantile" not in kinds and (sd is None or table is not None or not job.link.integrated)
    args = data, eta, sd, _uniforms(batch, kinds), table
    values, invalid = job.runtime.over_records(residuals, static, batch.n, *args, light=light)

    def words(record: int) -> str:
        where = f"the predictor is {eta[record]:g} in {batch.locate(record)}"
        if sd is None:
            return f"invalid mean: {where}, which gives no {job.family} mean under the {job.link} link"
        return (
            f"no {target} expectation: {where} with sd {np.broadcast_to(sd, batch.n)[record]:g}, so over 1e-10 of the "
            f"random effects give no {job.family} mean under the {job.link} link"
        )

    if job.link.name == "log" and eta.max() + (0 if sd is None else np.max(sd) ** 2 / 2) > _LOG_MAX:
        too_large = eta + (0 if sd is None else sd * sd / 2) > _LOG_MAX
        batch.fail(
            batch.reasons(
                too_large, lambda record: f"overflow: the {target} mean in {batch.locate(record)} is over 1e308"
            )
        )
    if "quantile" in kinds:
        fail_inexact(batch, target, ~np.isfinite(values["quantile"]) & (True if invalid is None else ~invalid))
    return Outcome(values, {} if invalid is None else batch.reasons(invalid, words))


def fail_inexact(batch: Batch, target: str, records: np.ndarray) -> None:
    def words(record: int) -> str:
        return f"inexact: the {target} distribution in {batch.locate(record)} is too extreme to compute accurately"

    batch.fail(batch.reasons(records, words))


def _integrated(
    batch: Batch, target: str, kinds: Sequence[str], order: np.ndarray | None, invalid: dict[int, str]
) -> dict[str, np.ndarray]:
    job, factor = batch.job, batch.factors[0]
    if target == "marginal":  # each record is the first of a new cluster, with one term
        z, sizes, root = (None,), np.ones(batch.n, int), np.broadcast_to(batch.sd, batch.n)[:, None, None]
    else:
        z, sizes, root = tuple(factor.z), factor.clusters.sizes, batch.cluster_roots(factor).transpose(2, 0, 1)  # type: ignore[assignment]
    if invalid:  # spare the attempts at integrals that do not exist
        usable = batch.groups.spread(~np.isin(batch.live, list(invalid)))
        order = np.flatnonzero(usable) if order is None else order[usable[order]]
        kept = usable if target == "marginal" else usable[factor.clusters.first]
        sizes, root = sizes[kept], root[kept]
    if not len(sizes):
        return {kind: np.full(batch.n, np.nan) for kind in kinds}

    records = Record(batch.distribution, batch.eta, z, _uniforms(batch, kinds))
    records = records if order is None else per_record(lambda x: x[order], records)
    needs = {"moments": set(kinds) - {"quantile", "zero"}, "tail": "quantile" in kinds, "zero": "zero" in kinds}
    wanted = () if is_linear_gaussian(job.family, job.link) else tuple(key for key, needed in needs.items() if needed)
    sums, failed = Integration(job, Series(records, bounds_of(sizes), root), target == "loo", wanted).run()
    values = job.runtime.over_records(from_integrals, (job.family, tuple(kinds)), len(failed), records.d, sums)

    def restored(sorted_values: np.ndarray) -> np.ndarray:
        if order is None:
            return sorted_values
        out = np.zeros(batch.n, sorted_values.dtype)
        out[order] = sorted_values
        return out

    fail_inexact(batch, target, restored(failed))
    return {kind: restored(column) for kind, column in values.items()}


def refuse_alone(batch: Batch, target: str, invalid: dict[int, str]) -> None:
    """Without groups there is nothing to go on with, so a target that does not exist refuses the input."""
    if invalid and not batch.job.by and batch.status[0] == OK:
        remedy = "Check the model's link" if target == "conditional" else "Use the conditional target"
        raise FastresidError(f"Cannot compute the {target} target ({invalid[0]}). {remedy}.")
