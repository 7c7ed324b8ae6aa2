"""Quantile residuals: the normal score of the CDF at the outcome, randomised inside a discrete step."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.families.base import Data, Family, finite
from fastresid.kernels.links import Mean
from fastresid.kernels.numerics.elementary import log
from fastresid.kernels.numerics.special import signed_score


def quantile_residual(family: Family, m: Mean, d: Data, v: Any) -> Array:
    """At a known mean. `v` is uniform, and places a discrete outcome inside its step."""
    shift = finite(family.log_ratio(m, d))  # it keeps the smaller tail in range
    lower, upper = family.tails(m, d, v, -shift, shift.dtype)
    return signed_score(lower < upper, log(jnp.minimum(lower, upper)) + shift + family.log_constant(d))


def zero_probability(family: Family, m: Mean, d: Data, dtype: Any = jnp.float64) -> Array:
    return jnp.exp(family.log_density(m, d._replace(y=jnp.zeros_like(d.y))).astype(dtype))
