"""Moments of a probability whose linear predictor is normal.

Each function takes the predictor's mean and sd, and returns the probability's mean, the complement of that mean and
the probability's variance. The smaller tail is integrated directly, so both keep their relative accuracy. A record's
nodes depend on that record alone.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fastresid.kernels.special import LOG_ROOT_2PI, log1p, normal_tails, ordered, polynomial

Moments = tuple[Array, Array, Any]
_PAIRS = 12  # pairs of nodes in one fused loop: all that the logit needs up to sd 1
_WIDE = 100.0  # past this sd it is cheaper to integrate over the link's own distribution
_UNDERFLOW = 38.0  # normal scores beyond this carry no representable mass


def _step(sd: Array, strip: float) -> Array:
    """The trapezoid step with an error near 1e-12, for an integrand analytic within `strip` of the real line."""
    sd = jnp.maximum(sd, 0.25 * strip)
    return jnp.minimum(2 * math.pi * strip * sd / (28.5 * sd * sd + strip * strip / 2), 0.65)


def _sum_chunks(chunk: Callable[[Any], Array], step: Array, reach: Array) -> Array:
    """chunk(0) + chunk(_PAIRS) + ..., for each record until its nodes reach that normal score."""
    needed = jnp.minimum(reach, _UNDERFLOW) / step - 0.5

    def add(state: tuple[Array, Array]) -> tuple[Array, Array]:
        done, total = state
        return done + _PAIRS, total + jnp.where(done < needed, chunk(done), 0.0)

    most = jnp.max(jnp.where(needed > 0, needed, 0.0))
    return lax.while_loop(lambda state: state[0] < most, add, (jnp.asarray(_PAIRS, step.dtype), chunk(0.0)))[1]


def _normal_weights(done: Any, step: Array) -> list[Array]:
    """exp(-z^2 / 2) at the next _PAIRS nodes, by recurrence."""
    decay = jnp.exp(-step * step)
    weight, ratio = jnp.exp(-0.5 * (done * step) ** 2), jnp.exp(-(done + 0.5) * step * step)
    weights = []
    for _ in range(_PAIRS):
        weight, ratio = weight * ratio, ratio * decay
        weights.append(weight)
    return weights


def _logit_tail(eta: Array, sd: Array, powers: int) -> Array:
    """The logistic-normal integral for eta of at most 0.

    With e = exp(eta) and g = 2 e cosh(sd z), the nodes at z and -z sum to (2 e^2 + g) / (1 + e^2 + g), and equal
    spacing gives g by recurrence: a pair of nodes costs one division and no exponential.
    """
    step = lax.stop_gradient(_step(sd, math.pi))
    e, rise = jnp.exp(eta), jnp.exp(sd * step)
    square, fall = e * e, 1 / rise

    def chunk(done: Any) -> Array:
        if isinstance(done, float):
            up, down, total = e, e, e / (1 + e)
        else:
            up, down = jnp.exp(jnp.minimum(eta + done * sd * step, 60.0)), e * jnp.exp(-done * sd * step)
            total = jnp.zeros_like(e)
        before, g = up + down, up * rise + down * fall
        for weight in _normal_weights(done, step):
            total += weight * (2 * square + g) / (1 + square + g)
            before, g = g, g * (rise + fall) - before
        return total

    peak = jnp.minimum(powers * sd, -eta / jnp.maximum(sd, 1e-9))  # where a far tail has its mass
    return _sum_chunks(chunk, step, lax.stop_gradient(jnp.maximum(peak + 6.2, 7.0))) * step * math.exp(-LOG_ROOT_2PI)


def logit_moments(eta: Array, sd: Array, spread: bool) -> Moments:
    low = eta < 0
    folded, narrow = jnp.where(low, eta, -eta), jnp.where(sd > _WIDE, 0.0, sd)
    if spread:  # E[p(1 - p)] is the slope of E[p]
        tail, slope = jax.jvp(lambda x: _logit_tail(x, narrow, 2), (folded,), (jnp.ones_like(folded),))
        return _or_wide(tail, jnp.maximum(tail * (1 - tail) - slope, 0.0), low, jax.nn.sigmoid, eta, sd)
    return _or_wide(_logit_tail(folded, narrow, 1), None, low, jax.nn.sigmoid, eta, sd)


def _cloglog(e: Array, low: Any = True) -> Array:
    """1 - exp(-e) where `low` holds, and exp(-e) elsewhere."""
    series = e * polynomial(e, [(-1) ** k / math.factorial(k + 1) for k in range(6)])
    upper = jnp.exp(-e)
    return jnp.where(low, jnp.where(e < 0.01, series, 1 - upper), upper)


def cloglog_moments(eta: Array, sd: Array, spread: bool) -> Moments:
    low, narrow = eta < -0.37, jnp.where(sd > _WIDE, 0.0, sd)
    ceiling = 0.8 * math.log(jnp.finfo(eta.dtype).max)
    # The upper tail peaks at z = -W / sd with curvature 1 + W, where W is Lambert's function of sd^2 exp(eta).
    rough = log1p(narrow * narrow * jnp.exp(jnp.minimum(eta, ceiling)))
    lambert = jnp.where(low, 0.0, jnp.minimum(rough * (1 - log1p(rough) / (2 + rough)), _UNDERFLOW * narrow))
    peak = jnp.where(low, jnp.minimum((1 + spread) * narrow * narrow, -eta), 1.03 * lambert) / jnp.maximum(narrow, 1e-9)
    step = lax.stop_gradient(jnp.minimum(_step(narrow, 1.45), 0.7 / jnp.sqrt(1 + lambert)))
    rise, fall = jnp.exp(narrow * step), jnp.exp(-narrow * step)

    def exp_at(shift: Any) -> Array:
        return jnp.exp(jnp.minimum(eta + shift * narrow * step, ceiling))

    centre = _cloglog(exp_at(0.0), low)

    def chunk(done: Any) -> Array:
        up, down, first, second = exp_at(done), exp_at(-done), jnp.zeros_like(eta), jnp.zeros_like(eta)
        for weight in _normal_weights(done, step):
            up, down = up * rise, down * fall
            a, b = _cloglog(up, low) - centre, _cloglog(down, low) - centre
            first, second = first + weight * (a + b), second + weight * (a * a + b * b)
        return lax.complex(first, second) if spread else first  # one output keeps the nodes in one fused loop

    sums = _sum_chunks(chunk, step, lax.stop_gradient(jnp.maximum(peak + 6.2, 7.0))) * step * math.exp(-LOG_ROOT_2PI)
    variance = jnp.maximum(sums.imag - sums.real**2, 0.0) if spread else None
    return _or_wide(centre + sums.real, variance, low, lambda x: -jnp.expm1(-jnp.exp(x)), eta, sd)


def _or_wide(tail: Array, variance: Any, low: Array, cdf: Callable[[Array], Array], eta: Array, sd: Array) -> Moments:
    """The moments, from the smaller tail: the lower one where `low`.

    Where sd is very large they come instead from integrals over the distribution whose CDF is the inverse link.
    """
    scale, wide = jnp.maximum(sd, _WIDE), sd > _WIDE

    def add(k: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        x = k.astype(eta.dtype) / 4
        p, mass = jax.jvp(cdf, (x,), (jnp.full_like(x, 0.25),))
        z = (eta - x) / scale
        product = p * (1 - p) / 4 * jnp.exp(-0.5 * z * z - LOG_ROOT_2PI) / scale
        return totals[0] + mass * normal_tails(jnp.where(low, z, -z))[0], totals[1] + product

    def widened(tail: Array, variance: Any) -> tuple[Array, Any]:
        own, product = lax.fori_loop(-200, 200, add, (jnp.zeros_like(tail),) * 2)
        spread = None if variance is None else jnp.where(wide, own * (1 - own) - product, variance)
        return jnp.where(wide, own, tail), spread

    tail, variance = lax.cond(jnp.any(wide), widened, lambda *kept: kept, tail, variance)
    return (*ordered(low, tail, 1 - tail), variance)


def probit_moments(eta: Array, sd: Array, spread: bool) -> Moments:
    """The mean is a normal tail, and the variance a difference of two of Owen's T functions."""
    a, root = eta / jnp.sqrt(1 + sd * sd), jnp.sqrt(1 + 2 * sd * sd)
    width = 2 * sd * sd / (root * (root + 1))  # 1 - 1 / root
    variance = jnp.zeros_like(a)
    for node, weight in zip(*np.polynomial.legendre.leggauss(14), strict=True) if spread else ():
        square = 1 + (1 - width * (1 + node) / 2) ** 2
        variance += weight * jnp.exp(-0.5 * a * a * square) / square
    return (*normal_tails(a)[:2], variance * width / (2 * math.pi))
