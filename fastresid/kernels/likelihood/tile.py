"""Records' log densities and their derivatives, and a walk over the quadrature nodes of a tile's clusters."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from fastresid.kernels.families.base import Data, Family, log_ratio, without_weights
from fastresid.kernels.links import Link
from fastresid.kernels.numerics import matrices, segments
from fastresid.kernels.scene import Scene

T = TypeVar("T")
Density = Callable[..., Array]  # of each record, from the predictor and then each free parameter of the family


def density_of(family: Family, link: Link, keys: Sequence[str], d: Data, exp_eta: Any, *, constant: bool) -> Density:
    """The part of the log density that is `constant` in the mean, or the other part."""

    def density(eta: Array, *values: Array) -> Array:
        own = without_weights(family, d._replace(parameters=d.parameters | dict(zip(keys, values, strict=True))))
        value = family.log_constant(own) if constant else log_ratio(family, link.mean(eta, exp_eta), own)
        margin = None if constant else link.margin(eta, family.means)
        return jnp.broadcast_to(value if margin is None else jnp.where(margin > 0, value, -jnp.inf), eta.shape)

    return density


def derivative(density: Density, *order: int) -> Density:
    """In each of these arguments in turn."""

    def slope(function: Density, k: int, *at: Array) -> Array:
        return jax.jvp(lambda x: function(*at[:k], x, *at[k + 1 :]), (at[k],), (jnp.ones_like(at[k]),))[1]

    return functools.reduce(lambda function, k: functools.partial(slope, function, k), order, density)


def record_derivatives(
    family: Family, link: Link, keys: tuple[str, ...], orders: tuple[tuple[int, ...], ...], d: Data, eta: Array
) -> list[Array]:
    """Of each record's whole log density. In an order, 0 is the predictor, and k is the kth key from 1."""
    at = eta, *(d.parameters[key] for key in keys)
    varying, constant = (density_of(family, link, keys, d, None, constant=part) for part in (False, True))
    return [
        derivative(varying, *order)(*at) + (0.0 if 0 in order else derivative(constant, *order)(*at))
        for order in orders
    ]


class Tile:
    """A scene with one short random effect or none, in strips. If `whole`, each strip is a cluster.

    `keys` name the family's parameters that densities may be differentiated in.
    """

    def __init__(self, scene: Scene, keys: Sequence[str], *, whole: bool) -> None:
        self.scene, self.strips, self.keys, self.whole = scene, scene.strips, keys, whole
        self.d, self.typical = scene.in_strips
        self.own = [self.d.parameters[key] for key in keys]
        self.post = scene.posterior() if scene.factors else None
        self.z = self.post.factors[0].z if self.post else ()
        self.q = len(self.z)

    def predictor(self, u: Array) -> tuple[Array, Any]:
        """Of each slot, and its exponential if that is hoisted."""
        return self.post.predictor([u]) if self.post else self.typical[:2]

    def density(self, exp_eta: Any, *, constant: bool) -> Density:
        return density_of(self.scene.family, self.scene.link, self.keys, self.d, exp_eta, constant=constant)

    def by_record(self, density: Density, eta: Array, *order: int) -> Array:
        """A derivative of the density, with 0 in empty slots."""
        value = derivative(density, *order)(eta, *self.own)
        return segments.apart(jnp.where(self.strips.filled, value, 0.0), self.scene.never)

    def at_strips(self, values: Array) -> Array:
        return segments.apart(values if self.whole else segments.take(values, self.strips.owners), self.scene.never)

    def sums(self, values: Array) -> Array:
        """(..., clusters), from values of shape (..., width, strips) that are 0 in empty slots."""
        rows = sum((values[..., k, :] for k in range(1, values.shape[-2])), values[..., 0, :])
        rows = segments.apart(rows, self.scene.never)
        if self.whole:
            return rows
        into = jnp.zeros((*rows.shape[:-1], self.strips.clusters)).at[..., self.strips.owners]
        return into.add(rows, mode="promise_in_bounds", wrap_negative_indices=False)

    @functools.cached_property
    def axes(self) -> Array:
        """A root of each posterior's covariance at its mode."""
        assert self.post is not None
        return matrices.cholesky(matrices.inverse(self.post.derivatives(self.scene.u)[1][0]))

    def over_nodes(self, rule: Any, add: Callable[[T, Array, Any], T], start: T) -> T:
        """`add` takes the total so far, a node's u and its log weight. Without random effects there is one node."""
        if self.post is None:
            return add(start, jnp.zeros((0, 1)), 0.0)
        (table, count), axes = rule, self.axes

        def step(k: Array, total: T) -> T:
            node = lax.dynamic_index_in_dim(table, k, 1, allow_negative_indices=False)
            return add(total, self.scene.u[0] + matrices.times(axes, node[1:]), node[0])

        return lax.fori_loop(jnp.int32(0), count, step, start)
