"""Successes in a number of trials, or without trials a Bernoulli outcome."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.draws import Draws
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data, Family
from fastresid.kernels.families.saddlepoint import (
    binomial_divergence,
    binomial_peak,
)
from fastresid.kernels.links import UNIT, Mean
from fastresid.kernels.numerics import tails


class Binomial(Family):
    name = "binomial"
    support = domains.COUNT
    means = UNIT
    link = "logit"
    quadratic = True
    concave = ("logit", "probit", "cloglog", "log", "identity")
    canonical = "logit"

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return mu * comp if d.trials is None else mu * comp / d.trials

    def curvature(self, d: Data) -> Any:
        return -1 / d.n

    def log_ratio(self, m: Mean, d: Data) -> Array:
        if d.trials is None:
            return jnp.where(d.y > 0, m.log_mu, m.log_comp)
        return -binomial_divergence(d.y, d.n - d.y, m)

    def log_constant(self, d: Data) -> Any:
        return 0.0 if d.trials is None else binomial_peak(d.y, d.n - d.y)

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        if d.trials is None:
            return jnp.broadcast_to(d.y == 0, m.mu.shape), jnp.zeros_like(m.mu)
        return tails.count_tail(d.y, d.n - d.y, m.mu, m.comp, trials=True)

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        return draws.binomial(d.trials, mu, comp)
