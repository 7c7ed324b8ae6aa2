"""A missing random slope: the score for its variance. For a factor, that of an effect for each cluster and level."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastresid.engine.binding.job import Job
from fastresid.glmm.checks.faults.base import Check, Group, Scores, Test, Verdict, View, tested
from fastresid.glmm.checks.records import Records, heads
from fastresid.io.values.partition import Partition
from fastresid.kernels.likelihood.means import Pairs


class Cells(NamedTuple):
    """The records that would share one new random effect, which `x` multiplies."""

    head: np.ndarray
    x: np.ndarray

    def score(self, view: View, k: int) -> np.ndarray:
        """For the effect's variance, if the cells lie within factor k's clusters."""
        products = view.pairs(k, Pairs(self.head, self.x, self.head, self.x))
        return view.total(products + self.x * self.x * view.terms.curvature)


class Scaling(NamedTuple):
    residuals: Any
    slopes: Any

    @staticmethod
    def of(view: View) -> "Scaling":
        return Scaling(view.total(view.square), view.total(view.terms.slope**2))

    def variance(self, test: Test) -> float:
        """Of the new effect, by one step of a fit."""
        k = test.largest
        return float(2 * test.excess[k] / test.covariance[k, k] * self.residuals / self.slopes)


class _Sums(NamedTuple):
    scaling: Scaling
    varying: list[Any]  # for each factor, the clusters within which the covariate varies
    sharing: Any  # records that share a cell with an earlier one


class Slope(Check):
    form = "highest"

    def __init__(self, job: Job, covariate: str) -> None:
        self.name, self._covariate, factors = f"slope:{covariate}", covariate, job.model.factors
        taken = [{part.column for e in effects for term in e.parsed_terms for part in term} for effects in factors]
        self._factors = {k: effects[0].cluster for k, effects in enumerate(factors) if covariate not in taken[k]}
        if not self._factors:
            self.absent = "the model has this slope"

    def prepare(self, records: Records) -> list[Cells]:
        own, found = records.standard[self._covariate], []
        x = 0.0 if own.x is None else own.x
        for clusters in (records.sample.factors[k].clusters for k in self._factors):
            cells = clusters if own.level is None else Partition.of([pa.array(own.level)], clusters.n, clusters)
            values = np.where(own.present > 0, x if own.level is None else x + own.level, np.nan)
            varies = clusters.reduce(np.fmax, values) - clusters.reduce(np.fmin, values) > 1e-9
            found.append(
                Cells(heads(cells), (x if own.level is None else x + (own.level > 0)) * clusters.spread(varies))
            )
        return found

    def scores(self, view: View, inputs: list[Cells]) -> Scores:
        zero = np.zeros(view.parts.count)
        return Scores(
            [own.score(view, k) if own.x.any() else zero for k, own in zip(self._factors, inputs, strict=True)]
        )

    def describe(self, view: View, inputs: list[Cells]) -> _Sums:
        factors = [view.sample.factors[k].clusters for k in self._factors]
        varying = [
            view.of_clusters(k, x.max(own.x != 0)) for k, x, own in zip(self._factors, factors, inputs, strict=True)
        ]
        return _Sums(Scaling.of(view), varying, sum(view.total((own.x != 0) & (own.head > 0)) for own in inputs))

    def hindrance(self, sums: _Sums, group: Group) -> str | None:
        if not any(sums.varying):
            return "the covariate does not vary within clusters"
        return None if sums.sharing else "no cluster has two records at one level"

    def verdict(self, test: Test, sums: _Sums, group: Group) -> Verdict:
        sd = np.sqrt(max(sums.scaling.variance(test), 0.0)) / (group.scales[self._covariate].sd[group.row] or 1.0)
        verdict = tested(test, test.statistic, 0.0, sd, f"by {list(self._factors.values())[test.largest]}")
        return verdict._replace(echo=(2 * sums.varying[test.largest]) ** -0.5)
