"""Zeros: too many or too few in all, or too many where they are unlikely."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special

from fastresid.engine.binding.batch import Batch
from fastresid.engine.binding.job import Job
from fastresid.glmm.checks.evidence import Check, Prepared, Residuals, Verdict, at_least, not_binary

_CAP = 0.02  # the score test for zero inflation weights a zero by the inverse of its chance; capped, it has moments
_BINARY = "the mean of a binary outcome fixes its zeros"


class _Count(NamedTuple):
    observed: Any
    mean: Any
    variance: Any
    weighted: Any  # each record's variance times its chance


class _Score(NamedTuple):
    excess: Any
    variance: Any
    third: Any  # cumulant


class _Sums(NamedTuple):
    zeros: _Count
    unlikely: _Score


def count_verdict(observed: np.ndarray, mean: np.ndarray, variance: np.ndarray, weighted: np.ndarray) -> Verdict:
    """Against the shifted binomial with the same three moments, which unlike a normal holds when zeros are rare."""
    variance = np.maximum(variance, 1e-300)
    p = np.clip(weighted / variance, 1e-9, 1 - 1e-9)
    n = variance / (p * (1 - p))
    excess = observed - mean
    tails = at_least(n * (1 - p) - excess, n, 1 - p), at_least(n * p + excess, n, p)
    # That binomial ends where the true count does not. Bennett's inequality takes over there.
    size = np.abs(excess)
    bound = np.exp(size - (variance + size) * np.log1p(size / variance))
    below, above = (np.where(tail > 0, tail, bound) for tail in tails)
    return Verdict(observed, mean, below, above)


def _upper_tail(score: _Score) -> np.ndarray:
    """Of the shifted and scaled Poisson with the same three moments."""
    unit = np.maximum(score.third, 1e-6 * score.variance + 1e-300) / np.maximum(score.variance, 1e-300)
    mean = score.variance / unit**2
    count = mean + score.excess / unit
    return np.where((count > 0) & (score.variance > 0), special.gammainc(np.maximum(count, 1e-300), mean), 1.0)


def _either(count: Verdict, unlikely: np.ndarray) -> Verdict:
    """Each at half the level."""
    return Verdict(count.statistic, count.expected, 2 * count.below, np.minimum(2 * count.above, unlikely))


class Zeros(Check):
    name = "zeros"

    def __init__(self, job: Job) -> None:
        if not job.family.has_zeros:
            self.absent = "the outcome is never zero" if job.family.discrete else "the outcome is continuous"
        elif job.family.has_trials and not job.model.trials:
            self.absent = _BINARY

    def prepare(self, batch: Batch) -> Prepared:
        return Prepared(not_binary(batch))

    @staticmethod
    def terms(residuals: Residuals, inputs: None) -> _Sums:
        is_zero, chance = jnp.where(residuals.y == 0, 1.0, 0.0), residuals.zero
        variance = jnp.maximum(chance * (1 - chance), 0)
        weight = jnp.where(chance < 0.5, 1 / (chance + _CAP), 0.0)
        score = _Score(weight * (is_zero - chance), weight**2 * variance, weight**3 * variance * (1 - 2 * chance))
        return _Sums(_Count(is_zero, chance, variance, variance * chance), score)

    def statistics(self, design: np.ndarray, sums: _Sums) -> list[np.ndarray]:
        return [sums.zeros.observed, sums.zeros.observed - sums.zeros.mean, sums.unlikely.excess]

    def simulated(self, verdicts: Sequence[Verdict]) -> Verdict:
        count, excess, unlikely = verdicts
        expected = count.statistic - excess.statistic + excess.expected
        return _either(Verdict(count.statistic, expected, excess.below, excess.above), unlikely.above)

    def exact(self, design: np.ndarray, sums: _Sums, parameters: np.ndarray) -> Verdict:
        return _either(count_verdict(*sums.zeros), _upper_tail(sums.unlikely))

    def skips(self, design: np.ndarray, parameters: np.ndarray) -> Iterator[tuple[Any, str]]:
        yield design == 0, _BINARY
