"""Outliers: many extreme residuals, or a single gross one; and the list of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special

from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.device.runtime import per_record
from fastresid.errors import names
from fastresid.glmm.checks.evidence import Check, Residuals, Verdict, at_least
from fastresid.glmm.residuals import copied_columns
from fastresid.kernels.numerics.segments import Largest
from fastresid.kernels.residuals import Predictor, residuals

RATE = 0.001
OUTLIER = float(-special.ndtri(RATE / 2))


class _Sums(NamedTuple):
    beyond: Any
    largest: Largest


def _either(count: Verdict, largest: np.ndarray) -> Verdict:
    """Each at half the level."""
    return Verdict(count.statistic, count.expected, None, np.minimum(2 * np.minimum(count.above, largest), 1.0))


class Outliers(Check):
    name = "outliers"

    @staticmethod
    def terms(residuals: Residuals, inputs: None) -> _Sums:
        size = jnp.abs(residuals.z)
        return _Sums(jnp.where(size > OUTLIER, 1.0, 0.0), Largest(size))

    def statistics(self, design: np.ndarray, sums: _Sums) -> list[np.ndarray]:
        return [sums.beyond, sums.largest.value]

    def simulated(self, verdicts: Sequence[Verdict]) -> Verdict:
        return _either(verdicts[0], verdicts[1].above)

    def exact(self, design: np.ndarray, sums: _Sums, parameters: np.ndarray) -> Verdict:
        count = Verdict(sums.beyond, design * RATE, None, at_least(sums.beyond, design, RATE))
        return _either(count, -np.expm1(design * np.log1p(-2 * special.ndtr(-sums.largest.value))))


def listing(batch: Batch, z: np.ndarray, target: str, most: int | None) -> pa.Table:
    """A batch's most extreme records, outside the groups that failed."""
    job, found = batch.job, np.flatnonzero(np.abs(z) > OUTLIER)
    found = found[batch.status[batch.live[batch.groups.at(found)]] == OK]
    found = found[np.argsort(-np.abs(z[found]), kind="stable")[:most]]
    rows, mean = found if batch.rows is None else batch.rows[found], np.empty(0)
    if len(found):
        data, at = per_record(lambda x: x[found], (batch.data, Predictor(batch.eta)))
        mean = job.runtime.over_records(residuals, (job.family, job.link, ("mean",)), len(found), data, at)["mean"]
    context = names(filter(None, [*copied_columns(job), job.model.order]))
    columns = {name: batch.table[name].take(rows) for name in context if name != "row"}
    results = {"typical_mean": mean, f"{target}_quantile_resid": z[found]}
    return pa.table({"row": batch.start + rows} | columns | results)


def most_extreme(listings: list[pa.Table], most: int | None) -> pa.Table:
    """Where groups differ in their target, each target has a column."""
    table = pa.concat_tables([each for each in listings if len(each)] or listings[:1], promote_options="default")
    z = pc.coalesce(*(table[name] for name in table.column_names[table.column_names.index("typical_mean") + 1 :]))
    return table.take(np.argsort(-np.abs(z.to_numpy()), kind="stable")[:most])
