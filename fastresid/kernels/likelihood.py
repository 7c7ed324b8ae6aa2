"""A cluster's marginal log-likelihood by adaptive quadrature, with its score and information in all parameters.

With effects b = root @ u, an entry of the root is one more coefficient, whose covariate is a term times a part of u.
The score is then the posterior mean of the score given u, and the information follows from Louis's (1982) identity.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fastresid.kernels.families.base import FLOOR, Data, Family, log_ratio, without_weights
from fastresid.kernels.links import Link
from fastresid.kernels.numerics import matrices, segments
from fastresid.kernels.numerics.elementary import exp, log
from fastresid.kernels.numerics.special import ordered
from fastresid.kernels.scene import Finished, Scene


class Free(NamedTuple):
    """The parameters to differentiate in, after the coefficients."""

    entries: tuple[tuple[int, int, int], ...]  # of the roots: factor, row and column, sorted by factor and column
    keys: tuple[str, ...]  # of the family


class Inputs(NamedTuple):
    x: tuple[Any, ...]  # each coefficient's covariate; None for an intercept
    rule: Any  # (1 + terms, places): each node's log weight, and its place in posterior sds
    nodes: Any  # that are in use


class Likelihood(NamedTuple):
    value: Any
    score: Any = None
    information: Any = None


Density = Callable[..., Array]  # of each record, from the predictor and then each free parameter of the family


def _density(family: Family, link: Link, keys: Sequence[str], d: Data, exp_eta: Any, *, constant: bool) -> Density:
    """The part of the log density that is `constant` in the mean, or the other part."""

    def density(eta: Array, *values: Array) -> Array:
        own = without_weights(family, d._replace(parameters=d.parameters | dict(zip(keys, values, strict=True))))
        value = family.log_constant(own) if constant else log_ratio(family, link.mean(eta, exp_eta), own)
        margin = None if constant else link.margin(eta, family.means)
        return jnp.broadcast_to(value if margin is None else jnp.where(margin > 0, value, -jnp.inf), eta.shape)

    return density


def _derivative(density: Density, *order: int) -> Density:
    """In each of these arguments in turn."""

    def slope(function: Density, k: int, *at: Array) -> Array:
        return jax.jvp(lambda x: function(*at[:k], x, *at[k + 1 :]), (at[k],), (jnp.ones_like(at[k]),))[1]

    return functools.reduce(lambda function, k: functools.partial(slope, function, k), order, density)


def record_derivatives(
    family: Family, link: Link, keys: tuple[str, ...], orders: tuple[tuple[int, ...], ...], d: Data, eta: Array
) -> list[Array]:
    """Of each record's whole log density. In an order, 0 is the predictor, and k is the kth key from 1."""
    at = eta, *(d.parameters[key] for key in keys)
    varying, constant = (_density(family, link, keys, d, None, constant=part) for part in (False, True))
    return [
        _derivative(varying, *order)(*at) + (0.0 if 0 in order else _derivative(constant, *order)(*at))
        for order in orders
    ]


class _Sums(NamedTuple):
    """Over the nodes so far, each weighted by its joint density over exp(top)."""

    top: Array  # by cluster, as are the next three
    mass: Array
    score: Any = None
    square: Any = None  # of the score
    curvatures: Any = None  # by record, for each pair of channels


class _Tile:
    """A parameter acts through a channel: the predictor, the predictor times a part of u, or a family's parameter."""

    def __init__(self, free: Free | None, scene: Scene, x: tuple[Any, ...], *, whole: bool) -> None:
        self.scene, self.free, self.strips, self.whole = scene, free, scene.strips, whole
        (self.d, self.typical), self.keys = scene.in_strips, free.keys if free else ()
        self.own = [self.d.parameters[key] for key in self.keys]
        self.post = scene.posterior() if scene.factors else None
        self.z, ones = self.post.factors[0].z if self.post else (), jnp.ones_like(self.typical.eta)
        self.q = len(self.z)
        if free is None:
            return
        z = [ones if values is None else values for values in self.z]
        self.rows = [[row for _, row, own in free.entries if own == column] for column in range(self.q)]
        self.covariates: list[Array] = [
            self._arranged(x),
            *(jnp.stack([z[row] for row in rows]) for rows in self.rows),
            *[ones[None]] * len(self.keys),
        ]
        self.pairs = list(itertools.combinations_with_replacement(range(len(self.covariates)), 2))

    def _arranged(self, x: tuple[Any, ...]) -> Array:
        eta = self.scene.records.eta
        columns = [jnp.ones_like(eta) if values is None else values.astype(eta.dtype) for values in x]
        if not columns:
            return jnp.zeros((0, *self.typical.eta.shape))
        return jnp.asarray(self.strips.arrange_terms(jnp.stack(columns) if matrices.is_long(len(x)) else columns))

    def _argument(self, channel: int) -> int:
        return max(channel - self.q, 0)

    def _by_record(self, density: Density, eta: Array, *order: int) -> Array:
        value = _derivative(density, *order)(eta, *self.own)
        return segments.apart(jnp.where(self.strips.filled, value, 0.0), self.scene.never)

    def _density(self, exp_eta: Any, *, constant: bool) -> Density:
        return _density(self.scene.family, self.scene.link, self.keys, self.d, exp_eta, constant=constant)

    def _at_strips(self, values: Array) -> Array:
        return segments.apart(values if self.whole else segments.take(values, self.strips.owners), self.scene.never)

    def _sums(self, values: Array) -> Array:
        """(..., clusters), from values of shape (..., width, strips) that are 0 in empty slots."""
        rows = sum((values[..., k, :] for k in range(1, values.shape[-2])), values[..., 0, :])
        rows = segments.apart(rows, self.scene.never)
        if self.whole:
            return rows
        into = jnp.zeros((*rows.shape[:-1], self.strips.clusters)).at[..., self.strips.owners]
        return into.add(rows, mode="promise_in_bounds", wrap_negative_indices=False)

    def _score(self, density: Density, eta: Array, u: Array) -> Array:
        """Of each cluster, given u."""
        slope = self._by_record(density, eta, 0)
        of_terms = self._sums(jnp.stack([slope if z is None else z * slope for z in self.z])) if self.q else ()
        of_root = [of_terms[row] * u[column] for column, rows in enumerate(self.rows) for row in rows]
        of_own = [self._sums(self._by_record(density, eta, k + 1)) for k in range(len(self.keys))]
        return jnp.concatenate([self._sums(self.covariates[0] * slope), *(x[None] for x in of_root + of_own)])

    def empty(self) -> _Sums:
        zero = jnp.zeros(self.strips.clusters)
        if self.free is None:
            return _Sums(zero + FLOOR, zero)
        score = jnp.zeros((sum(map(len, self.covariates)), len(zero)))
        return _Sums(
            zero + FLOOR, zero, score, score[:, None] * score, [jnp.zeros_like(self.typical.eta)] * len(self.pairs)
        )

    def add(self, sums: _Sums, u: Array, log_weight: Any) -> _Sums:
        """With one more node."""
        eta, exp_eta = self.post.predictor([u]) if self.post else self.typical[:2]
        density = self._density(exp_eta, constant=False)
        height = log_weight + self._sums(self._by_record(density, eta)) - sum(x * x for x in u) / 2
        rise = jnp.where(height > FLOOR, height - sums.top, -jnp.inf)
        lesser = exp(-jnp.abs(rise))
        new, old = (segments.apart(x, self.scene.never) for x in ordered(rise > 0, 1.0, lesser))
        top, mass = jnp.where(rise > 0, height, sums.top), old * sums.mass + new
        if self.free is None:
            return _Sums(top, mass)
        score = segments.apart(jnp.where(new > 0, self._score(density, eta, u), 0.0), self.scene.never)
        second = functools.cache(lambda a, b: self._by_record(density, eta, a, b))
        scales: list[Any] = [1.0, *map(self._at_strips, u), *[1.0] * len(self.keys)]
        kept, weight = self._at_strips(old), self._at_strips(new)
        curvatures = [
            kept * x + jnp.where(weight > 0, weight * scales[a] * scales[b] * second(*map(self._argument, (a, b))), 0.0)
            for (a, b), x in zip(self.pairs, sums.curvatures, strict=True)
        ]
        return _Sums(
            top, mass, old * sums.score + new * score, old * sums.square + (new * score)[:, None] * score, curvatures
        )

    def _complete(self, curvatures: list[Array]) -> Array:
        """(parameters, parameters, clusters): the second derivatives given u."""
        blocks = {}
        for (a, b), curvature in zip(self.pairs, curvatures, strict=True):
            left, right = self.covariates[a], self.covariates[b]
            if a == b and matrices.is_long(len(left)):
                blocks[a, b] = segments.outer_sums(left, curvature, self.strips.owners, self.strips.clusters)
            else:
                blocks[a, b] = self._sums((left * curvature)[:, None] * right)
            blocks[b, a] = matrices.transpose(blocks[a, b])
        channels = range(len(self.covariates))
        return jnp.concatenate([jnp.concatenate([blocks[a, b] for b in channels], axis=1) for a in channels])

    def result(self, sums: _Sums, log_volume: Any) -> Likelihood:
        constant = functools.partial(self._by_record, self._density(None, constant=True), self.typical.eta)
        value = sums.top + log(sums.mass) + log_volume + self._sums(constant())
        if self.free is None:
            return Likelihood(value)
        share = 1 / sums.mass
        score, of_strips = sums.score * share, self._at_strips(share)
        curvatures = [
            x * of_strips + (constant(a - self.q, b - self.q) if a > self.q else 0.0)
            for (a, b), x in zip(self.pairs, sums.curvatures, strict=True)
        ]
        information = score[:, None] * score - sums.square * share - self._complete(curvatures)
        for k in range(len(self.keys)):
            score = score.at[k - len(self.keys)].add(self._sums(constant(k + 1)))
        return Likelihood(value, score, information)


def cluster_likelihoods(free: Free | None, whole: bool, scene: Scene, inputs: Inputs) -> Finished:
    """A last stage. If `whole`, each strip is a cluster.

    Without random effects there is one node, and a cluster is any stretch of records.
    """
    tile = _Tile(free, scene, inputs.x, whole=whole)
    if tile.post is None:
        return Finished(by_cluster=tile.result(tile.add(tile.empty(), jnp.zeros((0, 1)), 0.0), 0.0))
    axes = matrices.cholesky(matrices.inverse(tile.post.derivatives(scene.u)[1][0]))

    def add(k: Array, sums: _Sums) -> _Sums:
        node = lax.dynamic_index_in_dim(inputs.rule, k, 1, allow_negative_indices=False)
        return tile.add(sums, scene.u[0] + matrices.times(axes, node[1:]), node[0])

    sums = lax.fori_loop(jnp.int32(0), inputs.nodes, add, tile.empty())
    return Finished(by_cluster=tile.result(sums, sum(log(axes[k, k]) for k in range(tile.q))))
