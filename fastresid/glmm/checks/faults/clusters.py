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
        step = np.linalg.lstsq(test.covariance, test.excess, rcond=1e-9)[0]
        return tested(test, test.statistic, test.df, misplaced(test, float(np.linalg.norm(step))))


class Spread(ClusterCheck):
    """The score for the variance of a random intercept."""

    stem, form = "cluster_spread", "both sides"

    def __init__(self, job: Job, factor: int, *, known: bool) -> None:
        super().__init__(job, factor, known=known)
        terms = [term for effect in job.model.factors[factor] for term in effect.parsed_terms]
        self._intercept = next((k for k, term in enumerate(terms) if not term), None)
        if not known and self._intercept is not None:
            self.absent = "the sd was fitted to these records; if it was not, declare the parameters known"

    def prepare(self, records: Records) -> Cells:
        return Cells(heads(records.sample.factors[self.factor].clusters), np.ones(records.sample.n))

    def scores(self, view: View, inputs: Cells) -> Scores:
        return Scores([inputs.score(view, self.factor)])

    def describe(self, view: View, inputs: Cells) -> tuple[Any, Scaling]:
        return self.count(view), Scaling.of(view)

    def verdict(self, test: Test, sums: Any, group: Group) -> Verdict:
        sd = 0.0 if self._intercept is None else float(np.linalg.norm(group.roots[self.factor][self._intercept]))
        shown = np.sqrt(max(sd * sd + sums[1].variance(test), 0.0))
        return tested(test, shown, sd, shown - sd)
