"""An outcome's moments over a normal predictor, for a family whose variance is no quadratic in the inverse link."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fastresid.kernels.families.base import Data, Family, Moments
from fastresid.kernels.links import UNIT, Link
from fastresid.kernels.numerics.elementary import exp, log
from fastresid.kernels.numerics.quadrature import UNDERFLOW, trapezoid_step
from fastresid.kernels.numerics.special import LOG_ROOT_2PI

_REACH = 7.0  # normal scores, beyond the peak of an integrand
_STRIP = 1.45  # moments that involve exp(-mu) are analytic this near to a real predictor
_WIDEST = 300.0  # sd: the nodes grow in proportion
_LARGEST = 345.0  # logarithm of a mean that can be squared


def out_of_reach(family: Family, link: Link, eta: Any, sd: Any) -> Any:
    """The records whose integral would overflow or take too long; None if none can."""
    if sd is None or family.core.quadratic or not link.bends:
        return None
    return (sd > _WIDEST) | ((eta + sd * (_REACH + 2 * sd) > _LARGEST) & (link.name == "log"))


class _Sums(NamedTuple):
    nodes: Array
    mean: Array
    comp: Array
    change: Array  # in the mean, from its value at the centre
    square: Array  # of that change, with the variance


def integrated_moments(family: Family, link: Link, d: Data, eta: Array, sd: Array) -> Moments:
    """By the trapezoid rule, with the nodes that each record needs for 12 digits."""
    if (lost := out_of_reach(family, link, eta, sd)) is not None:
        sd = jnp.where(lost, jnp.nan, sd)
    step = lax.stop_gradient(trapezoid_step(sd if link.bends else jnp.minimum(sd, 4.0), _STRIP))
    tilt = lax.stop_gradient(sd) * link.bends  # where the mean is exponential, its kth power peaks at k sd
    low, high = (jnp.minimum(_REACH + k * tilt, UNDERFLOW) for k in ((1, 1) if family.means == UNIT else (0, 2)))
    first, count = -jnp.ceil(low / step), jnp.where(step > 0, (low + high) / step + 2, 0.0)

    def at(z: Any) -> Moments:
        m = link.mean(eta + sd * z)
        return family.moments(m.mu, m.comp, d)

    centre = at(0.0).mean

    def add(sums: _Sums) -> _Sums:
        z = (first + sums.nodes) * step
        own, margin = at(z), link.margin(eta + sd * z, family.means)
        used = (sums.nodes < count) & (True if margin is None else margin > 0)
        weight, change = step * exp(-z * z / 2 - LOG_ROOT_2PI), own.mean - centre
        terms = (own.mean, own.comp, change, change * change + own.variance)
        return _Sums(
            sums.nodes + 1, *(x + jnp.where(used, weight * t, 0.0) for x, t in zip(sums[1:], terms, strict=True))
        )

    start, most = _Sums(jnp.zeros((), eta.dtype), *[centre * 0] * 4), jnp.max(count)
    sums = lax.while_loop(lambda sums: sums.nodes < most, add, start)
    return Moments(sums.mean, sums.comp, sums.square - sums.change * sums.change)


def log_moments(family: Family, link: Link, d: Data, eta: Array, sd: Array) -> list[Array]:
    """What `approximations.Logarithms` tabulates."""
    mean, comp, variance = integrated_moments(family, link, d, eta, sd)
    return [log(x) for x in (mean, variance, comp)[: 3 if family.means == UNIT else 2]]
