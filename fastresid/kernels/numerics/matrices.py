"""Algebra on many small matrices at once. The matrix axes lead, so the batch axis vectorises.

The smallest are written out entry by entry, which XLA fuses. Long ones take loops, so their programs do not grow.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

UNROLLED = 4  # terms


def is_long(terms: int) -> bool:
    return terms > UNROLLED


def times(a: Array, x: Array) -> Array:
    """a @ x, for vectors x of shape (q, batch). One matrix may serve the whole batch."""
    if is_long(len(x)):
        return a[..., 0] @ x if a.shape[-1] == 1 else (a * x).sum(axis=1)
    return sum((a[:, k] * x[k] for k in range(1, len(x))), a[:, 0] * x[0])


def product(a: Array, b: Array) -> Array:
    if is_long(len(b)):
        return jnp.einsum("ikc,kjc->ijc", a, b)
    return sum((a[:, k, None] * b[None, k] for k in range(1, len(b))), a[:, 0, None] * b[None, 0])


def transpose(a: Array) -> Array:
    return jnp.swapaxes(a, 0, 1)


def dot(x: Array, y: Array) -> Array:
    if is_long(len(x)):
        return (x * y).sum(axis=0)
    return sum((x[k] * y[k] for k in range(1, len(x))), x[0] * y[0])


def plus_identity(a: Array) -> Array:
    return a + jnp.eye(len(a), dtype=a.dtype)[:, :, None]


def inverse(a: Array) -> Array:
    """Of symmetric matrices, by sweeping. Pivots are kept positive, so a Newton step always climbs."""

    def sweep(k: Any, a: Array) -> Array:
        pivot = 1 / jnp.maximum(jnp.abs(a[k, k]), 1e-3)
        here = jnp.arange(len(a))[:, None] == k
        column = jnp.where(here, -1.0, a[k])
        return jnp.where(here[None] | here[:, None], 0.0, a) - column[None] * column[:, None] * pivot

    if is_long(len(a)):
        return -lax.fori_loop(0, len(a), sweep, a)
    for k in range(len(a)):
        a = sweep(k, a)
    return -a


def cholesky(a: Array) -> Array:
    """The lower factor of positive definite matrices."""

    def eliminate(a: Array, k: Any) -> tuple[Array, Array]:
        column = a[:, k] / jnp.sqrt(jnp.maximum(a[k, k], jnp.finfo(a.dtype).tiny))
        return a - column[:, None] * column[None], column

    if is_long(len(a)):
        return transpose(lax.scan(eliminate, a, jnp.arange(len(a)))[1])
    columns = []
    for k in range(len(a)):
        a, column = eliminate(a, k)
        columns.append(column)
    return jnp.stack(columns, axis=1)
