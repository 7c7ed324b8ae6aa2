"""Functions of the linear predictor as polynomials on even pieces: far cheaper than a quadrature for each record."""

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.numerics.segments import apart, take
from fastresid.kernels.numerics.special import ordered
from fastresid.kernels.quadrature import Moments

REACH, PER_UNIT, DEGREE = 24, 32, 4  # pieces run from -REACH to REACH
PIECES = 2 * REACH * PER_UNIT


def interpolate(table: Array, eta: Array) -> Moments:
    """As `Link.moments`, from coefficients of shape (functions, PIECES * (DEGREE + 1)), highest power first.

    The first function is the mean, or where negative minus its complement. The second, if any, is the variance.
    """
    below = jnp.floor(eta * PER_UNIT)
    within = eta * PER_UNIT - below - 0.5
    first = (jnp.clip(below.astype(jnp.int32), -PIECES // 2, PIECES // 2 - 1) + PIECES // 2) * (DEGREE + 1)

    def value(coefficients: Array) -> Array:
        total = take(coefficients, first)
        for k in range(DEGREE):
            total = total * within + take(coefficients, first + k + 1)
        return apart(total, table[0, 0] > 1)

    tail = value(table[0])
    return (*ordered(tail > 0, jnp.abs(tail), 1 - jnp.abs(tail)), value(table[1]) if len(table) > 1 else None)
