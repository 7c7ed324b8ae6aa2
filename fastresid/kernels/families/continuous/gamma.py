"""The gamma distribution, with variance mu^2 / shape."""

from typing import Any

from jax import Array

from fastresid.kernels.draws import Draws, inside
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data, Family
from fastresid.kernels.families.saddlepoint import (
    poisson_peak,
    share,
)
from fastresid.kernels.links import POSITIVE, Mean
from fastresid.kernels.numerics import tails
from fastresid.kernels.numerics.elementary import log
from fastresid.kernels.numerics.special import divergence


class Gamma(Family):
    name = "gamma"
    support = domains.POSITIVE
    means = POSITIVE
    parameters = domains.declare(shape=domains.POSITIVE)
    link = None
    discrete = False
    quadratic = True
    concave = ("log", "inverse")
    weight_power = 1.0

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return mu * mu * (1 / d.parameters["shape"])

    def curvature(self, d: Data) -> Any:
        return 1 / d.parameters["shape"]

    def log_ratio(self, m: Mean, d: Data) -> Array:
        return -d.parameters["shape"] * divergence(1.0, d.y / m.mu, log(d.y) - m.log_mu)

    def log_constant(self, d: Data) -> Any:
        shape = d.parameters["shape"]
        return poisson_peak(shape) + log(shape / d.y)

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        shape = d.parameters["shape"]
        lower, ratio = tails.beta_tail(shape, tails.HUGE, *share(shape * d.y / m.mu, tails.HUGE)[:2])
        return lower, ratio * d.y

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        shape = d.parameters["shape"]
        return inside(mu / shape * draws.gamma(shape))
