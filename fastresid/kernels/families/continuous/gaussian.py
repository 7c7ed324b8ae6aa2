"""The normal distribution, with standard deviation sigma."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.draws import Draws
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data, Family
from fastresid.kernels.links import REAL, Mean
from fastresid.kernels.numerics import tails
from fastresid.kernels.numerics.elementary import log
from fastresid.kernels.numerics.special import LOG_ROOT_2PI, mills


class Gaussian(Family):
    name = "gaussian"
    support = domains.FINITE
    means = REAL
    parameters = domains.declare(sigma=domains.SIGMA)
    link = "identity"
    discrete = False
    quadratic = True
    concave = ("identity",)
    weight_power = -0.5

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return d.parameters["sigma"] ** 2 * jnp.ones_like(mu)

    def log_ratio(self, m: Mean, d: Data) -> Array:
        return -0.5 * ((d.y - m.mu) * (1 / d.parameters["sigma"])) ** 2

    def log_constant(self, d: Data) -> Any:
        return -LOG_ROOT_2PI - log(d.parameters["sigma"])

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        sigma = d.parameters["sigma"]
        return d.y < m.mu, sigma * mills(jnp.abs(d.y - m.mu) / sigma)

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        return mu + d.parameters["sigma"] * draws.normal()
