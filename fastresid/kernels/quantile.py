"""Quantile residuals: the normal score of the CDF at the outcome, randomised inside a step."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.families.base import Data, Family, Shares, finite
from fastresid.kernels.links import Mean
from fastresid.kernels.numerics.elementary import exp, expm1, log, log_add, once
from fastresid.kernels.numerics.special import ordered, signed_score
from fastresid.kernels.numerics.tails import Tail


def shares_beside(family: Family, m: Mean, d: Data) -> Shares | None:
    """The atoms that `scaled_tails` leaves out: beside a far outlier's density, their chances would overflow."""
    if not family.atoms:
        return None
    return Shares(
        *(jnp.where(family.at_atom(d), *pair) for pair in zip((0.0, 1.0, 0.0), family.shares(m, d), strict=True))
    )


def smaller_tail(family: Family, m: Mean, d: Data) -> Tail:
    """The family's own, and at an atom the side on which nothing lies, unless the other holds less than the atom."""
    if not family.atoms:
        return family.tail(m, d)
    is_lower, ratio = family.tail(m, family.off_atoms(d))
    others, at_atom = expm1(-family.log_density(m, d)), family.at_atom(d)
    own = jnp.where(others < 1, jnp.maximum(others, 0.0), 0.0)
    return jnp.where(at_atom, (d.y == 0) != (others < 1), is_lower), jnp.where(at_atom, own, ratio)


def scaled_tails(family: Family, m: Mean, d: Data, v: Any, log_weight: Any, dtype: Any) -> tuple[Array, Array]:
    """Both tails, times exp(log_weight - log_constant). The larger is kept short of overflow.

    The uniform `v` places a count or an atom in its step.
    """
    density = jnp.exp((log_weight + finite(family.log_ratio(m, d))).astype(dtype))
    is_lower, ratio = smaller_tail(family, m, d)
    near = jnp.where(density > 0, density * once(ratio.astype(dtype)), 0.0)
    step = density if family.discrete else jnp.where(family.at_atom(d), density, 0.0) if family.atoms else 0.0
    log_whole = log_weight - family.log_constant(d)
    if (shares := shares_beside(family, m, d)) is not None:
        log_whole += log(shares.rest)
    whole = jnp.exp(jnp.minimum(jnp.asarray(log_whole, dtype), 0.85 * math.log(jnp.finfo(dtype).max)))
    lower, upper = ordered(is_lower, near, jnp.maximum(whole - near - step, 0.0))
    if not family.has_steps:
        return lower, upper
    upper = jnp.where(d.y < d.n, upper, 0.0) if family.has_trials or 1 in family.atoms else upper
    return jnp.where(d.y > 0, lower, 0.0) + jnp.asarray(v, dtype) * step, upper + jnp.asarray(1 - v, dtype) * step


def score_of_tail(is_lower: Array, log_tail: Array, shares: Shares | None) -> Array:
    """From the smaller of `scaled_tails`, as a log probability, and the atoms that it left out."""
    if shares is None:
        return signed_score(is_lower, log_tail)
    on_near_side, on_far_side = ordered(is_lower, shares.below, shares.above)
    near, far = log_add(log(on_near_side), log_tail), log(on_far_side + jnp.maximum(shares.rest - exp(log_tail), 0.0))
    return signed_score(is_lower == (near < far), jnp.minimum(near, far))


def quantile_residual(family: Family, m: Mean, d: Data, v: Any) -> Array:
    """At a known mean. `v` is uniform, and places a count or an atom inside its step."""
    shift = finite(family.log_ratio(m, d))  # it keeps the smaller tail in range
    lower, upper = scaled_tails(family, m, d, v, -shift, shift.dtype)
    log_tail = log(jnp.minimum(lower, upper)) + shift + family.log_constant(d)
    return score_of_tail(lower < upper, log_tail, shares_beside(family, m, d))


def zero_probability(family: Family, m: Mean, d: Data, dtype: Any = jnp.float64) -> Array:
    return jnp.exp(family.log_density(m, d._replace(y=jnp.zeros_like(d.y))).astype(dtype))
