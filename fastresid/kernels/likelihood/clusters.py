"""A cluster's marginal log-likelihood by adaptive quadrature, with its score and information in all parameters.

With effects b = root @ u, an entry of the root is one more coefficient, whose covariate is a term times a part of u.
The score is then the posterior mean of the score given u, and the information follows from Louis's (1982) identity.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.families.base import FLOOR
from fastresid.kernels.likelihood.tile import Density, Tile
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
    rule: Any  # a table of each node's log weight and its place in posterior sds; and how many nodes are in use


class Likelihood(NamedTuple):
    value: Any
    score: Any = None
    information: Any = None


class _Sums(NamedTuple):
    """Over the nodes so far, each weighted by its joint density over exp(top)."""

    top: Array  # by cluster, as are the next three
    mass: Array
    score: Any = None
    square: Any = None  # of the score
    curvatures: Any = None  # by record, for each pair of channels


class _Tile(Tile):
    """A parameter acts through a channel: the predictor, the predictor times a part of u, or a family's parameter."""

    def __init__(self, free: Free | None, scene: Scene, x: tuple[Any, ...], *, whole: bool) -> None:
        super().__init__(scene, free.keys if free else (), whole=whole)
        self.free, ones = free, jnp.ones_like(self.typical.eta)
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

    def _score(self, density: Density, eta: Array, u: Array) -> Array:
        """Of each cluster, given u."""
        slope = self.by_record(density, eta, 0)
        of_terms = self.sums(jnp.stack([slope if z is None else z * slope for z in self.z])) if self.q else ()
        of_root = [of_terms[row] * u[column] for column, rows in enumerate(self.rows) for row in rows]
        of_own = [self.sums(self.by_record(density, eta, k + 1)) for k in range(len(self.keys))]
        return jnp.concatenate([self.sums(self.covariates[0] * slope), *(x[None] for x in of_root + of_own)])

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
        eta, exp_eta = self.predictor(u)
        density = self.density(exp_eta, constant=False)
        height = log_weight + self.sums(self.by_record(density, eta)) - sum(x * x for x in u) / 2
        rise = jnp.where(height > FLOOR, height - sums.top, -jnp.inf)
        lesser = exp(-jnp.abs(rise))
        new, old = (segments.apart(x, self.scene.never) for x in ordered(rise > 0, 1.0, lesser))
        top, mass = jnp.where(rise > 0, height, sums.top), old * sums.mass + new
        if self.free is None:
            return _Sums(top, mass)
        score = segments.apart(jnp.where(new > 0, self._score(density, eta, u), 0.0), self.scene.never)
        second = functools.cache(lambda a, b: self.by_record(density, eta, a, b))
        scales: list[Any] = [1.0, *map(self.at_strips, u), *[1.0] * len(self.keys)]
        kept, weight = self.at_strips(old), self.at_strips(new)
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
                blocks[a, b] = self.sums((left * curvature)[:, None] * right)
            blocks[b, a] = matrices.transpose(blocks[a, b])
        channels = range(len(self.covariates))
        return jnp.concatenate([jnp.concatenate([blocks[a, b] for b in channels], axis=1) for a in channels])

    def result(self, sums: _Sums, log_volume: Any) -> Likelihood:
        constant = functools.partial(self.by_record, self.density(None, constant=True), self.typical.eta)
        value = sums.top + log(sums.mass) + log_volume + self.sums(constant())
        if self.free is None:
            return Likelihood(value)
        share = 1 / sums.mass
        score, of_strips = sums.score * share, self.at_strips(share)
        curvatures = [
            x * of_strips + (constant(a - self.q, b - self.q) if a > self.q else 0.0)
            for (a, b), x in zip(self.pairs, sums.curvatures, strict=True)
        ]
        information = score[:, None] * score - sums.square * share - self._complete(curvatures)
        for k in range(len(self.keys)):
            score = score.at[k - len(self.keys)].add(self.sums(constant(k + 1)))
        return Likelihood(value, score, information)


def cluster_likelihoods(free: Free | None, whole: bool, scene: Scene, inputs: Inputs) -> Finished:
    """A last stage. If `whole`, each strip is a cluster.

    Without random effects there is one node, and a cluster is any stretch of records.
    """
    tile = _Tile(free, scene, inputs.x, whole=whole)
    log_volume = sum(log(tile.axes[k, k]) for k in range(tile.q))
    return Finished(by_cluster=tile.result(tile.over_nodes(inputs.rule, tile.add, tile.empty()), log_volume))
