"""The negative binomial with variance mu + mu^2 / theta."""

from typing import Any

from jax import Array

from fastresid.kernels.draws import Draws
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data
from fastresid.kernels.families.counts.truncated import Truncatable, positive_negative_binomial
from fastresid.kernels.families.saddlepoint import (
    binomial_divergence,
    binomial_peak,
    share,
)
from fastresid.kernels.links import POSITIVE, Mean
from fastresid.kernels.numerics import tails
from fastresid.kernels.numerics.elementary import log, log1p, reciprocal


class NegativeBinomial2(Truncatable):
    name = "nbinom2"
    support = domains.COUNT
    means = POSITIVE
    parameters = domains.declare(theta=domains.VANISHING)
    quadratic = True
    concave = ("log",)

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return mu + mu * mu * (1 / d.parameters["theta"])

    def curvature(self, d: Data) -> Any:
        return 1 / d.parameters["theta"]

    def log_ratio(self, m: Mean, d: Data) -> Array:
        theta = d.parameters["theta"]
        total = m.mu + theta
        chance = Mean(m.mu / total, theta / total, m.log_mu - log(total), -log1p(m.mu / theta))
        return -binomial_divergence(d.y, theta, chance)

    def change(self, m: Mean, dm: Mean, d: Data) -> Array:
        theta = d.parameters["theta"]
        return theta * (d.y - m.mu) * reciprocal(m.mu + theta) * dm.log_mu

    def log_constant(self, d: Data) -> Any:
        theta = d.parameters["theta"]
        return binomial_peak(d.y, theta) - log1p(d.y / theta)

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        theta = d.parameters["theta"]
        return tails.count_tail(d.y, theta, *share(m.mu, theta)[:2], trials=False)

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        theta = d.parameters["theta"]
        return draws.poisson(mu / theta * draws.gamma(theta))

    def log_zero(self, mu: Array, d: Data) -> Array:
        return -d.parameters["theta"] * log1p(mu * (1 / d.parameters["theta"]))

    def draw_positive(self, mu: Array, d: Data, draws: Draws) -> Array:
        return positive_negative_binomial(d.parameters["theta"], mu / d.parameters["theta"], draws)
