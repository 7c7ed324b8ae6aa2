"""Pieces of log densities in Loader's (2000) form: a peak less a divergence, neither of which cancels."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.links import Mean
from fastresid.kernels.numerics.elementary import log
from fastresid.kernels.numerics.special import LOG_ROOT_2PI, divergence, stirling

TINY = 1e-100  # the least shape of a beta distribution


def poisson_peak(k: Any) -> Array:
    """The log probability of k at a Poisson mean of k. Binomial and beta densities are ratios of these."""
    safe = jnp.where(k > 0, k, 1.0)
    return jnp.where(k > 0, -LOG_ROOT_2PI - 0.5 * log(safe) - stirling(safe), 0.0)


def binomial_peak(a: Any, b: Any) -> Array:
    return poisson_peak(a) + poisson_peak(b) - poisson_peak(a + b)


def binomial_divergence(a: Any, b: Any, m: Mean) -> Array:
    """Half the deviance of a successes and b failures."""
    n = a + b
    return divergence(a, n * m.mu, log(n) + m.log_mu) + divergence(b, n * m.comp, log(n) + m.log_comp)


def log_beta(a: Any, b: Any, x: Mean) -> Array:
    """log(x^a (1 - x)^b / B(a, b)), accurate however large a and b are."""
    peak = 0.5 * log(a * b / (a + b)) - LOG_ROOT_2PI + stirling(a + b) - stirling(a) - stirling(b)
    return peak - binomial_divergence(a, b, x)


def share(a: Any, b: Any) -> Mean:
    """a / (a + b)."""
    mu, comp = a / (a + b), b / (a + b)
    return Mean(mu, comp, log(mu), log(comp))


def beta_shapes(m: Mean, precision: Any) -> tuple[Array, Array]:
    """The two shapes of a beta distribution with this mean and precision."""
    return jnp.maximum(m.mu * precision, TINY), jnp.maximum(m.comp * precision, TINY)
