"""The log posterior of a block's random effects, and its Newton direction.

Effects are b = root @ u with u standard normal, so a singular covariance needs no inverse. A unit is a set of clusters
that shares no record with any other: one cluster if there is one grouping factor, else a nest or a crossed whole.
"""

import copy
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fastresid.kernels.families import Data, Family, likelihood_ceiling, log_likelihood
from fastresid.kernels.links import Link
from fastresid.kernels.numerics import matrices, segments
from fastresid.kernels.numerics.elementary import exp

HOIST_LIMIT = math.log(1e130)  # exp(eta) exp(b) is exact enough and cannot overflow while |eta| stays below this
Effects = list[Array]  # for each factor, (terms, clusters)


class Factor(NamedTuple):
    cluster: Array  # of each strip if the first factor nests in this one, and else of each record
    z: tuple[Array | None, ...]  # each term's values; None for an intercept
    root: Array  # (terms, terms, clusters)
    unit: Array | None  # of each cluster; None if there is one factor
    start: Array | None  # u, if not zero


def _times(z: Array | None, x: Array) -> Array:
    return x if z is None else z * x


class Posterior:
    def __init__(
        self, family: Family, link: Link, hoist: bool, d: Data, eta: Array, real: Array, factors: list[Factor]
    ) -> None:
        self.family, self.link, self.d, self.eta, self.real, self.factors = family, link, d, eta, real, factors
        intercepts = all(len(f.z) == 1 and f.z[0] is None for f in factors)
        self.never = factors[0].cluster[0] < 0
        hoist &= link.uses_exp and intercepts and len(factors) == 1
        self.exp_eta = exp(segments.apart(eta, self.never)) if hoist else None
        self.units = factors[0].root.shape[-1]

    def in_float32(self) -> "Posterior":
        other = copy.copy(self)
        other.d, other.eta, other.exp_eta, other.factors = jax.tree.map(
            lambda x: segments.apart(x.astype(jnp.float32), self.never) if x.dtype == jnp.float64 else x,
            (self.d, self.eta, self.exp_eta, self.factors),
        )
        return other

    def shift(self, u: Effects) -> Array:
        """What the effects add to each record's predictor."""
        parts = [
            _times(z, segments.take(b, f.cluster))
            for f, part in zip(self.factors, u, strict=True)
            for z, b in zip(f.z, matrices.times(f.root, part), strict=True)
        ]
        return sum(parts[1:], parts[0])

    def _predictor(self, u: Effects) -> tuple[Array, Array | None]:
        """Of each record, and its exponential if that is hoisted."""
        eta, exp_eta = self.eta + self.shift(u), None
        eta = eta if self.exp_eta is not None else segments.apart(eta, self.never)
        if self.exp_eta is not None:  # exp(eta + b) = exp(eta) exp(b): no exponential per record
            f = self.factors[0]
            exp_b = segments.apart(exp(jnp.clip(f.root[0, 0] * u[0][0], -400, 400)), self.never)
            exp_eta = self.exp_eta * segments.apart(segments.take(exp_b, f.cluster), self.never)
        return eta, exp_eta

    def shortfalls(self, u: Effects) -> Array:
        """How far each record's log-likelihood lies below its ceiling; infinite at an invalid mean."""
        eta, exp_eta = self._predictor(u)
        gap = likelihood_ceiling(self.family, self.d) - log_likelihood(
            self.family, self.link.mean(eta, exp_eta), self.d
        )
        margin = self.link.margin(eta, self.family.means)
        gap = jnp.where(jnp.isnan(gap) if margin is None else jnp.isnan(gap) | (margin <= 0), jnp.inf, gap)
        return segments.apart(jnp.where(self.real, jnp.maximum(gap, 0.0), 0.0), self.never)

    def by_cluster(self, k: int, *values: Array) -> list[Array]:
        """Each array's sums over the clusters of factor k."""
        return segments.sums(values, self.factors[k].cluster, self.factors[k].root.shape[-1])

    def height(self, u: Effects, shortfalls: Array | None = None) -> Array:
        """Each unit's log posterior, less a constant."""
        (total,), unit = (
            self.by_cluster(0, self.shortfalls(u) if shortfalls is None else shortfalls),
            self.factors[0].unit,
        )
        return -self.dot(u, u) / 2 - (total if unit is None else segments.scatter_add(total, unit, self.units))

    def scores(self, u: Effects) -> tuple[Array, Array]:
        """Each record's score and observed information in its predictor."""
        eta, exp_eta = self._predictor(u)
        one = jnp.ones_like(eta)

        def score(x: Array) -> Array:
            return jax.jvp(lambda x: log_likelihood(self.family, self.link.mean(x, exp_eta), self.d), (x,), (one,))[1]

        first, second = jax.jvp(score, (eta,), (one,))
        if self.family.means in self.link.domains:
            # A steep spring pulls an invalid mean to its mirror image: a step out is refused, and a bad start heals.
            low, high = self.link.domains[self.family.means]
            edge = jnp.clip(eta, low, high)
            gap = jnp.clip(jnp.abs(eta - edge), 1e-12, (high - low) / 2)
            inside, stiffness = (eta > low) & (eta < high), 1e12 / (gap * gap)
            first = jnp.where(inside, first, stiffness * (edge + jnp.where(eta <= low, gap, -gap) - eta))
            second = jnp.where(inside, second, -stiffness)
        both = jnp.where(self.real, first, 0.0), jnp.where(self.real, -second, 0.0)
        if self.exp_eta is not None and self.family.has_deviance and self.d.zero is None:
            return both  # a few operations, best fused with the sums; more would not vectorise there
        return segments.apart(both[0], self.never), segments.apart(both[1], self.never)

    def derivatives(self, u: Effects) -> tuple[Effects, list[Array], Array]:
        """The gradient, each cluster's own block of the precision, and each record's information."""
        score, information = self.scores(u)
        gradient, precision = [], []
        for f, part in zip(self.factors, u, strict=True):
            q = len(f.z)
            pairs = [(i, j) for i in range(q) for j in range(i + 1)]
            terms = [_times(z, score) for z in f.z] + [_times(f.z[i], _times(f.z[j], information)) for i, j in pairs]
            totals = segments.sums(terms, f.cluster, part.shape[-1])
            square = jnp.array([[totals[q + pairs.index((max(i, j), min(i, j)))] for j in range(q)] for i in range(q)])
            back = matrices.transpose(f.root)
            gradient.append(matrices.times(back, jnp.stack(totals[:q])) - part)
            precision.append(matrices.plus_identity(matrices.product(back, matrices.product(square, f.root))))
        return gradient, precision, information

    def dot(self, a: Effects, b: Effects) -> Array:
        """The inner product within each unit."""
        parts = [
            matrices.dot(x, y) if f.unit is None else segments.scatter_add(matrices.dot(x, y), f.unit, self.units)
            for f, x, y in zip(self.factors, a, b, strict=True)
        ]
        return sum(parts[1:], parts[0])

    def each(self, per_unit: Array) -> list[Array]:
        """A value per unit, repeated for its clusters in each factor."""
        return [per_unit if f.unit is None else segments.take(per_unit, f.unit) for f in self.factors]

    def move(self, u: Effects, length: Array, direction: Effects) -> Effects:
        return [a + jnp.where(t == 0, 0.0, t * b) for a, t, b in zip(u, self.each(length), direction, strict=True)]

    def newton(self, gradient: Effects, precision: list[Array], information: Array, active: Array) -> Effects:
        """The Newton direction: direct for one factor, else by conjugate gradients with the clusters' own blocks."""
        inverses = [matrices.inverse(block) for block in precision]

        def precondition(r: Effects) -> Effects:
            return [matrices.times(inverse, part) for inverse, part in zip(inverses, r, strict=True)]

        guess = precondition(gradient)
        if len(self.factors) == 1:
            return guess if len(guess[0]) == 1 else [segments.apart(guess[0], self.never)]
        size = self.dot(gradient, guess)
        goal = size * jnp.clip(size, 1e-8, 1e-3)  # loose far from the mode, tight near it

        def step(state: Any) -> Any:
            count, x, r, p, size, going = state
            pull = jnp.where(self.real, information * self.shift(p), 0.0)  # padding may read a failed unit
            curved = [
                matrices.times(
                    matrices.transpose(f.root),
                    jnp.stack(segments.sums([_times(z, pull) for z in f.z], f.cluster, part.shape[-1])),
                )
                + part
                for f, part in zip(self.factors, p, strict=True)
            ]
            curvature = self.dot(p, curved)
            convex = going & (curvature > 0)
            length = jnp.where(convex, size / curvature, jnp.where(going & (count == 0), 1.0, 0.0))
            x, r = self.move(x, length, p), self.move(r, -length, curved)
            z = precondition(r)
            left = self.dot(r, z)
            return count + 1, x, r, self.move(z, jnp.where(convex, left / size, 0.0), p), left, convex & (left > goal)

        start = (0, [jnp.zeros_like(part) for part in guess], gradient, guess, size, active & (size > 0))
        return lax.while_loop(lambda state: (state[0] < 2000) & jnp.any(state[-1]), step, start)[1]
