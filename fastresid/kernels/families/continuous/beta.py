"""The beta distribution, with variance mu (1 - mu) / (1 + precision)."""

from typing import Any

from jax import Array

from fastresid.kernels.draws import Draws, inside
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data, Family
from fastresid.kernels.families.saddlepoint import (
    beta_shapes,
    log_beta,
)
from fastresid.kernels.links import UNIT, Mean
from fastresid.kernels.numerics import tails
from fastresid.kernels.numerics.elementary import log
from fastresid.kernels.numerics.special import LOG_ROOT_2PI, digamma_gap


class Beta(Family):
    name = "beta"
    support = domains.PROPORTION
    means = UNIT
    parameters = domains.declare(precision=domains.POSITIVE)
    link = "logit"
    discrete = False
    has_deviance = False
    quadratic = True

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return -mu * comp * self.curvature(d)

    def curvature(self, d: Data) -> Any:
        return -1 / (1 + d.parameters["precision"])

    def log_ratio(self, m: Mean, d: Data) -> Array:
        return log_beta(*beta_shapes(m, d.parameters["precision"]), Mean.of(d.y))

    def change(self, m: Mean, dm: Mean, d: Data) -> Array:
        precision = d.parameters["precision"]
        a, b = beta_shapes(m, precision)
        return dm.mu * precision * (log(d.y / (1 - d.y)) + digamma_gap(a, b, b - a))

    def log_constant(self, d: Data) -> Any:
        return -log(d.y * (1 - d.y))

    def ceiling(self, d: Data) -> Any:
        return 0.5 * log(d.parameters["precision"] / 4) - LOG_ROOT_2PI

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        lower, ratio = tails.beta_tail(*beta_shapes(m, d.parameters["precision"]), d.y, 1 - d.y)
        return lower, ratio * d.y * (1 - d.y)

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        precision = d.parameters["precision"]
        return inside(draws.beta(mu * precision, comp * precision)[0], 1.0)
