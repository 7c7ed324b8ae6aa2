"""Successes in a number of trials, whose probability has a beta distribution."""

from typing import Any

from jax import Array

from fastresid.kernels.draws import Draws
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data, Family
from fastresid.kernels.families.saddlepoint import (
    beta_shapes,
    binomial_divergence,
    binomial_peak,
    log_beta,
    share,
)
from fastresid.kernels.links import UNIT, Mean
from fastresid.kernels.numerics import tails
from fastresid.kernels.numerics.special import digamma_gap


class BetaBinomial(Family):
    name = "betabinomial"
    support = domains.COUNT
    means = UNIT
    parameters = domains.declare(precision=domains.VANISHING)
    link = "logit"
    has_deviance = False
    max_trials = 100_000
    quadratic = True

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return -mu * comp * self.curvature(d)

    def curvature(self, d: Data) -> Any:
        precision = d.parameters["precision"]
        return -(d.n + precision) / (d.n * (1 + precision))

    def log_ratio(self, m: Mean, d: Data) -> Array:
        # Likelihood times prior over posterior holds at any probability; at the posterior mean nothing cancels.
        a, b = beta_shapes(m, d.parameters["precision"])
        failures = d.n - d.y
        x = share(a + d.y, b + failures)
        return log_beta(a, b, x) - log_beta(a + d.y, b + failures, x) - binomial_divergence(d.y, failures, x)

    def change(self, m: Mean, dm: Mean, d: Data) -> Array:
        precision = d.parameters["precision"]
        a, b = beta_shapes(m, precision)
        return dm.mu * precision * (digamma_gap(a, a + d.y, d.y) - digamma_gap(b, b + (d.n - d.y), d.n - d.y))

    def log_constant(self, d: Data) -> Any:
        return binomial_peak(d.y, d.n - d.y)

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        return tails.beta_binomial_tail(d.y, d.n, *beta_shapes(m, d.parameters["precision"]))

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        precision = d.parameters["precision"]
        return draws.binomial(d.trials, *draws.beta(mu * precision, comp * precision))
