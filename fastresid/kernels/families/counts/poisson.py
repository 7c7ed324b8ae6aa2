"""The Poisson distribution."""

from typing import Any

from jax import Array

from fastresid.kernels.draws import Draws
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data
from fastresid.kernels.families.counts.truncated import Truncatable, time_left
from fastresid.kernels.families.saddlepoint import (
    poisson_peak,
)
from fastresid.kernels.links import POSITIVE, Mean
from fastresid.kernels.numerics import tails
from fastresid.kernels.numerics.special import divergence


class Poisson(Truncatable):
    name = "poisson"
    support = domains.COUNT
    means = POSITIVE
    quadratic = True
    concave = ("log", "identity")
    concave_if_truncated = ("log",)
    canonical = "log"
    additive = True

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return mu

    def log_ratio(self, m: Mean, d: Data) -> Array:
        return -divergence(d.y, m.mu, m.log_mu)

    def log_constant(self, d: Data) -> Any:
        return poisson_peak(d.y)

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        return tails.poisson_tail(d.y, m.mu, m.log_mu)

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        return draws.poisson(mu)

    def log_zero(self, mu: Array, d: Data) -> Array:
        return -mu

    def draw_positive(self, mu: Array, d: Data, draws: Draws) -> Array:
        return 1 + draws.poisson(mu * time_left(-mu, draws))
