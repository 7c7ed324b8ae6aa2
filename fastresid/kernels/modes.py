"""Conditional modes of random effects, by safeguarded Newton steps.

Effects are b = root @ u with u standard normal, so a singular covariance needs no inverse. A unit is a set of clusters
that shares no record with any other: one cluster if there is one grouping factor, else a nest or a crossed whole. Each
unit has its own step length and stops on its own, so its result does not depend on its neighbours.
"""

import copy
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fastresid.kernels import matrices, segments
from fastresid.kernels.families import Data, Family, is_linear_gaussian, log_likelihood
from fastresid.kernels.links import Link
from fastresid.kernels.special import exp, log1p

MAX_STEPS = 300
_TOLERANCE = 1e-10  # squared length of a last Newton step in posterior sds; taking it leaves an error near 1e-10
_ROUGH_STEPS, _ROUGH_TOLERANCE = 12, 1e-5  # in float32; the squared length is in prior sds
Effects = list[Array]  # for each factor, (terms, clusters)


class Factor(NamedTuple):
    cluster: Array  # of each strip for the first factor, and of each record for the others
    z: tuple[Array | None, ...]  # each term's values; None for an intercept
    root: Array  # (terms, terms, clusters)
    unit: Array | None  # of each cluster; None if there is one factor
    start: Array | None  # u, if not zero


def _times(z: Array | None, x: Array) -> Array:
    return x if z is None else z * x


class _Posterior:
    """The log posterior of a block's effects, through its first two derivatives."""

    def __init__(
        self, family: Family, link: Link, hoist: bool, d: Data, eta: Array, real: Array, factors: list[Factor]
    ) -> None:
        self.family, self.link, self.d, self.eta, self.real, self.factors = family, link, d, eta, real, factors
        intercepts = all(len(f.z) == 1 and f.z[0] is None for f in factors)
        self.never = factors[0].cluster[0] < 0
        hoist &= link.uses_exp and intercepts and len(factors) == 1
        self.exp_eta = exp(segments.apart(eta, self.never)) if hoist else None
        self.units = factors[0].root.shape[-1]

    def shift(self, u: Effects) -> Array:
        """What the effects add to each record's predictor."""
        parts = [
            _times(z, segments.take(b, f.cluster))
            for f, part in zip(self.factors, u, strict=True)
            for z, b in zip(f.z, matrices.times(f.root, part), strict=True)
        ]
        return sum(parts[1:], parts[0])

    def predictor(self, u: Effects) -> tuple[Array, Array | None]:
        """Each record's, and its exponential if that is hoisted."""
        eta, exp_eta = self.eta + self.shift(u), None
        eta = eta if self.exp_eta is not None else segments.apart(eta, self.never)
        if self.exp_eta is not None:  # exp(eta + b) = exp(eta) exp(b): no exponential per record
            f = self.factors[0]
            exp_b = segments.apart(exp(jnp.clip(f.root[0, 0] * u[0][0], -400, 400)), self.never)
            exp_eta = self.exp_eta * segments.apart(segments.take(exp_b, f.cluster), self.never)
        return eta, exp_eta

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
        if self.exp_eta is not None and self.family.has_deviance and self.d.zero is None:
            return both  # a few operations, best fused with the sums; more would not vectorise there
        return segments.apart(both[0], self.never), segments.apart(both[1], self.never)

    def quasi_scores(self, u: Effects) -> tuple[Array, Array]:
        """As `scores`, from the mean and variance alone."""
        eta, exp_eta = self.predictor(u)
        m = self.link.mean(eta, exp_eta)
        slope = self.link.slopes(eta, m)[0]
        weight = slope / self.family.variance(m.mu, m.comp, self.d)
        return self._masked(weight * (self.d.y / self.d.n - m.mu), weight * slope)

    def _masked(self, *values: Array) -> Any:
        return tuple(segments.apart(jnp.where(self.real, x, 0.0), self.never) for x in values)

    def derivatives(self, u: Effects, quasi: bool = False) -> tuple[Effects, list[Array], Array]:
        """The gradient, each cluster's own block of the precision, and each record's information."""
        score, information = self.quasi_scores(u) if quasi else self.scores(u)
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
            return guess
        size = self.dot(gradient, guess)
        goal = size * jnp.clip(size, 1e-8, 1e-3)  # loose far from the mode, tight near it

        def step(state: Any) -> Any:
            count, x, r, p, size, going = state
            pull = information * self.shift(p)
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


def _climb(post: _Posterior, u: Effects, rough: bool = False) -> tuple[Effects, Array]:
    """The modes, and which units converged.

    A step is judged by the slope at its end, which needs no logarithm. It is refused and quartered if the slope has
    swung more than halfway round. The next is doubled if Newton's steps are not shrinking, as on an exponential tail.
    """

    def step(state: Any) -> Any:
        count, u, direction, slope, length, done = state
        trial = post.move(u, length, direction)
        gradient, precision, information = post.derivatives(trial)
        ahead = post.dot(gradient, direction)
        accept = ~done & (ahead >= -0.5 * slope)
        fresh = post.newton(gradient, precision, information, accept)
        fresh = [segments.apart(part, post.never) if len(part) > 1 else part for part in fresh]
        decrement = post.dot(gradient, fresh)
        accept &= jnp.isfinite(decrement)
        near = post.dot(fresh, fresh) < _ROUGH_TOLERANCE if rough else decrement < _TOLERANCE
        rise = jnp.abs(post.factors[0].root[0, 0]) * fresh[0][0]  # in the predictor, if that is hoisted
        if post.exp_eta is not None and not rough:  # a step's error is its length times its rise
            near |= decrement * rise * rise < _TOLERANCE**2
        converged = accept & near
        # So short a step can overshoot only through rounding: the mode is as near as float64 allows.
        at_rounding = ~done & ~accept & (slope > 0) & (slope < 1e-5) & (ahead > -1e-3) & (length <= 1)
        before = post.dot(direction, direction)
        last = jnp.where(count == 0, members, length * length * before)
        reach = 2 * jnp.sqrt(last / post.dot(fresh, fresh))  # two prior sds at first, then twice the last step
        longer = jnp.minimum(
            jnp.where(post.dot(fresh, direction) > 0.9 * before, 2 * jnp.maximum(length, 1.0), 1.0), reach
        )
        if post.exp_eta is not None and post.family.discrete and post.link.name == "log":
            # Newton overshoots a count from below, by just what turns log(1 + x) into x.
            longer = jnp.where(rise > 1e-8, jnp.minimum(log1p(rise) / rise, reach), longer)
        kept = post.each(accept)
        u = [jnp.where(k, new, old) for k, new, old in zip(kept, trial, u, strict=True)]
        direction = [jnp.where(k, new, old) for k, new, old in zip(kept, fresh, direction, strict=True)]
        length = jnp.where(accept, jnp.where(converged, 1.0, longer), jnp.where(at_rounding, 0.0, length / 4))
        length = jnp.where(done, state[4], length)
        return count + 1, u, direction, jnp.where(accept, decrement, slope), length, done | converged | at_rounding

    ones = [jnp.ones_like(part) for part in u]
    members, nothing = post.dot(ones, ones), jnp.zeros(post.units, u[0].dtype)
    start = (0, u, [jnp.zeros_like(part) for part in u], nothing, nothing, jnp.zeros(post.units, bool))
    most = _ROUGH_STEPS if rough else MAX_STEPS
    _, u, direction, _, length, done = lax.while_loop(lambda s: (s[0] < most) & ~jnp.all(s[-1]), step, start)
    return post.move(u, jnp.where(done, length, 0.0), direction), done


def _rough_start(post: _Posterior, u: Effects) -> Effects:
    """The climb in float32, where a step costs a third as much. One step in float64 then usually finishes it."""
    rough = copy.copy(post)
    rough.d, rough.eta, rough.exp_eta, rough.factors, start = jax.tree.map(
        lambda x: segments.apart(x.astype(jnp.float32), post.never) if x.dtype == jnp.float64 else x,
        (post.d, post.eta, post.exp_eta, post.factors, u),
    )

    def quasi_step(_: Any, u: Effects) -> Effects:
        return [u[0] + jnp.clip(rough.newton(*rough.derivatives(u, True), post.real)[0], -2, 2)]

    if not (post.family.has_deviance or post.link.limits(post.family.means)) and post.d.zero is None:
        start = lax.fori_loop(0, 3, quasi_step, start)  # these families' own scores take digamma functions
    found, done = _climb(rough, start, True)
    return [jnp.where(done, found[0].astype(jnp.float64), u[0])]


HOIST_LIMIT = math.log(1e130)  # exp(eta) exp(b) is exact enough and cannot overflow while |eta| stays below this


def solve(
    family: Family,
    link: Link,
    width: int,
    hoist: bool,
    rough: bool,
    climb: bool,
    curvature: bool,
    strips: Array,
    d: Data,
    eta: Array,
    factors: list[Factor],
) -> list[dict[str, Array]]:
    """For each factor: `u` and `converged` if `climb`; `covariance` of u and the Newton `decrement` if `curvature`."""
    per_record = [(f.z, f.cluster if k else None) for k, f in enumerate(factors)]
    (d, eta, per_record), real = segments.in_strips(strips, width, (d, eta, per_record))
    factors = [
        f._replace(z=z, cluster=f.cluster if c is None else c) for f, (z, c) in zip(factors, per_record, strict=True)
    ]
    post = _Posterior(family, link, hoist, d, eta, real, factors)
    u = [jnp.zeros(f.root.shape[1:]) if f.start is None else f.start for f in factors]
    out: list[dict[str, Array]] = [{} for _ in factors]
    if climb:
        if len(factors) == 1 and is_linear_gaussian(family, link):  # one Newton step is exact
            u = [u[0] + post.newton(*post.derivatives(u), real)[0]]
            done = jnp.isfinite(post.dot(u, u))
        else:
            u, done = _climb(post, _rough_start(post, u) if rough and len(factors) == 1 else u)
        out = [{"u": part, "converged": ok} for part, ok in zip(u, post.each(done), strict=True)]
    if curvature:
        for result, gradient, precision in zip(out, *post.derivatives(u)[:2], strict=True):
            result["covariance"] = matrices.inverse(precision)
            result["decrement"] = matrices.dot(gradient, matrices.times(result["covariance"], gradient))
    return out
