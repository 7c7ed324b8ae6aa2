"""Sums over clusters of ragged size.

A scatter is serial, so each cluster is cut into strips of a few records. A block is held as (width, strips): its rows
are added elementwise, and one value per strip is scattered. One shape serves all cluster sizes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def in_strips(bounds: Array, width: int, tree: Any) -> tuple[Any, Array]:
    """Each per-record array of `tree` as (width, strips), and which slots hold a record. Padding has equal bounds."""
    place = bounds[:-1] + jnp.arange(width, dtype=jnp.int32)[:, None]
    real = place < bounds[1:]

    # An empty slot reads on into the next cluster, which is fastest.
    return jax.tree.map(lambda x: take(x, place) if jnp.ndim(x) == 1 else x, tree), real


def take(values: Array, index: Array) -> Array:
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def apart(x: Array, never: Array) -> Array:
    """x, in a loop of its own. A gather does not vectorise, nor does an exponential that XLA fuses with one."""
    return lax.while_loop(lambda state: state[0], lambda state: (~state[0], -state[1]), (never, x))[1]


def spread(factors: Sequence[tuple[Sequence[Array | None], Array]], effects: Sequence[Array]) -> Array:
    """What effects of shape (terms, clusters) add to each record, given each factor's terms and clusters."""
    parts = [
        take(b, cluster) if z is None else z * take(b, cluster)
        for (terms, cluster), own in zip(factors, effects, strict=True)
        for z, b in zip(terms, own, strict=True)
    ]
    return sum(parts[1:], parts[0])


def anywhere(mask: Array) -> Array:
    """As jnp.any, which does not vectorise. Rows are combined first, so it has little left to do."""
    rows = mask.reshape(math.gcd(mask.size, 16), -1) if mask.ndim == 1 else mask
    return functools.reduce(jnp.logical_or, rows).any()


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


def row_sums(rows: Sequence[tuple[Array, Array]], cluster: Array, count: int) -> list[Array]:
    """As `sums` of two arrays, given a row at a time."""
    pairs = [lax.complex(*row) for row in rows]
    total = scatter_add(sum(pairs[1:], pairs[0]), cluster, count)
    return [total.real, total.imag]


def largest(values: Array, cluster: Array, count: int) -> Array:
    """As `sums`, but the maximum of values that are not negative."""
    values = functools.reduce(jnp.maximum, values) if cluster.ndim == 1 else values
    into = jnp.zeros(count, values.dtype).at[cluster.ravel()]
    return into.max(values.ravel(), mode="promise_in_bounds", wrap_negative_indices=False)


def tiled(kernel: Callable[..., Any], tile: int, static: tuple[Any, ...], n: Array, *args: Any) -> Any:
    """An elementwise kernel over the first n records of a block, a tile at a time.

    A small input then costs little although the block's shape is fixed, and a loop in the kernel runs only as long as
    its own tile needs.
    """
    size = max(len(x) for x in jax.tree.leaves(args) if x.ndim == 1)
    if tile >= size:
        return kernel(*static, *args)

    @jax.jit  # so that finding the shapes does not trace it a second time
    def one(start: Array) -> Any:
        part = jax.tree.map(
            lambda x: lax.dynamic_slice(x, [start], [tile], allow_negative_indices=False) if x.ndim == 1 else x, args
        )
        return kernel(*static, *part)

    def step(k: Array, out: Any) -> Any:
        write = functools.partial(lax.dynamic_update_slice, start_indices=[k * tile], allow_negative_indices=False)
        # A last tile that would overhang is moved back, in reading and in writing alike.
        return jax.tree.map(lambda whole, part: write(whole, part), out, one(k * tile))

    empty = jax.tree.map(lambda x: jnp.zeros(size, x.dtype), one.eval_shape(n))
    return lax.fori_loop(jnp.zeros_like(n), (n + tile - 1) // tile, step, empty)
