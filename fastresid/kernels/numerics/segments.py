"""Sums over clusters of ragged size.

A scatter is serial, so each cluster is cut into strips of a few records. A block is held as (width, strips): its rows
are added elementwise, and one value per strip is scattered. One shape serves all cluster sizes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fastresid.kernels.numerics.elementary import once
from fastresid.kernels.numerics.matrices import is_long

_OUTER_VALUES = 1 << 16  # entries of outer products that are held at once


class Largest(NamedTuple):
    """Among sums, a value of which the maximum is kept instead. It is not negative."""

    value: Any


def combined(add: Callable[..., Any], maximum: Callable[..., Any], *trees: Any) -> Any:
    """`add` of the trees' matching arrays, or `maximum` of those that are `Largest`."""

    def one(*parts: Any) -> Any:
        return Largest(maximum(*(x.value for x in parts))) if isinstance(parts[0], Largest) else add(*parts)

    return jax.tree.map(one, *trees, is_leaf=lambda x: isinstance(x, Largest))


class Strips:
    """A block's clusters, cut into strips. An empty strip has equal bounds, and all lie a strip short of the end."""

    def __init__(self, bounds: Array, owners: Array, width: int, clusters: int) -> None:
        self._starts, self.owners, self._width, self.clusters = bounds[:-1], owners, width, clusters
        self.never, self._sizes = bounds[0] < 0, bounds[1:] - bounds[:-1]
        self.filled = jnp.arange(width, dtype=jnp.int32)[:, None] < self._sizes  # the slots that hold a record

    def slots(self) -> Array:
        """Each slot's place among the records."""
        return self._starts + jnp.arange(self._width, dtype=jnp.int32)[:, None]

    def arrange(self, tree: Any) -> Any:
        """Each per-record array as (width, strips). Empty slots read on into the next cluster."""
        slots = self.slots()
        return jax.tree.map(lambda x: apart(take(x, slots), self.never) if jnp.ndim(x) == 1 else x, tree)

    def restore(self, tree: Any, count: int) -> Any:
        """Undoes `arrange`, for arrays of so many records."""
        places = jnp.where(self.filled, self.slots(), count).ravel()
        slots = jnp.zeros(count, jnp.int32).at[places].set(jnp.arange(len(places), dtype=jnp.int32), mode="drop")
        return jax.tree.map(lambda x: take(apart(x, self.never).ravel(), slots), tree)

    def arrange_terms(self, z: Any) -> Any:
        """As `arrange`, for `Factor.z`."""
        return lax.map(lambda x: take(x, self.slots()), z) if is_long(len(z)) else self.arrange(z)

    def sums(self, tree: Any) -> Any:
        """Each array in strips summed by cluster."""
        tree, added = jax.tree.map(lambda x: jnp.where(self.filled, x, 0.0), tree), list[Array]()
        combined(added.append, lambda x: x, tree)
        totals = iter(sums(added, self.owners, self.clusters))
        return combined(lambda _: next(totals), lambda x: largest(x, self.owners, self.clusters), tree)

    def of_records(self, count: int) -> Array:
        """Each record's cluster. Of the windows that cover a record, its own strip's is the last and largest."""
        numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
        windows = jnp.broadcast_to(self.owners[:, None], (len(self.owners), self._width))
        return lax.scatter_max(
            jnp.zeros(count, jnp.int32), self._starts[:, None], windows, numbers, mode="promise_in_bounds"
        )


def take(values: Array, index: Array) -> Array:
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def apart(x: Array, never: Array) -> Array:
    """x, in a loop of its own. A gather does not vectorise, nor does an exponential that XLA fuses with one."""
    return lax.while_loop(lambda state: state[0], lambda state: (~state[0], -state[1]), (never, x))[1]


def spread(factors: Sequence[tuple[Any, Array]], effects: Sequence[Array]) -> Array:
    """What effects of shape (terms, clusters) add to each record, given each factor's terms and clusters."""

    def parts_of(terms: Any, cluster: Array, own: Array) -> list[Array]:
        def part(z: Array | None, b: Array) -> Array:
            return take(b, cluster) if z is None else z * take(b, cluster)

        if not is_long(len(own)):
            return [part(z, b) for z, b in zip(terms, own, strict=True)]
        zero = jnp.zeros(terms.shape[1:], own.dtype)
        return [lax.scan(lambda total, term: (total + part(*term), None), zero, (terms, own))[0]]

    parts = [part for factor, own in zip(factors, effects, strict=True) for part in parts_of(*factor, own)]
    return sum(parts[1:], parts[0])


def anywhere(mask: Array) -> Array:
    """As jnp.any, which does not vectorise. Rows are combined first, so it has little left to do."""
    rows = mask.reshape(math.gcd(mask.size, 16), -1) if mask.ndim == 1 else mask
    return jnp.any(once(sum(jnp.where(row, 1.0, 0.0) for row in rows)) > 0)


def scatter_add(values: Array, index: Array, count: int) -> Array:
    into = jnp.zeros(count, values.dtype).at[index.ravel()]
    return into.add(values.ravel(), mode="promise_in_bounds", wrap_negative_indices=False)


def sums(values: Sequence[Any], cluster: Array, count: int) -> list[Array]:
    """Each (width, strips) array, or list of its rows, summed by `cluster`, which labels the strips or the slots."""

    def total(pack: Callable[..., Array], *parts: Any) -> Array:
        if cluster.ndim > 1:
            return scatter_add(pack(*parts), cluster, count)
        rows = [pack(*row) for row in zip(*parts, strict=True)]
        return scatter_add(sum(rows[1:], rows[0]), cluster, count)

    # XLA fuses one output at a time. As a complex number, two sums share one loop and one scatter.
    pairs = [total(lax.complex, a, b) for a, b in zip(values[::2], values[1::2], strict=False)]
    odd = [total(lambda x: x, x) for x in values[2 * len(pairs) :]]
    return [part for pair in pairs for part in (pair.real, pair.imag)] + odd


def outer_sums(z: Array, weights: Array, cluster: Array, count: int) -> Array:
    """(terms, terms, clusters): the sums of weight z z', for z of shape (terms, width, strips).

    Each strip's is a product of matrices. A few strips are done at a time, as all would take terms^2 values each.
    """
    q = len(z)
    if cluster.ndim > 1:  # each slot is then a strip of its own
        z, weights, cluster = z.reshape(q, 1, -1), weights.reshape(1, -1), cluster.ravel()
    size = min(max(_OUTER_VALUES // (q * q), 1), len(cluster))

    def add(k: Array, total: Array) -> Array:
        start = jnp.minimum(k * size, len(cluster) - size)  # the last stretch overlaps the one before it
        own, weight, index = (lax.dynamic_slice_in_dim(x, start, size, -1) for x in (z, weights, cluster))
        own, weight = own.astype(weight.dtype), jnp.where(start + jnp.arange(size) >= k * size, weight, 0.0)
        return total.at[index].add(jnp.einsum("iws,jws->sij", own * weight, own), mode="promise_in_bounds")

    total = lax.fori_loop(0, -(-len(cluster) // size), add, jnp.zeros((count, q, q), weights.dtype))
    return jnp.moveaxis(total, 0, -1)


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
        return jax.tree.map(lambda whole, part: write(whole, part), out, one(k * tile))

    empty = jax.tree.map(lambda x: jnp.zeros(size, x.dtype), one.eval_shape(n))
    return lax.fori_loop(jnp.zeros_like(n), (n + tile - 1) // tile, step, empty)
