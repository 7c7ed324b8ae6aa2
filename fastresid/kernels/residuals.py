"""Means, variances and residuals of records, at a known or a normally distributed linear predictor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.families.base import Data, Family, Moments, Shares, weighted
from fastresid.kernels.links import UNIT, Link
from fastresid.kernels.marginal import integrated_moments
from fastresid.kernels.numerics.elementary import log
from fastresid.kernels.numerics.special import LOG_ROOT_2PI
from fastresid.kernels.quantile import quantile_residual, score_of_tail, zero_probability


class Predictor(NamedTuple):
    """The linear predictor of each record under one target."""

    eta: Any
    exp_eta: Any = None  # if it is at hand
    sd: Any = None  # if the target averages over a normal predictor
    approximation: Any = None  # of the moments at that sd, if there is one: a quadratic family needs only the link's


def from_moments(family: Family, d: Data, moments: Moments) -> dict[str, Array]:
    """Mean, variance, response and Pearson residual; and "pearson square", which needs no root."""
    y = d.y if d.trials is None else d.y / d.trials
    response = (
        jnp.where(y > 0.5, moments.comp - (1 - y), y - moments.mean) if family.means == UNIT else y - moments.mean
    )
    variance = jnp.where((response == 0) & (moments.variance == 0), 1.0, moments.variance)
    out = {"mean": moments.mean, "variance": moments.variance, "response": response}
    return out | {"pearson": response / jnp.sqrt(variance), "pearson square": response * (response / variance)}


def needs_spread(family: Family, d: Data, kinds: Sequence[str]) -> bool:
    """Whether these kinds need the mean's variance. A Bernoulli outcome's follows from its mean."""
    bernoulli = family.has_trials and d.trials is None and d.weights is None
    return not bernoulli and not {"variance", "pearson", "pearson square"}.isdisjoint(kinds)


def link_moments(link: Link, spread: bool, eta: Array, sd: Array) -> tuple[Array, ...]:
    return link.moments(eta, None, sd, spread)[: 3 if spread else 2]


def _over_predictor(family: Family, link: Link, d: Data, at: Predictor, *, spread: bool) -> Moments:
    if not family.quadratic:
        if at.approximation is None:
            return integrated_moments(family, link, d, at.eta, at.sd)
        return at.approximation.moments(at.eta)
    if at.approximation is None:
        mu, comp, variance = link.moments(at.eta, at.exp_eta, at.sd, spread)
    else:
        mu, comp, variance = at.approximation.moments(at.eta, at.exp_eta, spread)
    return family.averaged(mu, comp, variance, d) if spread else family.moments(mu, comp, d)


def residuals(family: Family, link: Link, kinds: tuple[str, ...], d: Data, at: Predictor, v: Any = None) -> Any:
    """The kinds asked for. Besides the public ones there are "zero", its probability, and the squares to be summed."""
    if at.sd is not None:
        moments = _over_predictor(family.core, link, d, at, spread=needs_spread(family, d, kinds))
        out = from_moments(family, d, family.diluted(moments, d))
        return {kind: out[kind] for kind in kinds}
    m = link.mean(at.eta, at.exp_eta)
    out = from_moments(family, d, family.moments(m.mu, m.comp, d))
    if {"deviance", "deviance square"}.intersection(kinds):
        square = -2 * weighted(family.log_ratio(m, d), d)
        size = jnp.sqrt(jnp.where(square > 0, square, 1.0))
        out["deviance"] = jnp.where(square > 0, jnp.sign(out["response"]) * size, out["pearson"])
        out["deviance square"] = jnp.maximum(square, 0.0)
    if "quantile" in kinds:
        out["quantile"] = quantile_residual(family, m, d, v)
    if "log_density" in kinds:
        out["log_density"] = family.log_density(m, d)
    if "zero" in kinds:
        out["zero"] = zero_probability(family, m, d)
    return {kind: out[kind] for kind in kinds}


def from_integrals(family: Family, kinds: tuple[str, ...], d: Data, sums: dict[str, Array]) -> dict[str, Array]:
    """The kinds asked for, from what `predictive.predict` gives."""
    out = dict(sums)
    if "mean" in sums:
        out |= from_moments(family, d, Moments(sums["mean"], sums.get("comp", 1 - sums["mean"]), sums["variance"]))
    if "log_joint" in sums:
        out["log_density"] = sums["log_joint"] - sums["log_total"]
    elif "log_density" in kinds:  # the Gaussian closed form
        out["log_density"] = -(out["pearson square"] + log(out["variance"])) / 2 - LOG_ROOT_2PI
    if "log_tail" in sums:
        shares = Shares(*(sums[key] for key in Shares._fields)) if family.atoms else None
        out["quantile"] = score_of_tail(sums["is_lower"], sums["log_tail"] - sums["log_total"], shares)
    elif "quantile" in kinds:  # the Gaussian closed form
        out["quantile"] = out["pearson"]
    return {kind: out[kind] for kind in kinds}
