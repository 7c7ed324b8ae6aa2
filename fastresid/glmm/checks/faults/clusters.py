"""The random effects: whether they are normal, and spread as far as the model says."""

from typing import Any

import numpy as np

from fastresid.engine.binding.job import Job
from fastresid.glmm.checks.faults.base import Check, Group, Scores, Test, Verdict, View, misplaced, tested
from fastresid.glmm.checks.faults.slope import Cells, Scaling
from fastresid.glmm.checks.records import Records, heads

_FAINT = 1e-4  # the variance of a cluster's score for the shape, against 1 if its effect could be seen exactly


class ClusterCheck(Check):
    stem: str
    target, least_clusters = "marginal", 3

    def __init__(self, job: Job, factor: int, *, known: bool) -> None:
        factors, self.factor, self.known = job.model.factors, factor, known
        self.name = self.stem if len(factors) == 1 else f"{self.stem}:{factors[factor][0].cluster}"

    def count(self, view: View) -> np.ndarray:
        return view.of_clusters(self.factor, np.ones(view.sample.factors[self.factor].clusters.count))

    def hindrance(self, sums: Any, group: Group) -> str | None:
        """The first of `sums` is the count."""
        return f"fewer than {self.least_clusters} clusters" if sums[0] < self.least_clusters else None


class Effects(ClusterCheck):
    stem, least_clusters = "effects", 8

    def scores(self, view: View, inputs: None) -> Scores:
        return Scores([view.of_clusters(self.factor, x) for x in view.shapes[self.factor].bumps])

    def describe(self, view: View, inputs: None) -> tuple[Any, Any]:
        return self.count(view), sum(view.of_clusters(self.factor, x * x) for x in view.shapes[self.factor].bumps)

    def hindrance(self, sums: Any, group: Group) -> str | None:
        faint = "the effects are too small against the records' own noise to show a shape"
        return super().hindrance(sums, group) or (faint if sums[1] < _FAINT * sums[0] else None)

    def verdict(self, test: Test, sums: Any, group: Group) -> Verdict:
        return tested(test, test.statistic, test.expected, misplaced(test, sums[0]))


class Spread(ClusterCheck):
    """The score for the scale of a factor's effects; or where they have none, for a random intercept."""

    stem, form = "cluster_spread", "both sides"

    def __init__(self, job: Job, factor: int, *, known: bool) -> None:
        super().__init__(job, factor, known=known)
        if not known:
            self.absent = "the sd was fitted to these records; if it was not, declare the parameters known"

    def prepare(self, records: Records) -> Cells:
        sample, lacking = records.sample, np.count_nonzero(records.roots[self.factor], axis=(1, 2)) == 0
        return Cells(heads(sample.factors[self.factor].clusters), np.ones(sample.n) * sample.spread(lacking))

    def scores(self, view: View, inputs: Cells) -> Scores:
        products, terms = view.shapes[self.factor].products, range(1, len(view.sample.factors[self.factor].z) + 1)
        squares = products if len(products) == 1 else [products[k * (k + 1) // 2 - 1] for k in terms]
        score = view.of_clusters(self.factor, np.sum(squares, axis=0))
        return Scores([score + inputs.score(view, self.factor) if inputs.x.any() else score])

    def describe(self, view: View, inputs: Cells) -> tuple[Any, Scaling]:
        return self.count(view), Scaling.of(view)

    def verdict(self, test: Test, sums: Any, group: Group) -> Verdict:
        """In the first term's sd, which one step of a fit would change."""
        sd = float(np.linalg.norm(group.roots[self.factor][0]))
        change = 2 * sd * sd * test.excess[0] / test.covariance[0, 0] if sd else sums[1].variance(test)
        shown = np.sqrt(max(sd * sd + change, 0.0))
        return tested(test, shown, sd, shown - sd)
