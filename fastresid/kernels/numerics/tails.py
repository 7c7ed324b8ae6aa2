"""Tail probabilities as ratios to the density, which stay in range however far out the outcome lies.

Each function works on the tail that converges fast, which is the smaller one or nearly so, and says which that is.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fastresid.kernels.numerics.elementary import log, once
from fastresid.kernels.numerics.segments import apart
from fastresid.kernels.numerics.special import divergence, mills, ordered, stirling

Tail = tuple[Array, Array]  # whether it is the lower tail; and its probability, outcome excluded, over the density
HUGE = 1e40  # as a beta shape, it turns the beta function into the gamma function
_ASYMPTOTIC = 3000.0  # with both shapes above this, the leading term of Temme's expansion is good to 3e-5
_SHIFT = 4
_MOST_TERMS = 1000  # of a continued fraction


class _Fraction(NamedTuple):
    terms: Any
    value: Array
    upper: Array  # the ratio of the last two numerators
    lower: Array  # the inverse ratio of the last two denominators
    going: Array


class _Series(NamedTuple):
    terms: Any
    last: Array
    total: Array
    going: Any


def _fraction(a: Array, b: Array, x: Array, gap: Array, wanted: Array) -> Array:
    """DiDonato and Morris's (1992) continued fraction, which needs no subtraction however large a or b is."""
    tolerance = jnp.clip(1e-7 * jnp.minimum(a, b), 1e-15, 1e-7)  # a small shape leaves little for the other tail

    def terms(state: _Fraction) -> _Fraction:
        m, value, upper, lower, going = state
        change = jnp.ones_like(value)
        for _ in range(2):  # Lentz's recurrence
            m += 1
            k, near = m * (b - m) * x / (a + 2 * m - 1), (a + (m - 1)) / (a + 2 * m - 1)
            numerator, denominator = (
                near * (a + b + m - 1) * x * k,
                m + k + (a + m) / (a + 2 * m + 1) * (gap + 1 + m * (2 - x)),
            )
            upper, lower = denominator + numerator / upper, 1 / (denominator + numerator * lower)
            change *= upper * lower
        value = jnp.where(going, value * change, value)
        return _Fraction(m, value, upper, lower, going & (jnp.abs(change - 1) > tolerance))

    first = a / (a + 1) * (gap + 1)
    start = _Fraction(0.0, first, first, jnp.zeros_like(first), wanted & (first > 0))
    end = lax.while_loop(lambda state: (state.terms < _MOST_TERMS) & jnp.any(state.going), terms, start)
    return jnp.where(end.going, jnp.nan, 1 / end.value)


def _beta_ratio(a: Array, b: Array, x: Array, comp: Array) -> Array:
    """The incomplete beta function I_x(a, b) over x^a (1 - x)^b / B(a, b), for x up to about the mean."""
    a, b, x, comp = jnp.broadcast_arrays(a, b, x, comp)
    gap, large = a * comp - b * x, jnp.minimum(a, b) > _ASYMPTOTIC

    def with_expansion(ratio: Array) -> Array:
        n, sd = a + b, jnp.sqrt(a * b / (a + b))
        r = jnp.sign(gap) * jnp.sqrt(2 * (divergence(a, n * x, log(n * x)) + divergence(b, n * comp, log(n * comp))))
        skew = jnp.where(gap < 0.02 * sd, (b - a) / (3 * n * sd), sd / gap - 1 / r)
        return jnp.where(large, (mills(r) + skew) / sd, ratio)

    return lax.cond(jnp.any(large), with_expansion, lambda ratio: ratio, _fraction(a, b, x, gap, ~large))


def beta_tail(a: Any, b: Any, x: Array, comp: Array) -> Tail:
    """Of a beta variable at x, over x^a (1 - x)^b / B(a, b)."""
    lower = (a + 1) * comp > (b + 1) * x
    return lower, _beta_ratio(*ordered(lower, a, b), *ordered(lower, x, comp))


def count_tail(y: Array, b: Any, x: Array, comp: Array, trials: bool) -> Tail:
    """Of a count with P(Y > y) = I_x(y + 1, b): binomial if `trials`, with b the failures, else negative binomial."""
    lower = (y + 2) * comp <= (b + 1) * x
    factor = jnp.where(lower, y * comp, b * x) if trials else jnp.where(lower, y, (y + b) * x)
    shapes = jnp.where(lower, b + trials, y + 1), jnp.where(lower, y, b)
    ratio = _beta_ratio(shapes[0], jnp.where(factor > 0, shapes[1], 1.0), *ordered(lower, comp, x))
    return lower, factor * ratio


def poisson_tail(y: Array, mu: Array, log_mu: Array) -> Tail:
    """A few exact terms, then two of Temme's (1979) expansion: good to 3e-5, at one cost for every count.

    The differences that can cancel are taken in float64. The rest needs only float32, which is twice as fast.
    """
    shapes = jnp.maximum(y - _SHIFT, 1.0), y + _SHIFT + 1  # of the gamma function that remains on each side

    def either(function: Any, lower: Array, dtype: Any = jnp.float32) -> Array:  # computed per record, not per node
        return jnp.where(lower, rounded(function(shapes[0]), dtype), rounded(function(shapes[1]), dtype))

    def rounded(x: Array, dtype: Any = jnp.float32) -> Array:  # a loop that mixes the two types is as slow as float64
        return apart(x.astype(dtype), y.ravel()[0] == -1)

    side = mu > y + 0.5
    a = jnp.where(side, *shapes)
    r = jnp.sqrt(2 * rounded(jnp.minimum(divergence(a, mu, log_mu, either(log, side, y.dtype)), 1e30)))
    gap, short, count = rounded(mu - a), rounded(mu), rounded(y)
    lower = gap > -1  # `side` again, from float32 alone
    scale = either(lambda a: 1 / jnp.sqrt(a), lower)
    q = jnp.abs(gap) * scale
    rate, term, total = jnp.where(lower, 1 / short, short), jnp.ones_like(short), jnp.zeros_like(short)
    for k in range(_SHIFT):
        term *= rate * jnp.where(lower, count - k, once(1 / (count + (k + 1))))
        total += term
    over_r, over_q, signed = 1 / r, 1 / q, jnp.where(lower, scale, -scale)
    first = jnp.where(q > 0.02, over_q - over_r, -signed / 3)
    second = over_r**3 - over_q * (over_q * (over_q + signed) + scale * scale / 12)
    rest = (mills(r, 10) + first + jnp.where(q > 0.2, second, 0.0)) * scale
    rest *= either(lambda a: jnp.exp(stirling(a)), lower) * jnp.where(lower, count - _SHIFT, short)
    return lower, total + jnp.where(term > 0, term * rest, 0.0)


def beta_binomial_tail(y: Array, n: Any, a: Array, b: Array) -> Tail:
    """By summing the probability recurrence outwards from the outcome."""
    lower = y * b < (n - y) * a
    (a, b), start = ordered(lower, b, a), jnp.where(lower, n - y, y)

    def terms(state: _Series) -> _Series:
        done, term, total, _ = state
        for step in range(4):
            k = start + done + step
            term *= jnp.where(k < n, (n - k) * (k + a) / ((k + 1) * ((n - k - 1) + b)), 0.0)
            total += term
        # With a shape below 1 the terms rise again at the end, so they may not be cut short.
        going = jnp.any((term > 0) & ((b < 1) | (term * (n - k) > 1e-12 * (1 + total))))
        return _Series(done + 4, term, total, going)

    first = _Series(0.0, jnp.ones_like(a), jnp.zeros_like(a), going=True)
    return lower, lax.while_loop(lambda state: state.going, terms, first).total
