"""Means, variances and residuals of records, at a known or a normally distributed linear predictor."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.families import Data, Family
from fastresid.kernels.links import UNIT, Link
from fastresid.kernels.quantile import quantile_residual, score, zero_probability
from fastresid.kernels.tables import interpolate

_INVALID_MASS = 6.3613409  # normal scores beyond this hold 1e-10 of the mass


def from_moments(family: Family, d: Data, mu: Array, comp: Array, spread: Array | None) -> dict[str, Array]:
    """Mean, variance, response and Pearson residual, given the mean's expectation, complement and variance."""
    variance = family.variance(mu, comp, d)
    if spread is not None:
        curvature = family.curvature(d)
        variance += jnp.where(curvature == 0, 0.0, curvature * spread)  # the spread may have overflowed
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


def needs_spread(family: Family, d: Data, kinds: Sequence[str]) -> bool:
    """Whether these kinds need the mean's variance. A Bernoulli outcome's follows from its mean."""
    bernoulli = family.has_trials and d.trials is None and d.weights is None
    return not bernoulli and not {"variance", "pearson"}.isdisjoint(kinds)


def moments(link: Link, spread: bool, eta: Array, sd: Array) -> tuple[Array, ...]:
    return link.moments(eta, sd, spread)[: 2 + spread]


def residuals(
    family: Family,
    link: Link,
    kinds: tuple[str, ...],
    d: Data,
    eta: Array,
    sd: Any = None,
    v: Any = None,
    table: Any = None,
) -> Any:
    """The kinds asked for, and where the mean is invalid (None if it cannot be).

    With `sd` they are marginal over eta, and the link's moments come from its `table` if there is one.
    """
    margin = link.margin(eta, family.means)
    if sd is None:
        m = link.mean(eta)
        out = from_moments(family, d, m.mu, m.comp, None)
        if "deviance" in kinds:
            square = -2 * family.log_ratio(m, d) * (1.0 if d.weights is None else d.weights)
            size = jnp.sqrt(jnp.where(square > 0, square, 1.0))
            out["deviance"] = jnp.where(square > 0, jnp.sign(out["response"]) * size, out["pearson"])
        if "quantile" in kinds:
            out["quantile"] = quantile_residual(family, m, d, v)
        if "zero" in kinds:
            out["zero"] = zero_probability(family, m, d)
    else:
        spread = needs_spread(family, d, kinds)
        mu, comp, variance = link.moments(eta, sd, spread) if table is None else interpolate(table, eta)
        out = from_moments(family, d, mu, comp, variance if spread else None)
    invalid = None if margin is None else ~(margin > (0.0 if sd is None else _INVALID_MASS * sd))
    return {kind: out[kind] for kind in kinds}, invalid


def from_integrals(family: Family, kinds: tuple[str, ...], d: Data, sums: dict[str, Array]) -> dict[str, Array]:
    """The kinds asked for, from what `predictive.predict` gives."""
    out = dict(sums)
    if "mu" in sums:
        out |= from_moments(family, d, sums["mu"], sums.get("comp", 1 - sums["mu"]), sums["spread"])
    if "quantile" in kinds:
        closed_form = "log_tail" not in sums
        out["quantile"] = (
            out["pearson"] if closed_form else score(sums["is_lower"], sums["log_tail"] - sums["log_total"])
        )
    return {kind: out[kind] for kind in kinds}


def means(family: Family, link: Link, eta: Array) -> tuple[Array, Array | None]:
    """The mean, and its complement if a probability. An invalid one, whose group fails, stays at the edge."""
    m = link.mean(eta)
    mu, comp = (jnp.clip(x, *family.means) for x in (m.mu, m.comp))
    return mu, comp if family.means == UNIT else None
