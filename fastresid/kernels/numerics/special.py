"""Special functions in float64 that vectorise on a CPU and keep their digits in both tails."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from fastresid.kernels.numerics.elementary import (
    as_real,
    exp,
    log,
    log1p,
    once,
    polynomial,
)

LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


@jax.custom_jvp
def divergence(x: Any, mean: Array, log_mean: Array, log_x: Array | None = None) -> Array:
    """x log(x / mean) + mean - x, by a series where the terms cancel (Loader 2000)."""
    x = jnp.asarray(x, mean.dtype)
    v = (x - mean) / jnp.where(x > 0, x + mean, 1.0)
    near = v * (x - mean + x * v * v * polynomial(v * v, [2 / k for k in range(3, 18, 2)]))
    far = x * ((log(x) if log_x is None else log_x) - log_mean) + mean - x
    return once(jnp.where(x > 0, jnp.where(jnp.abs(v) < 0.1, near, far), mean))


@functools.partial(divergence.defjvp, symbolic_zeros=True)
def _divergence_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, log_mean = jnp.asarray(primals[0], primals[1].dtype), primals[2]
    slopes: tuple[Any, ...] = (jnp.where(x > 0, log(x) - log_mean, 0.0), 1.0, -x)
    if not isinstance(tangents[0], SymbolicZero):
        # Where x and its mean move together, these slopes share their rounding, which then cancels.
        excess = (x - primals[1]) / primals[1]
        near = jnp.abs(excess) < 0.2
        excess = jnp.where(near, excess, 0.0)
        close: tuple[Any, ...] = log1p(excess), -excess, 0.0
        slopes = tuple(jnp.where(near, a, b) for a, b in zip(close, slopes, strict=True))
    value = divergence(*primals)
    change = sum(slope * t for slope, t in zip(slopes, tangents, strict=False) if not isinstance(t, SymbolicZero))
    return value, jnp.broadcast_to(change, value.shape)


_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def _shifted(x: Array) -> tuple[Array, Array, Array]:
    """An argument of at least 8, the product of the factors skipped to reach it, and where any were."""
    small = x < 8
    pair = jnp.where(small, x * (x + 7), 1.0)  # (x + k)(x + 7 - k) differs from this by a constant
    return jnp.where(small, x + 8, x), jnp.where(small, pair * (pair + 6) * (pair + 10) * (pair + 12), 1.0), small


def stirling(x: Any) -> Array:
    """log gamma(x) less Stirling's formula (x - 1/2) log x - x + log sqrt(2 pi)."""
    z, skipped, small = _shifted(x)
    shift = (z - 0.5) * log(z) - (x - 0.5) * log(x) - 8 - log(skipped)
    r = 1 / z
    return once(polynomial(r * r, _STIRLING) * r + jnp.where(small, shift, 0.0))


def log_rise(x: Array, step: Any) -> Array:
    """log(gamma(x + step) / gamma(x) / x^step)."""
    return (x + step - 0.5) * log1p(step / x) - step + stirling(x + step) - stirling(x)


def _shifted_by_four(x: Array) -> tuple[Array, Array, Array]:
    """1 / (x + 4), 1 / (x (x + 3)) and 1 / ((x + 1)(x + 2)), by one division."""
    outer = x * (x + 3)
    inner, z = outer + 2, x + 4
    shared = 1 / (z * outer * inner)
    return shared * outer * inner, shared * z * inner, shared * z * outer


def _digamma_rest(x: Array) -> tuple[Array, Array, Any]:
    """digamma(x) less the logarithm of the shifted argument, one over that argument, and the shift."""
    shift: Any
    terms: tuple[float, ...]
    if x.dtype == jnp.float64:
        z, skipped, small = _shifted(x)
        shared = 1 / (z * skipped)
        r, terms, shift = shared * skipped, _STIRLING[:6], jnp.where(small, 8.0, 0.0)
        poles = jnp.where(small, (2 * x + 7) * polynomial(x * (x + 7), (720.0, 504.0, 84.0, 4.0)) * (shared * z), 0.0)
    else:
        (r, outer, inner), terms, shift = _shifted_by_four(x), _STIRLING[:3], 4.0
        poles = (2 * x + 3) * (outer + inner)
    return r * (r * polynomial(r * r, [-(2 * k + 1) * c for k, c in enumerate(terms)]) - 0.5) - poles, r, shift


@jax.custom_jvp
def digamma_gap(x: Array, end: Array, step: Array) -> Array:
    """digamma(end) - digamma(x), where `step` is end - x: given apart, it keeps its digits when x is large."""
    (low, r, low_shift), (high, _, high_shift) = _digamma_rest(as_real(x)), _digamma_rest(as_real(end))
    rise = (step + (high_shift - low_shift)) * r
    return once((log1p(rise) if rise.dtype == jnp.float64 else log(1 + rise)) + (high - low))  # float32 is only a start


def _trigamma(x: Array) -> Array:
    """To seven digits, which is all that a Newton step or a conditional sd needs."""
    x = jnp.where(x < 1e30, x, 1e30) if x.dtype == jnp.float64 else x
    r, outer, inner = _shifted_by_four(x)
    poles = outer * (2 + 9 * outer) + inner * (2 + inner)
    return poles + r * (1 + r * (0.5 + r * polynomial(r * r, (1 / 6, -1 / 30, 1 / 42, -1 / 30))))


digamma_gap.defjvps(
    lambda dx, _, x, end, step: -_trigamma(x) * dx, lambda de, _, x, end, step: _trigamma(end) * de, None
)


@functools.cache
def _mills_coefficients(degree: int) -> list[float]:
    def scaled(t: float) -> float:
        x = 4 * (1 + t) / (1 - t)
        if x < 2:
            return (x + 4) * math.erfc(x / math.sqrt(2)) * math.exp(x * x / 2) * math.sqrt(math.pi / 2)
        return (x + 4) / functools.reduce(lambda tail, k: x + k / tail, range(200, 0, -1), x)

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(scaled), degree)).tolist()


def mills(x: Array, degree: int = 21) -> Array:
    """The normal upper tail over the normal density, for x of at least 0. Degree 21 gives 15 digits, and 10 gives 7."""
    r = 1 / (x + 4)
    return once(r * polynomial(1 - 8 * r, _mills_coefficients(degree)))


def normal_tails(x: Array) -> tuple[Array, Array, Array, Array]:
    """The standard normal's lower and upper tail at x, then their logarithms."""
    left = x < 0
    ratio, log_density = mills(jnp.where(left, -x, x)), -0.5 * x * x - LOG_ROOT_2PI
    small = exp(log_density) * ratio
    return (*ordered(left, small, 1 - small), *ordered(left, log_density + log(ratio), log1p(-small)))


def ordered(keep: Array, a: Any, b: Any) -> tuple[Array, Array]:
    """(a, b) where `keep` holds and (b, a) elsewhere."""
    return jnp.where(keep, a, b), jnp.where(keep, b, a)


def normal_score(log_tail: Array) -> Array:
    """The x whose upper normal tail has this logarithm, for tails up to a little over one half.

    Newton steps on the log scale refine Abramowitz and Stegun's 26.2.22, so no tail is too small.
    """
    t = jnp.sqrt(-2 * log_tail)
    x = t - (2.30753 + 0.27061 * t) / (1 + t * (0.99229 + 0.04481 * t))
    for _ in range(2):
        ratio = mills(x)
        x += (log(ratio) - 0.5 * x * x - LOG_ROOT_2PI - log_tail) * ratio
    return x


def signed_score(is_lower: Array, log_tail: Array) -> Array:
    """The normal quantile, from the logarithm of the smaller tail."""
    size = normal_score(log_tail)
    return jnp.where(is_lower, -size, size)
