"""Special functions in float64 that vectorise on a CPU and keep their digits in both tails."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


def once(x: Any) -> Array:
    """Marks a value as dear. XLA recomputes all but divisions in every loop that needs them; LLVM drops this one."""
    return x / 1.0


def _real(x: Any) -> Array:
    return jnp.asarray(x, jnp.result_type(float, x))


@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    """1 / x, with a slope that takes no second division."""
    return 1 / x


reciprocal.defjvps(lambda dx, value, _: -(dx * value) * value)


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Lowest power first. Even and odd powers run as two chains, which halves the latency."""
    square = x * x
    even, odd = (functools.reduce(lambda total, c: total * square + c, coefficients[k::2][::-1]) for k in (0, 1))
    return even + x * odd


# (exp(r) - 1 - r) / r^2 to 16 digits, for |r| up to log(2) / 2: Taylor's series, economised.
_EXP = np.polynomial.Polynomial([1 / math.factorial(k) for k in range(2, 18)]).convert(
    (-0.35, 0.35), np.polynomial.Chebyshev
)
_EXP_COEFFICIENTS: Any = _EXP.truncate(10).convert(kind=np.polynomial.Polynomial).coef.tolist()


def _exp_parts(x: Array) -> tuple[Array, Array]:
    """`half` and `rest` such that exp(x) = 2 half (1 + rest), in float64."""
    x = jnp.where(x < -708.4, -708.4, jnp.where(x > 710, 710.0, x))  # these give 0 and infinity
    k = jnp.round(x * (1 / math.log(2)))
    r = x - k * 0.6931471803691238 - k * 1.9082149292705877e-10  # log 2 in two parts, the first of 32 bits
    half = lax.bitcast_convert_type(lax.bitcast_convert_type(k + (2.0**52 + 1022), jnp.int64) << 52, jnp.float64)
    return half, r + r * r * polynomial(r, _EXP_COEFFICIENTS)


def exp_less(x: Array, less: Any) -> Array:
    """exp(x) - less, which keeps its digits near 0 if `less` is 1. It has no slope, and is not marked as dear."""
    if x.dtype != jnp.float64:
        return jnp.where(less == 0, jnp.exp(x), jnp.expm1(x))
    half, rest = _exp_parts(x)
    return 2 * (half * rest + (half - 0.5 * less))


@jax.custom_jvp
def exp(x: Any) -> Array:
    """As jnp.exp, without the division that XLA's takes in float64."""
    x = _real(x)
    if x.dtype != jnp.float64:
        return jnp.exp(x)
    half, rest = _exp_parts(x)
    return once(half * (2 + 2 * rest))


@jax.custom_jvp
def expm1(x: Any) -> Array:
    return once(exp_less(_real(x), 1.0))


exp.defjvps(lambda dx, value, _: dx * value)
expm1.defjvps(lambda dx, _, x: dx * exp(x))


def _log_ratio(s: Array) -> Array:
    """log((1 + s) / (1 - s)) for |s| up to 0.172."""
    return s * polynomial(s * s, [2 / k for k in range(1, 22 if s.dtype == jnp.float64 else 10, 2)])


def _log(x: Array, less_one: Array | None) -> Array:
    """In float64. Near 1 it uses `less_one`, if given, for the digits that x has lost."""
    bits = lax.bitcast_convert_type(x, jnp.int64)
    above = bits - 0x3FE6A09E667F3BCD  # the bits of sqrt(1/2), so that the mantissa straddles 1
    excess = lax.bitcast_convert_type(bits - (above & (-1 << 52)), jnp.float64) - 1
    # AVX2 cannot convert int64 to float64, so the exponent is written into the mantissa of 2^52.
    biased = lax.shift_right_logical(above + (1024 << 52), jnp.int64(52)) | 0x4330000000000000
    exponent = lax.bitcast_convert_type(biased, jnp.float64) - (2.0**52 + 1024)
    excess = excess if less_one is None else jnp.where(exponent == 0, less_one, excess)
    value = exponent * math.log(2) + _log_ratio(excess / (2 + excess))
    return jnp.where(x > 0, jnp.where(x < jnp.inf, value, x), jnp.where(x == 0, -jnp.inf, jnp.nan))


@jax.custom_jvp
def log(x: Any) -> Array:
    """As jnp.log, which in float64 JAX 0.10 takes one value at a time, at a fifth of this speed."""
    x = _real(x)
    return once(_log(x, None) if x.dtype == jnp.float64 else jnp.log(x))


@jax.custom_jvp
def log1p(x: Any) -> Array:
    x = _real(x)
    if x.dtype == jnp.float64:
        return once(_log(1 + x, x))
    return once(jnp.where(jnp.abs(x) < 0.25, _log_ratio(x / (2 + x)), jnp.log(1 + x)))


log.defjvps(lambda dx, _, x: dx / x)
log1p.defjvps(lambda dx, _, x: dx / (1 + x))


def log_add(a: Any, b: Any) -> Array:
    """log(exp(a) + exp(b))."""
    high, low = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return high + log1p(exp(jnp.where(low == -jnp.inf, -jnp.inf, low - high)))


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
    slopes = (jnp.where(x > 0, log(x) - log_mean, 0.0), 1.0, -x)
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


def _digamma_rest(x: Array) -> tuple[Array, Array, Array]:
    """digamma(x) less the logarithm of the shifted argument, one over that argument, and the shift."""
    z, skipped, small = _shifted(x)
    shared = 1 / (z * skipped)
    r, terms = shared * skipped, _STIRLING[: 6 if x.dtype == jnp.float64 else 2]
    poles = jnp.where(small, (2 * x + 7) * polynomial(x * (x + 7), (720.0, 504.0, 84.0, 4.0)) * (shared * z), 0.0)
    series = r * (r * polynomial(r * r, [-(2 * k + 1) * c for k, c in enumerate(terms)]) - 0.5)
    return series - poles, r, jnp.where(small, 8.0, jnp.zeros_like(x))


@jax.custom_jvp
def digamma_gap(x: Array, end: Array, step: Array) -> Array:
    """digamma(end) - digamma(x), where `step` is end - x: given apart, it keeps its digits when x is large."""
    (low, r, low_shift), (high, _, high_shift) = _digamma_rest(_real(x)), _digamma_rest(_real(end))
    return once(log1p((step + (high_shift - low_shift)) * r) + (high - low))


def _trigamma(x: Array) -> Array:
    """To seven digits, which is all that a Newton step or a conditional sd needs."""
    x = jnp.where(x < 1e30, x, 1e30)
    outer = x * (x + 3)
    inner, z = outer + 2, x + 4
    shared = 1 / (z * outer * inner)  # one division serves the four poles and the series
    r = shared * outer * inner
    poles = ((2 * outer + 9) * inner * inner + (2 * inner + 1) * outer * outer) * (shared * z) ** 2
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
