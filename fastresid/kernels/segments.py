"""Sums over clusters of ragged size.

A scatter is serial, so each cluster is cut into strips of a few records. A block is held as (width, strips): its rows
are added elementwise, and one value per strip is scattered. One shape serves all cluster sizes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Strips(NamedTuple):
    first: Array  # position of each strip's first record
    size: Array  # records in each strip; 0 in padding

    def arrange(self, width: int, tree: Any) -> tuple[Any, Array]:
        """Each per-record array of `tree` as (width, strips), and which slots hold a record."""
        rank = jnp.arange(width, dtype=jnp.int32)[:, None]
        real = rank < self.size
        index = self.first + jnp.where(real, rank, 0)  # padding repeats a record, so it stays in range
        return jax.tree.map(lambda x: take(x, index) if jnp.ndim(x) else x, tree), real


def take(values: Array, index: Array) -> Array:
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_add(values: Array, index: Array, count: int) -> Array:
    into = jnp.zeros(count, values.dtype).at[index.ravel()]
    return into.add(values.ravel(), mode="promise_in_bounds", wrap_negative_indices=False)


def sums(values: Sequence[Array], cluster: Array, count: int) -> list[Array]:
    """Each (width, strips) array summed by `cluster`, which labels either the strips or the slots."""

    def total(x: Array) -> Array:
        return scatter_add(sum(x[1:], x[0]) if cluster.ndim == 1 else x, cluster, count)

    # XLA fuses one output at a time. As a complex number, two sums share one loop and one scatter.
    pairs = [total(lax.complex(a, b)) for a, b in zip(values[::2], values[1::2], strict=False)]
    return [part for pair in pairs for part in (pair.real, pair.imag)] + [total(x) for x in values[2 * len(pairs) :]]
