"""Moments of a probability whose linear predictor is normal.

Each function takes the predictor's mean and sd, and returns the probability's mean, the complement of that mean and
the probability's variance. The smaller tail is integrated directly, so both keep their relative accuracy. A record's
nodes depend on that record alone.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fastresid.kernels.numerics.elementary import exp, exp_less, expm1, log1p, once
from fastresid.kernels.numerics.special import LOG_ROOT_2PI, normal_tails, ordered

LinkMoments = tuple[Array, Array, Any]
_LOGIT_PAIRS, _CLOGLOG_PAIRS = 16, 6  # pairs of nodes in one fused loop; the logit needs no more up to sd 1.3
_WIDE = 100.0  # past this sd it is cheaper to integrate over the link's own distribution
UNDERFLOW = 38.0  # normal scores beyond this carry no representable mass


def trapezoid_step(sd: Array, strip: float) -> Array:
    """The trapezoid step with an error near 1e-12, for an integrand analytic within `strip` of the real line."""
    sd = jnp.maximum(sd, 0.25 * strip)
    return jnp.minimum(2 * math.pi * strip * sd / (28.5 * sd * sd + strip * strip / 2), 0.65)


def _sum_chunks(chunk: Callable[[Any], Any], pairs: int, step: Array, reach: Array) -> Any:
    """The integrals from chunk(0) + chunk(pairs) + ..., for each record until its nodes reach that normal score."""
    needed = lax.stop_gradient(jnp.where(reach > 0, jnp.minimum(reach, UNDERFLOW) * (1 / step) - 0.5, 0.0))

    def add(state: tuple[Array, Any]) -> tuple[Array, Any]:
        done, totals = state
        return done + pairs, jax.tree.map(lambda a, b: a + jnp.where(done < needed, b, 0.0), totals, chunk(done))

    most = jnp.max(jnp.where(needed > 0, needed, 0.0))
    totals = lax.while_loop(lambda state: state[0] < most, add, (jnp.asarray(pairs, step.dtype), chunk(0.0)))[1]
    return jax.tree.map(lambda total: total * (step * math.exp(-LOG_ROOT_2PI)), totals)


def _normal_weights(done: Any, pairs: int, step: Array) -> list[Array]:
    """exp(-z^2 / 2) at the next nodes, by recurrence."""
    first = exp(-0.5 * step * step)
    weight: Any = 1.0 if isinstance(done, float) else exp(-0.5 * (done * step) ** 2)
    ratio, weights = first if isinstance(done, float) else exp(-(done + 0.5) * step * step), []
    for _ in range(pairs):
        weight, ratio = weight * ratio, ratio * (first * first)
        weights.append(weight)
    return weights


def _sum_fractions(fractions: list[tuple[Array, Array]], together: int) -> Array:
    """A few at a time over a common denominator, since a division costs more than the three products that spare it."""
    lots = (fractions[k : k + together] for k in range(0, len(fractions), together))
    sums = [jnp.divide(*functools.reduce(lambda a, b: (a[0] * b[1] + b[0] * a[1], a[1] * b[1]), lot)) for lot in lots]
    return sum(sums[1:], sums[0])


def logit_moments(eta: Array, sd: Array, spread: bool) -> LinkMoments:
    """With e = exp(-|eta|) and g = 2 e cosh(sd z), the tails at z and -z sum to (2 e^2 + g) / (1 + e^2 + g).

    Equal spacing gives g by recurrence, so the nodes need no exponential.
    """
    low, narrow = eta < 0, jnp.where(sd > _WIDE, 0.0, sd)
    folded, step = jnp.where(low, eta, -eta), lax.stop_gradient(trapezoid_step(narrow, math.pi))
    e, rise = exp(folded), exp(narrow * step)
    square, fall = e * e, 1 / rise
    certain = -math.log(jnp.finfo(eta.dtype).eps)  # log odds past which a probability is 1
    together = 4 if eta.dtype == jnp.float64 else 1  # as many as cannot overflow

    def chunk(done: Any) -> list[Array]:
        first = isinstance(done, float)
        up = e if first else exp(jnp.minimum(folded + done * narrow * step, certain))
        down = e if first else e * exp(-done * narrow * step)
        before, g = up + down, up * rise + down * fall
        tails, products = ([(e, 1 + e)], [(e, (1 + e) ** 2)]) if first else ([], [])
        for weight in _normal_weights(done, _LOGIT_PAIRS, step):
            both = 1 + square + g
            tails.append((weight * (2 * square + g), both))
            products.append((weight * (4 * square + g * (1 + square)), both * both))
            before, g = g, g * (rise + fall) - before
        lots = [(tails, together), (products, max(together // 2, 1))][: 1 + spread]  # of p, and of p(1 - p)
        return [_sum_fractions(fractions, count + first * (count > 1)) for fractions, count in lots]

    peak = jnp.minimum((1 + spread) * narrow, -folded * (1 / jnp.maximum(narrow, 1e-9)))  # of a far tail's integrand
    tail, *product = _sum_chunks(chunk, _LOGIT_PAIRS, step, jnp.maximum(peak + 6.2, 7.0))
    variance = jnp.maximum(tail * (1 - tail) - product[0], 0.0) if spread else None
    return _or_wide(tail, variance, low, jax.nn.sigmoid, eta, sd)


@jax.custom_jvp
def _cloglog(hazard: Array, low: Array) -> Array:
    """The upper tail where `low` is 0, and minus the lower tail where it is 1."""
    return exp_less(-hazard, low)


_cloglog.defjvps(lambda dx, _, hazard, low: -dx * exp(-hazard), None)


def cloglog_moments(eta: Array, sd: Array, spread: bool) -> LinkMoments:
    low, narrow = eta < -0.37, jnp.where(sd > _WIDE, 0.0, sd)
    ceiling = 0.8 * math.log(jnp.finfo(eta.dtype).max)
    # The upper tail peaks at z = -W / sd with curvature 1 + W, where W is Lambert's function of sd^2 exp(eta).
    rough = log1p(narrow * narrow * exp(jnp.minimum(eta, ceiling)))
    lambert = jnp.where(low, 0.0, jnp.minimum(rough * (1 - log1p(rough) / (2 + rough)), UNDERFLOW * narrow))
    peak = jnp.where(low, jnp.minimum((1 + spread) * narrow * narrow, -eta), 1.03 * lambert) / jnp.maximum(narrow, 1e-9)
    step = lax.stop_gradient(jnp.minimum(trapezoid_step(narrow, 1.45), 0.7 / jnp.sqrt(1 + lambert)))
    rise, fall = exp(narrow * step), exp(-narrow * step)

    def exp_at(shift: Any) -> Array:
        return exp(jnp.minimum(eta + shift * narrow * step, ceiling))

    less = low.astype(eta.dtype)
    centre = once(_cloglog(exp_at(0.0), less))

    def chunk(done: Any) -> list[Array]:
        up, down, first, second = exp_at(done), exp_at(-done), jnp.zeros_like(eta), jnp.zeros_like(eta)
        for weight in _normal_weights(done, _CLOGLOG_PAIRS, step):
            up, down = up * rise, down * fall
            a, b = _cloglog(up, less) - centre, _cloglog(down, less) - centre
            first, second = first + weight * (a + b), second + weight * (a * a + b * b)
        return [first, second][: 1 + spread]

    first, *second = _sum_chunks(chunk, _CLOGLOG_PAIRS, step, jnp.maximum(peak + 6.2, 7.0))
    variance = jnp.maximum(second[0] - first**2, 0.0) if spread else None
    tail = jnp.where(low, -centre - first, centre + first)
    return _or_wide(tail, variance, low, lambda x: -expm1(-exp(x)), eta, sd)


def _or_wide(
    tail: Array, variance: Any, low: Array, cdf: Callable[[Array], Array], eta: Array, sd: Array
) -> LinkMoments:
    """The moments, from the smaller tail: the lower one where `low`.

    Where sd is very large they come instead from integrals over the distribution whose CDF is the inverse link.
    """
    scale, wide = jnp.maximum(sd, _WIDE), sd > _WIDE

    def add(k: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        x = k.astype(eta.dtype) / 4
        p, mass = jax.jvp(cdf, (x,), (jnp.full_like(x, 0.25),))
        z = (eta - x) / scale
        product = p * (1 - p) / 4 * exp(-0.5 * z * z - LOG_ROOT_2PI) / scale
        return totals[0] + mass * normal_tails(jnp.where(low, z, -z))[0], totals[1] + product

    def widened(tail: Array, variance: Any) -> tuple[Array, Any]:
        own, product = lax.fori_loop(-200, 200, add, (jnp.zeros_like(tail),) * 2)
        spread = None if variance is None else jnp.where(wide, own * (1 - own) - product, variance)
        return jnp.where(wide, own, tail), spread

    tail, variance = lax.cond(jnp.any(wide), widened, lambda *kept: kept, tail, variance)
    return (*ordered(low, tail, 1 - tail), variance)


def probit_moments(eta: Array, sd: Array, spread: bool) -> LinkMoments:
    """The mean is a normal tail, and the variance a difference of two of Owen's T functions."""
    a, root = eta / jnp.sqrt(1 + sd * sd), jnp.sqrt(1 + 2 * sd * sd)
    width = 2 * sd * sd / (root * (root + 1))  # 1 - 1 / root
    variance = jnp.zeros_like(a)
    for node, weight in zip(*np.polynomial.legendre.leggauss(14), strict=True) if spread else ():
        square = 1 + (1 - width * (1 + node) / 2) ** 2
        variance += weight * exp(-0.5 * a * a * square) / square
    return (*normal_tails(a)[:2], variance * width / (2 * math.pi))
