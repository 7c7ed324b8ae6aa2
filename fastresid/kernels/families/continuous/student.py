"""Student's t distribution, with scale sigma."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.draws import Draws
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data, Family
from fastresid.kernels.families.saddlepoint import share
from fastresid.kernels.links import REAL, Mean
from fastresid.kernels.numerics import tails
from fastresid.kernels.numerics.elementary import exp, log, log1p, reciprocal
from fastresid.kernels.numerics.special import LOG_ROOT_2PI, log_rise


class Student(Family):
    name = "t"
    support = domains.FINITE
    means = REAL
    parameters = domains.declare(sigma=domains.SIGMA, df=domains.POSITIVE.fitted(5.0, high=1e7))
    variance_rules = (domains.Rule("df", "above 2 for a variance or a Pearson residual", lambda p: p["df"] <= 2),)
    link = "identity"
    discrete = False
    quadratic = True

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        sigma, df = d.parameters["sigma"], d.parameters["df"]
        return jnp.where(df > 2, sigma * sigma * df / (df - 2), jnp.nan) * jnp.ones_like(mu)

    def log_ratio(self, m: Mean, d: Data) -> Array:
        sigma, df = d.parameters["sigma"], d.parameters["df"]
        return -(df + 1) / 2 * log1p((d.y - m.mu) ** 2 * (1 / (sigma * sigma * df)))

    def change(self, m: Mean, dm: Mean, d: Data) -> Array:
        sigma, df, gap = d.parameters["sigma"], d.parameters["df"], d.y - m.mu
        return (df + 1) * gap * reciprocal(sigma * sigma * df + gap * gap) * dm.mu

    def log_constant(self, d: Data) -> Any:
        return log_rise(d.parameters["df"] / 2, 0.5) - LOG_ROOT_2PI - log(d.parameters["sigma"])

    def width(self, d: Data) -> Any:
        return d.parameters["sigma"] * jnp.sqrt(d.parameters["df"]) / 2

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        sigma, df, gap = d.parameters["sigma"], d.parameters["df"], jnp.abs(d.y - m.mu)
        beyond, ratio = tails.beta_tail(df / 2, 0.5, *share(df, (gap / sigma) ** 2)[:2])
        return d.y < m.mu, jnp.where(beyond, gap * ratio, exp(-self.log_density(m, d)) - gap * ratio) / 2

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        half = d.parameters["df"] / 2
        return mu + d.parameters["sigma"] * draws.normal() * jnp.sqrt(half / draws.gamma(half))
