"""The lognormal distribution, with mean mu and standard deviation sigma on the outcome's own scale."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.draws import Draws, inside
from fastresid.kernels.families import domains
from fastresid.kernels.families.base import Data, Family, TwoPeaks
from fastresid.kernels.links import POSITIVE, Mean
from fastresid.kernels.numerics import tails
from fastresid.kernels.numerics.elementary import exp, log, log1p, reciprocal
from fastresid.kernels.numerics.special import LOG_ROOT_2PI, mills


def _relative_variance(mu: Array, d: Data) -> Array:
    return jnp.clip((d.parameters["sigma"] / mu) ** 2, jnp.finfo(mu.dtype).tiny, jnp.finfo(mu.dtype).max / 4)


def _on_log_scale(m: Mean, d: Data) -> tuple[Array, Array]:
    """How far log y lies above its mean, and its variance."""
    variance = log1p(_relative_variance(m.mu, d))
    return log(d.y) - m.log_mu + variance / 2, variance


def _variance_at_median(d: Data) -> Array:
    """Of log y, if y is the median."""
    relative = _relative_variance(d.y, d)
    return log1p(relative / (0.5 + jnp.sqrt(0.25 + relative)))


class Lognormal(Family):
    name = "lognormal"
    support = domains.POSITIVE
    means = POSITIVE
    parameters = domains.declare(sigma=domains.SIGMA)
    discrete = False
    has_deviance = False
    quadratic = True

    def variance(self, mu: Array, comp: Array, d: Data) -> Array:
        return d.parameters["sigma"] ** 2 * jnp.ones_like(mu)

    def log_ratio(self, m: Mean, d: Data) -> Array:
        gap, variance = _on_log_scale(m, d)
        return -(gap * (gap / variance) + log(variance)) / 2

    def change(self, m: Mean, dm: Mean, d: Data) -> Array:
        (gap, variance), relative = _on_log_scale(m, d), _relative_variance(m.mu, d)
        shrink, precision = (
            relative * reciprocal(1 + relative),
            reciprocal(variance),
        )  # the variance falls at twice this
        return (gap + shrink * (1 + gap - gap * gap * precision)) * precision * dm.log_mu

    def log_constant(self, d: Data) -> Any:
        return -LOG_ROOT_2PI - log(d.y)

    def ceiling(self, d: Data) -> Any:
        """The peak is within 0.1 of the value where y is the median."""
        return 0.1 - log(_variance_at_median(d)) / 2

    def two_peaks(self, d: Data) -> TwoPeaks:
        """An outcome far above sigma is also explained by a tiny mean, whose distribution has a long tail."""
        variance, size = _variance_at_median(d), d.y / d.parameters["sigma"]
        return TwoPeaks(log(d.y) + variance / 2, 1 / variance, jnp.where(size > 2.5, 3 * log(size), jnp.inf))

    def width(self, d: Data) -> Any:
        return d.parameters["sigma"] / 2

    def tail(self, m: Mean, d: Data) -> tails.Tail:
        gap, variance = _on_log_scale(m, d)
        sd = jnp.sqrt(variance)
        return gap < 0, d.y * sd * mills(jnp.abs(gap) / sd)

    def draw(self, mu: Array, comp: Array, d: Data, draws: Draws) -> Array:
        variance = log1p(_relative_variance(mu, d))
        return inside(mu * exp(jnp.sqrt(variance) * draws.normal() - variance / 2))
