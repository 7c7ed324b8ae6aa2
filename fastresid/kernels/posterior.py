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

from fastresid.kernels.families.base import Data, Family, TwoPeaks, log_likelihood, weighted
from fastresid.kernels.links import Link
from fastresid.kernels.numerics import matrices, segments
from fastresid.kernels.numerics.elementary import exp, once

# While eta and an effect stay within these, exp(eta) exp(effect) is exact enough and cannot overflow.
HOIST_LIMIT, EFFECT_LIMIT = math.log(1e130), 400.0
Effects = list[Array]  # for each factor, (terms, clusters)
_MAX_SEARCH = 2000  # steps of conjugate gradients
_GUESSES, _GUESS_TOLERANCE, _LONGEST_GUESS = 8, 3e-3, 2.0


class Factor(NamedTuple):
    """One grouping factor in a block."""

    cluster: Any  # of each strip if the first factor nests in this one, and else of each slot
    of_record: Any  # the cluster of each record in order, where that is needed
    z: Any  # a tuple of each term's values, with None for an intercept; for a long effect, one array with terms first
    root: Any  # (terms, terms, clusters), or just one matrix if the factor is pooled
    unit: Any  # of each cluster; None if there is one factor
    start: Any  # u, if not zero
    given: Any  # the effects that the user supplied

    @property
    def is_intercept(self) -> bool:
        return len(self.z) == 1 and self.z[0] is None

    @property
    def is_long(self) -> bool:
        return matrices.is_long(len(self.z))

    @property
    def places(self) -> int:
        """For clusters."""
        return int((self.root if self.unit is None else self.unit).shape[-1])

    @property
    def is_pooled(self) -> bool:
        """Whether the block is one unit, with too many clusters for a matrix each. They then share their mean."""
        return bool(self.root.shape[-1] < self.places)


def _times(z: Array | None, x: Array) -> Array:
    return x if z is None else z * x


def _term_sums(f: Factor, x: Array) -> Array:
    """(terms, clusters): the sums of z x."""
    if f.is_long:
        return lax.map(lambda z: segments.sums([z * x], f.cluster, f.places)[0], f.z)
    return jnp.stack(segments.sums([_times(z, x) for z in f.z], f.cluster, f.places))


def _sums(f: Factor, score: Array, information: Array) -> tuple[Any, Array]:
    """Each cluster's sums of z score, term by term, and of z z' information."""
    if f.is_pooled:  # which slows conjugate gradients, but leads them to the same direction
        total = segments.outer_sums(f.z, information, jnp.zeros_like(f.cluster), 1)
        return _term_sums(f, score), total / jnp.sum(f.unit == f.unit[0])
    if f.is_long:
        return _term_sums(f, score), segments.outer_sums(f.z, information, f.cluster, f.places)
    q = len(f.z)
    pairs = [(i, j) for i in range(q) for j in range(i + 1)]
    terms = [_times(z, score) for z in f.z] + [_times(f.z[i], _times(f.z[j], information)) for i, j in pairs]
    totals = segments.sums(terms, f.cluster, f.places)
    square = jnp.array([[totals[q + pairs.index((max(i, j), min(i, j)))] for j in range(q)] for i in range(q)])
    return totals[:q], square


def exp_effects(b: Array, cluster: Array, never: Array) -> Array:
    """exp(eta + b) = exp(eta) exp(b), so a record needs no exponential of its own."""
    exp_b = segments.apart(exp(jnp.clip(b, -EFFECT_LIMIT, EFFECT_LIMIT)), never)
    return segments.apart(segments.take(exp_b, cluster), never)


class _Search(NamedTuple):
    """Of conjugate gradients."""

    steps: Array
    solution: Effects
    residual: Effects
    direction: Effects
    size: Array  # of the residual, under the preconditioner
    going: Array


class Posterior:
    """Its records are in strips, and `real` marks the slots that hold one."""

    def __init__(
        self, family: Family, link: Link, d: Data, eta: Array, exp_eta: Array | None, real: Array, factors: list[Factor]
    ) -> None:
        self.family, self.link, self.d, self.eta, self.real, self.factors = family, link, d, eta, real, factors
        self.exp_eta = exp_eta if len(factors) == 1 and factors[0].is_intercept else None
        self.never, self.units = factors[0].cluster[0] < 0, factors[0].places

    def in_float32(self) -> "Posterior":
        other = copy.copy(self)
        other.d, other.eta, other.exp_eta, other.factors = jax.tree.map(
            lambda x: segments.apart(once(x.astype(jnp.float32)), self.never) if x.dtype == jnp.float64 else x,
            (self.d, self.eta, self.exp_eta, self.factors),
        )
        return other

    def shift(self, u: Effects) -> Array:
        """What the effects add to each record's predictor."""
        effects = [matrices.times(f.root, part) for f, part in zip(self.factors, u, strict=True)]
        return segments.spread([(f.z, f.cluster) for f in self.factors], effects)

    def predictor(self, u: Effects) -> tuple[Array, Array | None]:
        """Of each record, and its exponential if that is hoisted."""
        eta, f = self.eta + self.shift(u), self.factors[0]
        if self.exp_eta is None:
            return segments.apart(eta, self.never), None
        return eta, self.exp_eta * exp_effects(f.root[0, 0] * u[0][0], f.cluster, self.never)

    def shortfalls(self, u: Effects) -> Array:
        """How far each record's log-likelihood lies below its ceiling; infinite at an invalid mean."""
        eta, exp_eta = self.predictor(u)
        gap = weighted(self.family.ceiling(self.d), self.d) - log_likelihood(
            self.family, self.link.mean(eta, exp_eta), self.d
        )
        margin = self.link.margin(eta, self.family.means)
        gap = jnp.where(jnp.isnan(gap) if margin is None else jnp.isnan(gap) | (margin <= 0), jnp.inf, gap)
        return segments.apart(jnp.where(self.real, jnp.maximum(gap, 0.0), 0.0), self.never)

    def by_cluster(self, k: int, *values: Any) -> list[Array]:
        """Each array's sums over the clusters of factor k."""
        return segments.sums(values, self.factors[k].cluster, self.factors[k].places)

    def height(self, u: Effects, shortfalls: Array | None = None) -> Array:
        """Each unit's log posterior, less a constant."""
        (total,), unit = (
            self.by_cluster(0, self.shortfalls(u) if shortfalls is None else shortfalls),
            self.factors[0].unit,
        )
        return -self.dot(u, u) / 2 - (total if unit is None else segments.scatter_add(total, unit, self.units))

    def scores(self, u: Effects) -> tuple[Array, Array]:
        """Each record's score and observed information in its predictor."""
        eta, exp_eta = self.predictor(u)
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
        if self.exp_eta is not None and self.family.has_deviance:
            return both  # a few operations, best fused with the sums; more would not vectorise there
        return segments.apart(both[0], self.never), segments.apart(both[1], self.never)

    def derivatives(self, u: Effects) -> tuple[Effects, list[Array], Array]:
        """The gradient, each cluster's own block of the precision, and each record's information."""
        score, information = self.scores(u)
        gradient, precision = [], []
        for f, part in zip(self.factors, u, strict=True):
            totals, square = _sums(f, score, information)
            back = matrices.transpose(f.root)
            gradient.append(matrices.times(back, jnp.stack(totals)) - part)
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

    def choose(self, chosen: Array, new: Effects, old: Effects) -> Effects:
        """`new` in the chosen units, and `old` in the others."""
        return [jnp.where(k, a, b) for k, a, b in zip(self.each(chosen), new, old, strict=True)]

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

        def step(state: _Search) -> _Search:
            count, x, r, p, size, going = state
            pull = jnp.where(self.real, information * self.shift(p), 0.0)  # padding may read a failed unit
            curved = [
                matrices.times(matrices.transpose(f.root), _term_sums(f, pull)) + part
                for f, part in zip(self.factors, p, strict=True)
            ]
            curvature = self.dot(p, curved)
            convex = going & (curvature > 0)
            length = jnp.where(convex, size / curvature, jnp.where(going & (count == 0), 1.0, 0.0))
            x, r = self.move(x, length, p), self.move(r, -length, curved)
            z = precondition(r)
            left = self.dot(r, z)
            p = self.move(z, jnp.where(convex, left / size, 0.0), p)
            return _Search(count + 1, x, r, p, left, convex & (left > goal))

        start = _Search(
            jnp.int32(0), [jnp.zeros_like(part) for part in guess], gradient, guess, size, active & (size > 0)
        )
        return lax.while_loop(lambda state: (state.steps < _MAX_SEARCH) & jnp.any(state.going), step, start).solution


class _AtPeaks(Posterior):
    """As if each record's log density were the parabola of its main peak."""

    def __init__(self, post: Posterior, peaks: TwoPeaks) -> None:
        super().__init__(post.family, post.link, post.d, post.eta, None, post.real, post.factors)
        self._peaks = peaks

    def scores(self, u: Effects) -> tuple[Array, Array]:
        precision = segments.apart(jnp.where(self.real, self._peaks.precision, 0.0), self.never)
        return jnp.where(self.real, precision * (self._peaks.log_mean - self.predictor(u)[0]), 0.0), precision


def near_main_peaks(post: Posterior, u: Effects) -> Effects:
    """A start from which the climb does not settle on the records' second peaks, where they have any."""
    if post.link.name != "log" or (peaks := post.family.two_peaks(post.d)) is None:
        return u
    parabolas, everywhere = _AtPeaks(post, peaks), jnp.ones(post.units, bool)
    return post.move(u, everywhere * 1.0, parabolas.newton(*parabolas.derivatives(u), everywhere))


class _Guess(NamedTuple):
    steps: Array
    b: Array
    moving: Any


class CanonicalPosterior(Posterior):
    """For one intercept under the canonical link, where a cluster's score is its total less that total's mean.

    The outcomes are summed once, so no step reads them. An empty slot gets a mean of 0, so no step needs a mask.
    Counts under the log link pool into one record for each cluster, and then no step reads any record.
    """

    def __init__(self, post: Posterior) -> None:
        super().__init__(post.family, post.link, post.d, post.eta, post.exp_eta, post.real, post.factors)
        self._sd, self._pooled = self.factors[0].root[0, 0], self.family.additive
        y, odds, self._trials = jax.tree.map(
            lambda x: jnp.where(self.real, x, 0.0), (self.d.y, self.exp_eta, self.d.trials)
        )
        sums = self.by_cluster(0, y, odds) if self._pooled else [*self.by_cluster(0, y), odds]
        self._total, self._odds = sums[0], sums[1]

    def _moments(self, b: Array, odds: Array, trials: Array | None) -> list[Array]:
        """The mean and variance of each cluster's total."""
        if self._pooled:
            return [odds * exp(jnp.clip(b, -EFFECT_LIMIT, EFFECT_LIMIT))] * 2
        factor, means, variances = exp_effects(b, self.factors[0].cluster, self.never), [], []
        for k, row in enumerate(odds):  # row by row, so that all is fused with the sum
            comp = 1 / (1 + row * factor)
            means.append(_times(None if trials is None else trials[k], row * factor * comp))
            variances.append(means[k] * comp)
        return self.by_cluster(0, means, variances)

    def derivatives(self, u: Effects) -> tuple[Effects, list[Array], Any]:
        mean, variance = self._moments(self._sd * u[0][0], self._odds, self._trials)
        return [self._sd * (self._total - mean) - u[0]], [(1 + self._sd * self._sd * variance)[None, None]], None

    def guess(self) -> Effects:
        """From a few plain Newton steps in float32. Any start leads to the one mode, so they need no control."""
        odds, trials, total, sd = jax.tree.map(
            lambda x: segments.apart(once(x.astype(jnp.float32)), self.never),
            (self._odds, self._trials, self._total, self._sd),
        )
        precision = 1 / (sd * sd)

        def step(state: _Guess) -> _Guess:
            count, b, _ = state
            mean, variance = self._moments(b, odds, trials)
            change = jnp.clip((total - mean - precision * b) / (variance + precision), -_LONGEST_GUESS, _LONGEST_GUESS)
            return _Guess(count + 1, b + change, segments.anywhere(jnp.abs(change) > _GUESS_TOLERANCE))

        b = jnp.zeros_like(total)
        if self._pooled:  # the count's own estimate, shrunk by its precision
            b = jnp.where(odds > 0, jnp.log((total + 0.5) / odds) * (total + 0.5) / (total + 0.5 + precision), 0.0)
        start = _Guess(jnp.int32(0), b, moving=True)
        b = lax.while_loop(lambda state: (state.steps < _GUESSES) & state.moving, step, start).b
        u = b.astype(jnp.float64) / self._sd
        return [jnp.where(jnp.isfinite(u), u, 0.0)[None]]
