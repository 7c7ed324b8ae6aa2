"""The negative binomial with variance mu (1 + alpha)."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.draws import Draws
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data
from fastresid.kernels.families.counts.truncated import Truncatable, positive_negative_binomial
from fastresid.kernels.families.saddlepoint import (
    TINY,
    log_beta,
    share,
)
from fastresid.kernels.links import POSITIVE, Mean
from fastresid.kernels.numerics import tails
from fastresid.kernels.numerics.elementary import log, log1p
from fastresid.kernels.numerics.special import digamma_gap


class NegativeBinomial1(Truncatable):
    name = "nbinom1"
    support = domains.COUNT
    means = POSITIVE
    parameters = domains.declare(alpha=domains.VANISHING)
    has_deviance = False
    quadratic = True

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return mu * (1 + d.parameters["alpha"])

    def log_ratio(self, m: Mean, d: Data) -> Array:
        alpha = d.parameters["alpha"]
        size = jnp.maximum(m.mu / alpha, TINY)
        positive = log_beta(jnp.maximum(d.y, 1.0), size, share(alpha, 1.0))
        return jnp.where(d.y > 0, positive, -size * log1p(alpha))

    def change(self, m: Mean, dm: Mean, d: Data) -> Array:
        alpha = d.parameters["alpha"]
        size = jnp.maximum(m.mu * (1 / alpha), TINY)
        return (digamma_gap(size, size + d.y, d.y) - log1p(alpha)) * (dm.mu * (1 / alpha))

    def log_constant(self, d: Data) -> Any:
        return -log(jnp.maximum(d.y, 1.0))

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        alpha = d.parameters["alpha"]
        return tails.count_tail(d.y, jnp.maximum(m.mu / alpha, TINY), *share(alpha, 1.0)[:2], trials=False)

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        alpha = d.parameters["alpha"]
        return draws.poisson(alpha * draws.gamma(mu / alpha))

    def log_zero(self, mu: Array, d: Data) -> Array:
        return -mu * (log1p(d.parameters["alpha"]) / d.parameters["alpha"])

    def draw_positive(self, mu: Array, d: Data, draws: Draws) -> Array:
        return positive_negative_binomial(mu / d.parameters["alpha"], d.parameters["alpha"], draws)
