"""Tests one group's scores against simulated ones, allowing for the parameters that were estimated.

Each score is regressed on the model's own scores, and only what is left is tested: Neyman's C(alpha). Simulated units
are then resampled into whole data sets, so that neither few clusters nor heavy tails need a normal reference.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fastresid.engine.likelihood.starts import whitening_of
from fastresid.glmm.checks.faults.base import Check, Test
from fastresid.glmm.checks.resampling import Tails, resampled

_MOST_LEVERAGE = 0.9
_FADED = 0.02  # the weight below which a score is left out
_ONE_THREAD = 200_000  # multiplications
# The Monte Carlo error that a p-value may have: this much, or this share of it. Seeds then agree to five times that.
_ERROR, _SHARE = 0.03 / 5.5, 1 / 3 / 5.5


class Columns(NamedTuple):
    """Where a check's scores lie among all. Those that are given come first."""

    check: Check
    start: int
    tested: int
    end: int


class Simulated(NamedTuple):
    """One group's simulated scores, in an order that does not depend on that of its rows."""

    scores: np.ndarray  # (units, scores)
    weights: np.ndarray  # how many of the group's units each stands for
    repeats: np.ndarray  # how many copies each stands for, itself and those that were passed over
    whole: bool  # whether each is a whole data set, whose mean is then not known to be 0


def _stretches(tall: np.ndarray) -> list[slice]:
    """Rows so few that BLAS multiplies them in this thread. Its own would spin, and slow the simulations."""
    size = max(_ONE_THREAD // max(tall.shape[1], 1) ** 2, 256)
    return [slice(start, start + size) for start in range(0, len(tall), size)]


def _product(tall: np.ndarray, small: np.ndarray) -> np.ndarray:
    return np.concatenate([tall[rows] @ small for rows in _stretches(tall)])


def _whitened(covariance: np.ndarray, least: np.ndarray) -> np.ndarray:
    """Combinations with a variance of 1, each free of the scores before it; columns of 0 for those with none left."""
    (whitening,), (dependent,) = whitening_of(covariance[None], np.maximum(least, 1e-290)[None])
    return whitening * ~dependent


def _basis(columns: Columns, covariance: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The combinations of a check's scores that can be tested, as columns; and the weight of each.

    A score's weight fades as less is left of it, so that no p-value jumps with whether it just makes the limit.
    """
    check, given, own = columns.check, columns.tested - columns.start, slice(columns.start, columns.end)
    covariance, least = covariance[own, own], raw[own] * check.least
    if check.form == "highest":
        covariance = np.diag(covariance.diagonal())
    limits = np.r_[raw[own][:given] * 1e-9, least[given:] * (_FADED if check.form == "joint" else 1.0)]
    basis = _whitened(covariance, limits)[:, given:]
    lost = least[given:] * basis[given:].diagonal() ** 2  # the least over what is left
    kept = basis.any(axis=0) & (basis.any(axis=0) & (lost <= 1)).any()
    weights = np.asarray(check.emphasis or 1.0) / (1 + lost) if check.form == "joint" else np.ones(len(kept))
    return basis[:, kept], weights[kept] / weights[kept].max(initial=1e-300)


def _surprise(p_values: Any) -> Any:
    """Fisher adds up logarithms. This power of them also heeds a single small p-value among many that go together."""
    size = -np.log(np.clip(p_values, 1e-300, 1.0))
    return size * np.sqrt(size)


def _tolerance(p_value: Any) -> Any:
    return np.maximum(_ERROR, _SHARE * p_value)


class _Noise(NamedTuple):
    """The Monte Carlo error of one check's reference."""

    sets: float  # as many normal data sets would measure its variance as well
    middle: float  # the variance of its location
    skew: float  # likewise of a sixth of its skewness


class Tests(NamedTuple):
    each: list[Test | None]  # None if nothing is left of a check's scores
    together: float | None  # the p-value of them all
    shortfall: float  # how many times as many simulations would bring every p-value within its Monte Carlo error


class Reference:
    """The first `own` scores are the model's."""

    def __init__(
        self, observed: np.ndarray, simulated: Simulated, own: int, columns: Sequence[Columns], records: float
    ) -> None:
        (scores, weights, self._repeats, self._whole), self._columns = simulated, columns
        if self._whole:
            mean = scores.mean(axis=0)
            scores, observed = scores - mean, observed - mean
        covariance: Any = sum((scores[rows].T * weights[rows]) @ scores[rows] for rows in _stretches(scores))
        raw, to_own = covariance.diagonal(), _whitened(covariance[:own, :own], 1e-10 * covariance.diagonal()[:own])
        regression = to_own.T @ covariance[:own]
        covariance = covariance - regression.T @ regression
        bases, self._emphases = zip(*(_basis(each, covariance, raw) for each in columns), strict=True)
        ends = np.cumsum([0, *(basis.shape[1] for basis in bases)]).tolist()
        self._spans, change = list(map(slice, ends, ends[1:])), np.zeros((len(raw), ends[-1]))
        for each, basis, span in zip(columns, bases, self._spans, strict=True):
            change[each.start : each.end, span] = basis
        # What each standardised score adds to each of the checks' own.
        self._loadings = covariance @ change
        for each, span in zip(columns, self._spans, strict=True):
            self._loadings[:, span] *= change[:, span] != 0 if each.check.form == "highest" else 1
        change[:own] = -to_own @ (regression @ change)
        self._scores, self._weights, self._observed = _product(scores, change), weights, observed @ change
        self._own_squares = (_product(scores[:, :own], to_own) ** 2).sum(axis=1)
        if not self._whole:  # the shift is a series in these, which holds only while one unit is short of all
            self._own_squares = np.minimum(self._own_squares, own)
        if own:
            self._allow_for_estimation(self._own_squares, own, records)

    def _allow_for_estimation(self, squares: np.ndarray, own: int, records: float) -> None:
        """Estimates shift a score by minus half its covariance with the squared length of their own scores."""
        weights = self._weights
        pulls = (squares - self._whole * (weights * squares).sum()) * weights / -2
        shift = np.einsum("i,ij->j", pulls, self._scores)
        if self._whole:  # few draws measure it badly, and among many records it is slight
            shift *= 1 / (1 + (pulls * pulls).sum() * 2 * records / own**2)
        self._observed = self._observed - shift
        self._scores /= np.sqrt(1 - np.minimum(weights * squares, _MOST_LEVERAGE))[:, None]

    def _test(self, k: int, totals: np.ndarray, unseen: float, *, smooth: bool) -> tuple[Test, np.ndarray, _Noise]:
        """With the p-values of its totals, and the doubt in its reference."""
        columns, span, form = self._columns[k], self._spans[k], self._columns[k].check.form
        df, scores, emphasis = len(totals), self._scores[:, span], self._emphases[k]
        both_sides = form == "both sides" and df == 1
        signed = both_sides or form == "highest"
        shares = self._weights * np.einsum("ij,ij,j->i", scores, scores, emphasis)
        # The simulated scores were standardised by themselves, and the observed were not.
        left_out = shares / (1 - np.minimum(shares, _MOST_LEVERAGE))
        observed = self._observed[span] * np.sqrt(shares.sum() / left_out.sum())
        statistic, draws = (
            x.max(axis=0) if signed else np.einsum("j,j...->...", emphasis, x * x) for x in (observed, totals)
        )
        tails, loadings = Tails(draws, smooth=smooth), self._loadings[columns.tested : columns.end, span]
        test = Test(
            statistic=float(statistic),
            signed=signed,
            df=df,
            expected=0.0 if signed else float(emphasis.sum()),
            below=tails.beyond(statistic + unseen, -1) if both_sides else None,
            above=tails.beyond(statistic),
            excess=loadings @ self._observed[span],
            covariance=loadings @ loadings.T,
            largest=int(np.abs(loadings[:, observed.argmax()]).argmax()),
        )
        if self._whole:
            noise = _Noise(len(shares), 1.3 / len(shares), 1 / 6 / len(shares))
        else:  # a few large units decide both the shift and the skewness, which move the reference's middle
            pulls = self._own_squares / 2 + np.minimum(shares / self._weights, 2.0) / 3
            sets = 2 * (emphasis**2).sum() / (shares * shares).sum()
            noise = _Noise(sets, 0.2 / sets + (self._weights * shares * pulls * pulls).sum() / df, 0.0)
        return test, tails.own_p_values(both_sides=both_sides), noise

    def _errors(self, test: Test, noise: _Noise) -> tuple[np.ndarray, np.ndarray]:
        """The p-value and the least and the most that it may be, with the Monte Carlo error of each."""
        sides = 1 if test.below is None else 2
        z = -special.ndtri(np.clip(test.p_value / sides, 1e-12, 1 - 1e-12)) + np.array([0, 2.5, -2.5]) / np.sqrt(
            noise.sets
        )
        variance = z * z / 2 / noise.sets + noise.middle + noise.skew * (z * z - 1) ** 2
        return sides * special.ndtr(-z), sides * np.exp(-z * z / 2) * np.sqrt(variance / (2 * np.pi))

    def tests(self, size: int, unseen: float, *, smooth: bool = True) -> Tests:
        """`size` is of the resample. `unseen` allows for more parameters, in sds, where a score is too low."""
        each: list[Test | None] = [None] * len(self._spans)
        if not self._scores.size:
            return Tests(each, None, 0.0)
        totals = self._scores.T if self._whole else resampled(self._scores, self._weights, self._repeats, size)
        draws, observed, doubt, worst = np.zeros(totals.shape[1]), 0.0, 0.0, 0.0
        for k, span in enumerate(self._spans):
            if span.stop > span.start:
                test, own, noise = self._test(k, totals[span], unseen, smooth=smooth)
                (p_values, errors), each[k] = self._errors(test, noise), test
                draws, observed = draws + _surprise(own), observed + _surprise(test.p_value)
                doubt += (_surprise(p_values[0] + errors[0]) - _surprise(p_values[0])) ** 2
                worst = max(worst, (errors / _tolerance(p_values)).max())
        tails = Tails(draws, smooth=smooth)
        together = tails.beyond(observed)
        error = (tails.beyond(observed - 2 * doubt**0.5) - tails.beyond(observed + 2 * doubt**0.5)) / 4
        error = np.hypot(error, np.sqrt(together * (1 - together) / len(draws)) * self._whole)
        return Tests(each, together, max(worst, error / _tolerance(together)) ** 2)
