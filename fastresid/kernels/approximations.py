"""Marginal moments at one sd, in forms that cost far less than a quadrature for each record."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fastresid.kernels.families.base import Moments
from fastresid.kernels.numerics.elementary import exp, once, polynomial
from fastresid.kernels.numerics.quadrature import LinkMoments
from fastresid.kernels.numerics.segments import apart, take
from fastresid.kernels.numerics.special import ordered

REACH, PER_UNIT, DEGREE = 24, 32, 4  # pieces run from -REACH to REACH
PIECES = 2 * REACH * PER_UNIT


def _looked_up(functions: Array, eta: Array) -> list[Array]:
    below = jnp.floor(eta * PER_UNIT)
    within = eta * PER_UNIT - below - 0.5
    first = (jnp.clip(below.astype(jnp.int32), -PIECES // 2, PIECES // 2 - 1) + PIECES // 2) * (DEGREE + 1)

    def value(coefficients: Array) -> Array:
        total = take(coefficients, first)
        for k in range(DEGREE):
            total = total * within + take(coefficients, first + k + 1)
        return apart(total, first.ravel()[0] < 0)

    return [value(coefficients) for coefficients in functions]


class Piecewise(NamedTuple):
    """Polynomials on even pieces of the predictor, for any link.

    The coefficients have shape (functions, PIECES * (DEGREE + 1)), highest power first. The first function is the
    mean, or where negative minus its complement. The second, if any, is the variance.
    """

    coefficients: Any

    def moments(self, eta: Array, exp_eta: Array | None, spread: bool) -> LinkMoments:
        tail, *variance = _looked_up(self.coefficients[: 1 + spread], eta)
        return (*ordered(tail > 0, jnp.abs(tail), 1 - jnp.abs(tail)), variance[0] if spread else None)


class Logarithms(NamedTuple):
    """Likewise, for a family that is not quadratic: the logarithms of its mean, variance and any complement."""

    coefficients: Any

    def moments(self, eta: Array) -> Moments:
        mean, variance, *comp = map(exp, _looked_up(self.coefficients, eta))
        return Moments(mean, comp[0] if comp else 1 - mean, variance)


class Rational(NamedTuple):
    """For the logit: the smaller tail as x P(x) / Q(x), with x = exp(-|eta|). It needs no gather.

    The two rows hold the coefficients of P and Q, lowest power first. None is negative, so nothing cancels.
    """

    coefficients: Any

    def moments(self, eta: Array, exp_eta: Array | None, spread: bool) -> LinkMoments:
        def smaller(x: Array) -> Array:
            return x * polynomial(x, list(self.coefficients[0, :-1])) / polynomial(x, list(self.coefficients[1]))

        x = exp(-jnp.abs(eta)) if exp_eta is None else jnp.where(exp_eta < 1, exp_eta, 1 / exp_eta)
        tail, slope = jax.jvp(smaller, (x,), (x,))  # the slope in eta is the mean of p (1 - p)
        variance = once(jnp.maximum(tail * (1 - tail) - slope, 0.0)) if spread else None
        return (*ordered(eta < 0, tail, 1 - tail), variance)
