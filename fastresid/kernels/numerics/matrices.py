"""Algebra on many small matrices at once. The matrix axes lead, so the batch axis vectorises."""

import jax.numpy as jnp
from jax import Array


def times(a: Array, x: Array) -> Array:
    """a @ x, for vectors x of shape (q, batch)."""
    return sum((a[:, k] * x[k] for k in range(1, len(x))), a[:, 0] * x[0])


def product(a: Array, b: Array) -> Array:
    return sum((a[:, k, None] * b[None, k] for k in range(1, len(b))), a[:, 0, None] * b[None, 0])


def transpose(a: Array) -> Array:
    return jnp.swapaxes(a, 0, 1)


def dot(x: Array, y: Array) -> Array:
    return sum((x[k] * y[k] for k in range(1, len(x))), x[0] * y[0])


def plus_identity(a: Array) -> Array:
    return a + jnp.eye(len(a), dtype=a.dtype)[:, :, None]


def inverse(a: Array) -> Array:
    """Of symmetric matrices, by sweeping. Pivots are kept positive, so a Newton step always climbs."""
    for k in range(len(a)):
        pivot = 1 / jnp.maximum(jnp.abs(a[k, k]), 1e-3)
        here = jnp.arange(len(a))[:, None] == k
        column = jnp.where(here, -1.0, a[k])
        a = jnp.where(here[None] | here[:, None], 0.0, a) - column[None] * column[:, None] * pivot
    return -a


def cholesky(a: Array) -> Array:
    """The lower factor of positive definite matrices."""
    columns = []
    for k in range(len(a)):
        columns.append(a[:, k] / jnp.sqrt(jnp.maximum(a[k, k], jnp.finfo(a.dtype).tiny)))
        a = a - columns[k][:, None] * columns[k][None]
    return jnp.stack(columns, axis=1)
