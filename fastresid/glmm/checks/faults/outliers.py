"""Outliers: many records far from what the others predict, or a single gross one; and the list of them."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import special

from fastresid.engine.binding.batch import Batch
from fastresid.engine.device.runtime import per_record
from fastresid.errors import names
from fastresid.glmm.checks.faults.base import Check, Group, Verdict, View
from fastresid.glmm.checks.faults.dispersion import is_binary
from fastresid.glmm.residuals import copied_columns
from fastresid.kernels.likelihood.means import OUTLIER_RATE
from fastresid.kernels.numerics.segments import Largest
from fastresid.kernels.residuals import Predictor, residuals

OUTLIER = float(-special.ndtri(OUTLIER_RATE / 2))
_NEARLY_SURE = float(special.ndtri((1 + OUTLIER_RATE) / 2))


class _Sums(NamedTuple):
    n: Any
    beyond: Any
    largest: Largest
    possible: Any  # records that could be outliers


class Outliers(Check):
    name, target, tails = "outliers", "loo", True

    def describe(self, view: View, inputs: None) -> _Sums:
        size = np.abs(view.terms.score)
        # A binary outcome's tail is half its chance, so a score near 0 means that the other outcome is unlikely.
        possible = (size > OUTLIER) | (size < _NEARLY_SURE) if is_binary(view.sample.job) else np.ones(len(size))
        return _Sums(
            view.parts.sizes * 1.0, view.total(view.terms.beyond), Largest(view.parts.max(size)), view.total(possible)
        )

    def hindrance(self, sums: _Sums, group: Group) -> str | None:
        return None if sums.possible else "no binary outcome is unlikely enough to be one"

    def direct(self, sums: _Sums, group: Group) -> Verdict:
        """The count and the largest, each at half the level."""
        n, count = sums.n, sums.beyond
        of_count = special.betainc(count, n - count + 1, OUTLIER_RATE) if count >= 1 else 1.0
        of_largest = -np.expm1(n * np.log1p(-min(2 * special.ndtr(-sums.largest.value), 1 - 1e-16)))
        above = np.minimum(2 * np.minimum(of_count, of_largest), 1.0)
        return Verdict(count, n * OUTLIER_RATE, count / (n * OUTLIER_RATE), None, above)


def listing(view: View, most: int | None) -> pa.Table:
    """A piece's most extreme records."""
    z, source, job = view.terms.score, view.piece.source, view.sample.job
    found = np.flatnonzero(np.abs(z) > OUTLIER)
    found = found[np.argsort(-np.abs(z[found]), kind="stable")[:most]]
    batch, places, mean = source.batch, source.places(view.piece.records[found]), np.empty(0)
    if len(found):
        data, at = per_record(lambda x: x[found], (view.sample.d, Predictor(view.sample.offset)))
        mean = job.runtime.over_records(residuals, (job.family, job.link, ("mean",)), len(found), data, at)["mean"]
    return listed(batch, places, mean, z[found])


def listed(batch: Batch, places: np.ndarray, mean: np.ndarray, z: np.ndarray) -> pa.Table:
    rows = places if batch.rows is None else batch.rows[places]
    context = names(filter(None, [*copied_columns(batch.job), batch.job.model.order]))
    columns = {name: batch.table[name].take(rows) for name in context if name != "row"}
    return pa.table({"row": batch.start + rows} | columns | {"typical_mean": mean, "quantile_resid": z})


def most_extreme(listings: list[pa.Table], most: int | None) -> pa.Table:
    table = pa.concat_tables([each for each in listings if len(each)] or listings[:1], promote_options="default")
    return table.take(np.lexsort((table["row"].to_numpy(), -np.abs(table["quantile_resid"].to_numpy())))[:most])
