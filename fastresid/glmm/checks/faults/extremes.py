"""An outlying cluster: the one that would gain most if its effects were free of their distribution."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fastresid.engine.binding.job import Job
from fastresid.glmm.checks.faults.base import LEVEL, Group, Verdict, View
from fastresid.glmm.checks.faults.clusters import ClusterCheck
from fastresid.glmm.checks.faults.dispersion import is_binary
from fastresid.io.values.labels import describe
from fastresid.kernels.likelihood.tile import record_derivatives

_NAMED = 4.0  # a cluster's square must be larger for it to be worth naming


class _Squares(NamedTuple):
    """A cluster's square is twice that gain in log-likelihood. Under the model it is about chi-squared."""

    clusters: Any
    total: Any
    largest: Any
    ceiling: Any  # no outcomes could give a larger one
    label: Any  # of the cluster that has the largest


def _derivatives(view: View, eta: np.ndarray, *orders: int) -> list[np.ndarray]:
    """Of each record's log density in the predictor."""
    job = view.sample.job
    static = job.family, job.link, (), tuple((0,) * order for order in orders)
    return list(job.runtime.over_records(record_derivatives, static, len(eta), view.sample.d, eta))


class Extremes(ClusterCheck):
    stem = "cluster_extremes"

    def __init__(self, job: Job, factor: int, *, known: bool) -> None:
        super().__init__(job, factor, known=known)
        self._terms = sum(len(effect.terms) for effect in job.model.factors[factor])
        self._caution = 2.0 if job.family.discrete else 1.0  # the square is rough where a cluster has few events

    def _squares(self, view: View) -> np.ndarray:
        (clusters, z), u = view.sample.factors[self.factor], view.posterior.u[self.factor]
        along = view.posterior.shift(self.factor) if len(z) > 1 else z[0]
        derivatives = enumerate(_derivatives(view, view.posterior.eta, 1, 2, 3), 1)
        slope, bend, twist = (clusters.sum(x if along is None else x * along**k) for k, x in derivatives)
        # The gain of a likelihood whose curvature changes exponentially, as a Poisson count's does.
        r = np.clip(-slope * twist / (bend * bend), -1.0, 1e12)
        shape = np.where(np.abs(r) > 1e-4, 2 * (special.xlog1py(1 + r, r) - r) / (r * r), 1.0)
        return np.asarray((u * u).sum(axis=0) + np.where(bend < 0, -slope * slope / bend * shape, 0.0))

    def _ceiling(self, view: View) -> np.ndarray:
        """A binary cluster can gain no more than its least likely outcomes lose at an effect of 0."""
        if not is_binary(view.sample.job):
            return np.full(view.parts.count, np.inf)
        clusters = view.sample.factors[self.factor].clusters
        (log_chance,) = _derivatives(view, view.posterior.eta - view.posterior.shift(self.factor), 0)
        return view.parts.max(clusters.spread(-2 * clusters.sum(np.minimum(log_chance, np.log(-np.expm1(log_chance))))))

    def describe(self, view: View, inputs: None) -> _Squares:
        squares, first, source = self._squares(view), view.sample.factors[self.factor].clusters.first, view.piece.source
        part, largest, labels = view.parts.at(first), np.zeros(view.parts.count), np.full(view.parts.count, "", object)
        np.maximum.at(largest, part, squares)
        for cluster in np.flatnonzero((squares == largest[part]) & (squares > _NAMED)):
            place = source.places(view.piece.records[first[cluster]])
            labels[part[cluster]] = describe(source.batch.factors[self.factor].columns, int(place))
        return _Squares(self.count(view), view.of_clusters(self.factor, squares), largest, self._ceiling(view), labels)

    def joined(self, first: _Squares, second: _Squares) -> _Squares:
        label = np.where(second.largest > first.largest, second.label, first.label)
        return _Squares(*map(np.add, first[:2], second[:2]), *map(np.maximum, first[2:4], second[2:4]), label)  # type: ignore[call-arg]

    def _p_value(self, sums: _Squares, square: float) -> float:
        """An outlying cluster widens a fitted sd, so it is held against the others alone, as in Grubbs's test."""
        count, terms = sums.clusters, self._terms
        if self.known:
            chance = special.chdtrc(terms, square)
        else:
            share = square * count / (count - 1) / max(sums.total, count * terms)
            chance = special.betaincc(terms / 2, terms * (count - 2) / 2, np.minimum(share, 1 - 1 / count**2))
        return float(-np.expm1(count * np.log1p(-np.minimum(self._caution * chance, 1 - 1e-16))))

    def hindrance(self, sums: _Squares, group: Group) -> str | None:
        if few := super().hindrance(sums, group):
            return few
        return "no cluster has enough records to stand out" if self._p_value(sums, sums.ceiling) > LEVEL else None

    def direct(self, sums: _Squares, group: Group) -> Verdict:
        size, median = np.sqrt(sums.largest), special.chdtri(self._terms, -np.expm1(np.log(0.5) / sums.clusters))
        return Verdict(size, np.sqrt(median), size, None, self._p_value(sums, sums.largest), sums.label or None)
