"""Trend: the score for a smooth curve in a covariate or in the fixed predictor, or for a coefficient at each level."""

import itertools
from typing import Any

import numpy as np

from fastresid.engine.likelihood.starts import whitening_of
from fastresid.glmm.checks.covariates import Standard
from fastresid.glmm.checks.faults.base import Check, Group, Scores, Test, Verdict, View, tested
from fastresid.glmm.checks.records import PREDICTOR

_CURVES = 3


def _curves(own: Standard) -> list[np.ndarray]:
    """A cubic near the mean, that straightens further out as a natural spline does: so no few records rule it."""
    if own.x is None:
        return []
    square = own.x * own.x
    damping = 1 / (1 + square / 4)
    return [own.x, square * np.sqrt(damping), square * own.x * damping]


class Trend(Check):
    least = 1e-9  # quadrature's error shrinks with what is left of these scores

    def __init__(self, covariate: str) -> None:
        self.name, self._covariate = "trend" if covariate == PREDICTOR else f"trend:{covariate}", covariate

    def scores(self, view: View, inputs: None) -> Scores:
        own, count = view.standard[self._covariate], view.piece.source.scales[self._covariate].most_levels
        slope = view.terms.slope
        tested = [*(view.total(slope * x) for x in _curves(own)), *view.by_level(slope, own.level, count)]
        return Scores(tested, [view.total(slope * own.present)])

    def describe(self, view: View, inputs: None) -> tuple[Any, list[Any], list[Any]]:
        own = view.standard[self._covariate]
        curves = _curves(own)
        products = [view.total(a * b) for a, b in itertools.combinations_with_replacement(curves, 2)]
        return view.total(own.present), [view.total(x) for x in curves], products

    def hindrance(self, sums: Any, group: Group) -> str | None:
        words = f"the {'fixed predictor' if self._covariate == PREDICTOR else 'covariate'} does not vary"
        return None if group.scales[self._covariate].varies(group.row) else words

    def verdict(self, test: Test, sums: Any, group: Group) -> Verdict:
        """The effect is the root mean square of the curve that one step of a fit would add to the predictor."""
        scale = group.scales[self._covariate]
        if scale.labels[group.row]:
            shares, places = scale.sizes[group.row, 1:] / sums[0], slice(-scale.most_levels, None)
            moments, means = np.diag(shares), shares
        else:
            moments, places, (rows, columns) = np.empty((_CURVES, _CURVES)), slice(_CURVES), np.triu_indices(_CURVES)
            moments[rows, columns] = moments[columns, rows] = np.divide(sums[2], sums[0])
            means = np.divide(sums[1], sums[0])
        (whitening,), (dependent,) = whitening_of(
            (moments - np.outer(means, means))[None], 1e-9 * moments.diagonal()[None]
        )
        basis = whitening[:, ~dependent]
        sizes, axes = np.linalg.eigh(basis.T @ test.covariance[places, places] @ basis)
        step = (test.excess[places] @ basis @ axes[:, -test.df :]) / sizes[-test.df :]
        return tested(test, test.statistic, test.df, float(np.linalg.norm(step)))
