"""Exponentials and logarithms in float64 that vectorise on a CPU, where XLA's own are slow."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def once(x: Any) -> Array:
    """Marks a value as dear. XLA recomputes all but divisions in every loop that needs them; LLVM drops this one."""
    return x / 1.0


def namespace(x: Any) -> Any:
    """JAX's or NumPy's, for a rule that both the device and the host apply."""
    return jnp if isinstance(x, jax.Array) else np


def as_real(x: Any) -> Array:
    return jnp.asarray(x, jnp.result_type(float, x))


@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    """1 / x, with a slope that takes no second division."""
    return 1 / x


reciprocal.defjvps(lambda dx, value, _: -(dx * value) * value)


def forwards(function: Callable[..., Any]) -> Callable[..., Any]:
    """An elementwise `function` with its slopes taken forwards, since reverse mode cannot pass through a while loop."""

    def slope(k: int, *values: Any) -> Any:
        return jax.jvp(lambda x: function(*values[:k], x, *values[k + 1 :]), [values[k]], [jnp.ones_like(values[k])])[1]

    def rule(values: Any, tangents: Any) -> Any:
        moving = [k for k, t in enumerate(tangents) if not isinstance(t, jax.custom_derivatives.SymbolicZero)]
        return call(*values), sum(forwards(functools.partial(slope, k))(*values) * tangents[k] for k in moving)

    call: Any = jax.custom_jvp(lambda *values: function(*values))
    call.defjvp(rule, symbolic_zeros=True)
    return call


def polynomial(x: Any, coefficients: Sequence[Any]) -> Any:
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
    x = as_real(x)
    if x.dtype != jnp.float64:
        return jnp.exp(x)
    half, rest = _exp_parts(x)
    return once(half * (2 + 2 * rest))


@jax.custom_jvp
def expm1(x: Any) -> Array:
    return once(exp_less(as_real(x), 1.0))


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
    x = as_real(x)
    return once(_log(x, None) if x.dtype == jnp.float64 else jnp.log(x))


@jax.custom_jvp
def log1p(x: Any) -> Array:
    x = as_real(x)
    if x.dtype == jnp.float64:
        return once(_log(1 + x, x))
    return once(jnp.where(jnp.abs(x) < 0.25, _log_ratio(x / (2 + x)), jnp.log(1 + x)))


log.defjvps(lambda dx, _, x: dx / x)
log1p.defjvps(lambda dx, _, x: dx / (1 + x))


def log_add(a: Any, b: Any) -> Array:
    """log(exp(a) + exp(b))."""
    high, low = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return high + log1p(exp(jnp.where(low == -jnp.inf, -jnp.inf, low - high)))
