"""The shape that every check shares.

A check gives scores, whose totals have mean 0 under the model. They are taken of the observed records and of simulated
ones, and `reference.py` tests them. The check then turns that test into a verdict.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fastresid.engine.binding.batch import OK
from fastresid.engine.likelihood.posterior import Posterior
from fastresid.glmm.checks.covariates import Scale
from fastresid.glmm.checks.records import Piece, Records
from fastresid.glmm.totals import SKIPPED
from fastresid.io.values.partition import Partition
from fastresid.kernels.likelihood.means import Pairs
from fastresid.kernels.numerics.segments import combined

LEVEL = 0.05
_ROUNDING = 1e-12  # an effect with no variance has shapes of 0, but for this


class View:
    """A piece under the model. Its totals have a value for each of `parts`."""

    def __init__(self, piece: Piece, parts: Partition, nodes: int, *, tails: bool) -> None:
        self.piece, self.sample, self.standard = piece, piece.sample, piece.standard
        self.parts, self._nodes = parts, nodes
        self.posterior = Posterior(piece.sample, piece.source.roots, piece.source.lead)
        self.terms, self.shapes = self.posterior.means(nodes, tails=tails)

    def total(self, values: np.ndarray) -> np.ndarray:
        return self.parts.sum(values)

    def by_level(self, values: np.ndarray, level: np.ndarray | None, count: int) -> list[np.ndarray]:
        """A total for each level from 1 to `count`."""
        if level is None:
            return []
        cells = level.astype(np.intp) * self.parts.count + self.parts.codes
        return list(np.bincount(cells, values, (count + 1) * self.parts.count).reshape(count + 1, -1)[1:])

    def of_clusters(self, k: int, values: np.ndarray) -> np.ndarray:
        """The total of a value for each cluster of factor k."""
        values, clusters = np.where(np.abs(values) < _ROUNDING, 0.0, values), self.sample.factors[k].clusters
        return (
            values if clusters is self.parts else np.bincount(self.parts.at(clusters.first), values, self.parts.count)
        )

    def unconverged(self) -> np.ndarray:
        """How many clusters' modes were not found."""
        lost = (self.of_clusters(k, np.isnan(u[0]) * 1.0) for k, u in enumerate(self.posterior.u))
        return sum(lost, np.zeros(self.parts.count))

    def pairs(self, k: int | None, pairs: Pairs) -> np.ndarray:
        """By record, its residual times the total that it meets. The cells lie within factor k's clusters, if any."""
        if k is not None and k == self.posterior.lead:
            return self.posterior.pairs(self._nodes, pairs)
        # Across clusters the slopes serve as they are: scaled, they would no longer add up to a cluster's effect.
        residual, places = self.terms.slope if k is None else self.terms.residual, np.arange(self.sample.n)
        cells = np.bincount(places - pairs.put, residual * pairs.put_weight, self.sample.n)
        return residual * (cells[places - pairs.get] * pairs.get_weight).reshape(-1, self.sample.n).sum(axis=0)

    @functools.cached_property
    def square(self) -> np.ndarray:
        """Of each residual. Less `spread`, it is what the model expects of that square."""
        return self.terms.residual**2

    def own_scores(self) -> list[np.ndarray]:
        """For the model's own parameters, or combinations that stand for them."""
        terms, sample = self.terms, self.sample
        scores = [self.total(terms.slope if x is None else x * terms.slope) for x in sample.x]
        for k, (shapes, effects) in enumerate(zip(self.shapes, sample.job.model.factors, strict=True)):
            owner = [j if e.correlation else (j, term) for j, e in enumerate(effects) for term in e.terms]
            free = [a == b for j, a in enumerate(owner) for b in owner[: j + 1]]
            scores += [self.of_clusters(k, x) for x, is_free in zip(shapes.products, free, strict=False) if is_free]
        # A parameter that differs between records is taken to have been fitted up to a factor.
        sizes = [np.abs(x) if x.ndim else 1.0 for _, x in sorted(sample.d.parameters.items())]
        return scores + [self.total(x * size) for x, size in zip(terms.own, sizes, strict=True)]


class Scores(NamedTuple):
    tested: Sequence[np.ndarray] = ()
    given: Sequence[np.ndarray] = ()  # further ones to allow for, as the model's own are


def _p_value(below: float | None, above: float) -> float:
    return above if below is None else min(2 * min(below, above), 1.0)


class Test(NamedTuple):
    """Of one check's scores in one group, after allowing for the others."""

    statistic: float  # in standard deviations; or for several scores together, a sum of their squares
    signed: bool  # whether it is the former
    df: int  # how many scores were left to test
    expected: float
    below: float | None  # the chance of a statistic this low; None if only a high one is a fault
    above: float
    excess: np.ndarray  # of each score over its expectation
    covariance: np.ndarray
    largest: int  # the score that lies furthest out, of those that are judged apart

    @property
    def p_value(self) -> float:
        return _p_value(self.below, self.above)


class Verdict(NamedTuple):
    """One row of the table."""

    statistic: float = np.nan
    expected: float = np.nan
    effect: float = np.nan
    below: float | None = None
    above: float = np.nan
    detail: str | None = None
    side: str | None = None  # if the statistic does not tell it
    status: str = OK
    echo: float = 0.0  # what a trend in its covariate adds to its statistic, for each unit of that trend's own
    lead: int | None = None  # its rank among the group's flagged checks

    @property
    def p_value(self) -> float:
        return _p_value(self.below, self.above)

    @property
    def direction(self) -> str:
        """The statistic's side of its expectation; but if the check rejects, the side that it rejects on."""
        is_low = self.below is not None and self.below < self.above
        return self.side or (
            "low" if (is_low if self.p_value <= LEVEL else self.statistic <= self.expected) else "high"
        )


def skipped(reason: str) -> Verdict:
    return Verdict(status=SKIPPED + reason)


def tested(test: Test, statistic: float, expected: float, effect: float, detail: str | None = None) -> Verdict:
    return Verdict(statistic, expected, effect, test.below, test.above, detail)


class Group(NamedTuple):
    """What a verdict may need to know of its group."""

    row: int
    records: float
    scales: dict[str, Scale]
    roots: list[np.ndarray]


class Check:
    name: str
    target = "conditional"
    # How its scores are judged: together; together, but a single one on both sides; or each apart, if it is high.
    form: Literal["joint", "both sides", "highest"] = "joint"
    least = 1e-2  # of a score's variance: with less left by the model's own scores, quadrature's error would show
    emphasis: Sequence[float] | None = None  # on each score that is judged with others, if not the same
    tails = False  # whether it needs the CDF
    absent: str | None = None  # why the model can have no such check

    def prepare(self, records: Records) -> Any:
        """Arrays by record that do not depend on outcomes. They come back as `inputs`."""

    def scores(self, view: View, inputs: Any) -> Scores:
        return Scores()

    def describe(self, view: View, inputs: Any) -> Any:
        """Totals of the observed records that the verdict needs."""

    def joined(self, first: Any, second: Any) -> Any:
        """The descriptions of two pieces as one."""
        return combined(np.add, np.maximum, first, second)

    def hindrance(self, sums: Any, group: Group) -> str | None:
        """Why a group can have no such check."""
        return None

    def direct(self, sums: Any, group: Group) -> Verdict | None:
        """A verdict that needs no simulation, if there is one."""
        return None

    def verdict(self, test: Test, sums: Any, group: Group) -> Verdict:
        raise NotImplementedError


def misplaced(test: Test, count: float) -> float:
    """About what share of so many records or clusters would have to move, for their distribution to be the model's."""
    departure = np.sqrt(max(test.statistic - test.expected, 0.0) / count)  # the density's relative error
    return min(0.4 * float(departure), 1.0)  # half the mean size of a normal error
