"""Variance: does the spread follow the family, against the mean or against a covariate?"""

from typing import Any, NamedTuple

import numpy as np

from fastresid.engine.binding.job import Job
from fastresid.glmm.checks.faults.base import Check, Group, Scores, Test, Verdict, View, tested
from fastresid.glmm.checks.faults.dispersion import BINARY, is_binary, not_binary
from fastresid.glmm.checks.records import PREDICTOR


class _Sums(NamedTuple):
    not_binary: Any
    moments: list[Any]  # of the covariate to the powers 0, 1 and 2, weighted by the residuals' expected squares
    squares: list[Any]  # of the residuals at each level
    expected: list[Any]


class Variance(Check):
    form = "both sides"

    def __init__(self, job: Job, covariate: str) -> None:
        self.name, self._covariate = "variance" if covariate == PREDICTOR else f"variance:{covariate}", covariate
        if is_binary(job):
            self.absent = BINARY.format("variance")

    def _from_centre(self, view: View, eta: np.ndarray) -> np.ndarray:
        return eta - view.sample.spread(view.piece.source.scales[PREDICTOR].mean)

    def _unit(self, view: View) -> Any:
        """It makes the predictor rise with the mean, and frees it of the outcome's units."""
        source = view.piece.source
        size = np.hypot.reduce([source.scales[PREDICTOR].sd, *(np.abs(root).max(axis=(1, 2)) for root in source.roots)])
        return view.sample.spread(np.where(size > 0, (-1 if view.sample.job.link.name == "inverse" else 1) / size, 0.0))

    def scores(self, view: View, inputs: None) -> Scores:
        spread, own = view.terms.spread, view.standard[self._covariate]
        if self._covariate == PREDICTOR:
            tilted = (spread * self._from_centre(view, view.posterior.held) + view.terms.tilt) * self._unit(view)
            return Scores([view.total(tilted)], [view.total(spread)])
        levels = view.by_level(spread, own.level, view.piece.source.scales[self._covariate].most_levels)
        return Scores(
            levels if own.x is None else [view.total(spread * own.x), *levels], [view.total(spread * own.present)]
        )

    def describe(self, view: View, inputs: None) -> _Sums:
        own, expected = view.standard[self._covariate], view.square - view.terms.spread
        x = self._from_centre(view, view.posterior.eta) * self._unit(view) if self._covariate == PREDICTOR else own.x
        moments = [
            view.total(expected * power) for power in ((own.present, 0, 0) if x is None else (own.present, x, x * x))
        ]
        count = view.piece.source.scales[self._covariate].most_levels
        return _Sums(not_binary(view), moments, *(view.by_level(x, own.level, count) for x in (view.square, expected)))

    def hindrance(self, sums: _Sums, group: Group) -> str | None:
        if not sums.not_binary:
            return BINARY.format("variance")
        if self._covariate == PREDICTOR:
            return None if sums.moments[2] else "the mean does not vary"
        return None if group.scales[self._covariate].varies(group.row) else "the covariate does not vary"

    def verdict(self, test: Test, sums: _Sums, group: Group) -> Verdict:
        """The effect is a ratio of variances: an sd above the mean to one below, or the widest level to the least."""
        if not (labels := group.scales[self._covariate].labels[group.row]):
            total, first, second = sums.moments
            change = test.excess[0] / np.sqrt(second * total - first * first)  # relative, for each sd
            return tested(test, test.statistic, 0.0, (change + np.hypot(1, change)) ** 2)
        ratios = np.divide(sums.squares, np.maximum(sums.expected, 1e-300))[: len(labels)]
        low, high, square = ratios.argmin(), ratios.argmax(), test.statistic ** (2 if test.signed else 1)
        verdict = tested(test, square, test.df, ratios[high] / ratios[low], f"{labels[high]} against {labels[low]}")
        return verdict._replace(below=None, above=verdict.p_value)  # levels have no order, so there is no low side
