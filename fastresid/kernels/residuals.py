"""Means, variances and residuals of records, at a known or a normally distributed linear predictor."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.families import Data, Family
from fastresid.kernels.links import UNIT, Link

_INVALID_MASS = 6.3613409  # normal scores beyond this hold 1e-10 of the mass


def from_moments(family: Family, d: Data, mu: Array, comp: Array, spread: Array | None) -> dict[str, Array]:
    """Mean, variance, response and Pearson residual, given the mean's expectation, complement and variance."""
    variance = family.variance(mu, comp, d)
    if spread is not None:
        variance += family.curvature(d) * spread
    if d.weights is not None:
        variance /= d.weights
    if spread is not None:
        variance += spread
    if d.zero is not None:
        variance = (1 - d.zero) * (variance + d.zero * mu * mu)
        mu, comp = (1 - d.zero) * mu, d.zero + (1 - d.zero) * comp
    y = d.y / d.n
    response = jnp.where(y > 0.5, comp - (1 - y), y - mu) if family.means == UNIT else y - mu
    pearson = response / jnp.sqrt(jnp.where((response == 0) & (variance == 0), 1.0, variance))
    return {"mean": mu, "variance": variance, "response": response, "pearson": pearson}


def needs_spread(family: Family, d: Data) -> bool:
    """False for Bernoulli outcomes, whose mean fixes their variance."""
    return not (family.has_trials and d.trials is None and d.weights is None)


def residuals(family: Family, link: Link, kinds: tuple[str, ...], d: Data, eta: Array, sd: Any = None) -> Any:
    """The kinds asked for, and where the mean is invalid (None if it cannot be). With `sd`, marginal over eta."""
    margin = link.margin(eta, family.means)
    if sd is None:
        m = link.mean(eta)
        out = from_moments(family, d, m.mu, m.comp, None)
        if "deviance" in kinds:
            square = -2 * family.log_ratio(m, d) * (1.0 if d.weights is None else d.weights)
            size = jnp.sqrt(jnp.where(square > 0, square, 1.0))
            out["deviance"] = jnp.where(square > 0, jnp.sign(out["response"]) * size, out["pearson"])
    else:
        spread = needs_spread(family, d) and not {"variance", "pearson"}.isdisjoint(kinds)
        mu, comp, variance = link.moments(eta, sd, spread)
        out = from_moments(family, d, mu, comp, variance if spread else None)
    invalid = None if margin is None else ~(margin > (0.0 if sd is None else _INVALID_MASS * sd))
    return {kind: out[kind] for kind in kinds}, invalid
