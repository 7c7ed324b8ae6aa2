"""Quantile residuals: the normal score of the CDF at the outcome, randomised inside a discrete step."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.families import Data, Family, log_likelihood
from fastresid.kernels.links import Mean
from fastresid.kernels.numerics.elementary import log, once
from fastresid.kernels.numerics.special import normal_score

FLOOR = -1e100  # stands in for the logarithm of zero, so that differences stay numbers


def finite(log_value: Array) -> Array:
    return jnp.where(log_value > FLOOR, log_value, FLOOR)


def weighted_tails(
    family: Family, m: Mean, d: Data, v: Any, log_weight: Any, shift: Array, dtype: Any = jnp.float64
) -> tuple[Array, Array]:
    """Both randomised tails times a weight, divided by exp(shift + log_constant) to keep the smaller in range."""
    ceiling = 0.85 * math.log(jnp.finfo(dtype).max)
    density = jnp.exp((log_weight + finite(family.log_ratio(m, d)) - shift).astype(dtype))
    whole = jnp.exp(jnp.minimum((log_weight - shift - family.log_constant(d)).astype(dtype), ceiling))
    is_lower, ratio = family.tail(m, d)
    ratio, v = once(ratio.astype(dtype)), 0.0 if v is None else v
    v, rest = jnp.asarray(v, dtype), jnp.asarray(1 - v, dtype)
    near, step = jnp.where(density > 0, density * ratio, 0.0), density if family.discrete else 0.0
    far = jnp.maximum(whole - near - step, 0.0)
    lower, upper = jnp.where(is_lower, near, far), jnp.where(is_lower, far, near)
    if family.discrete:
        lower = jnp.where(d.y > 0, lower, 0.0) + v * step
        upper = (jnp.where(d.y < d.n, upper, 0.0) if family.has_trials else upper) + rest * step
    if d.zero is not None:
        zero = jnp.asarray(d.zero, dtype)
        lower = (1 - zero) * lower + zero * jnp.where(d.y > 0, 1.0, v) * whole
        upper = (1 - zero) * upper + zero * jnp.where(d.y > 0, 0.0, rest) * whole
    return lower, upper


def score(is_lower: Array, log_tail: Array) -> Array:
    """The residual, from the logarithm of its smaller tail."""
    size = normal_score(log_tail)
    return jnp.where(is_lower, -size, size)


def quantile_residual(family: Family, m: Mean, d: Data, v: Any) -> Array:
    """At a known mean. `v` is uniform, and places a discrete outcome inside its step."""
    shift = finite(log_likelihood(family, m, d))
    lower, upper = weighted_tails(family, m, d, v, 0.0, shift)
    return score(lower < upper, log(jnp.minimum(lower, upper)) + shift + family.log_constant(d))


def zero_probability(family: Family, m: Mean, d: Data, dtype: Any = jnp.float64) -> Array:
    value = jnp.exp(family.log_ratio(m, d._replace(y=jnp.zeros_like(d.y))).astype(dtype))
    return value if d.zero is None else d.zero + (1 - d.zero) * value
