"""Finds the highest mode of a posterior that may have several.

Both steps follow rays out of a mode that is already known. `settled` is cheap, and clears most clusters from the
slopes along each ray. `highest` is dear: it scans the posterior's height, and climbs every other hill that it meets.
Neither need look further than the prior allows, because no record's likelihood can rise above its ceiling.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fastresid.kernels.links import REAL
from fastresid.kernels.numerics import matrices, segments
from fastresid.kernels.posterior import Effects, Posterior

_STRIDE = 0.75  # in the predictor: a link that bends makes no hill narrower than this
_MAX_STRIDES = 24
_ORDINARY = 2.0  # a shortfall: a record that fits this well gains nothing from a long move
_MARGIN = 0.5  # for the error in what a walk reckons to have lost
_STRAGGLERS = 0.002  # of a block's records: so few cost less to scan than to wait for
_FIRST_PLACE, _GROWTH = 0.1, 1.25  # of a scan, in posterior sds
_NUDGES = _GROWTH ** (np.tile([1, -1], 5) / 2.0 ** np.repeat(np.arange(1, 6), 2))  # either way, ever shorter
_MAX_PLACES, _MAX_ROUNDS = 200, 20
_LOWEST = -1e200  # stands in for the height at an invalid mean


def _compass(terms: int) -> np.ndarray:
    """Unit vectors spread over the directions that an effect of so many terms can take, as multiples of `_axes`."""
    if terms == 1:
        return np.array([[1.0], [-1.0]])
    if terms == 2:
        angles = np.arange(12) * np.pi / 6
        return np.column_stack([np.cos(angles), np.sin(angles)])
    vectors = np.vstack([np.eye(terms), np.random.default_rng(0).normal(size=(12, terms))])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    if matrices.is_long(terms):
        vectors = np.block([[np.zeros((terms, terms)), np.eye(terms)], [vectors, np.zeros_like(vectors)]])
    return np.vstack([vectors, -vectors])


class Ray:
    """One factor's effects moved from `u` along a direction for each cluster. Distances are in posterior sds."""

    def __init__(self, post: Posterior, u: Effects, k: int, direction: Array) -> None:
        self.post, self.u, self.k, self.direction = post, u, k, direction
        self.loading = post.shift([direction if j == k else jnp.zeros_like(part) for j, part in enumerate(u)])

    def at(self, distance: Array) -> Effects:
        return [part + distance * self.direction if j == self.k else part for j, part in enumerate(self.u)]

    def height(self, distance: Array) -> Array:
        """Each cluster's log posterior, less a constant."""
        u = self.at(distance)
        value = -self.post.by_cluster(self.k, self.post.shortfalls(u))[0] - matrices.dot(u[self.k], u[self.k]) / 2
        return jnp.where(value > _LOWEST, value, _LOWEST)

    def pulls(self, distance: Array, shortfalls: Array) -> tuple[Array, Array]:
        """How steeply the log posterior falls; and the most that its records can gain from here on.

        A record that is past its own peak gains nothing, and no other gains more than it fell short at the start.
        """
        post, u = self.post, self.at(distance)
        own = -self.loading * post.scores(u)[0]
        hopes = jnp.where(own > 0, 0.0, shortfalls)
        if not post.link.monotone:  # a record has a second peak on the other side of 0
            hopes = jnp.where(post.real & (self.loading * (post.eta + post.shift(u)) < 0), jnp.inf, hopes)
        total, hope = post.by_cluster(self.k, own, hopes)
        return total + matrices.dot(u[self.k], self.direction), hope

    def stride(self, shortfalls: Array) -> Array:
        """The distance over which each record's likelihood keeps its shape."""
        post, rate = self.post, jnp.abs(self.loading) / _STRIDE
        eta, width = post.eta + post.shift(self.u), post.family.width(post.d)
        if not post.link.bends:  # the shape is then set by the distance to a mean of zero, or to the last valid one
            margin = post.link.margin(eta, post.family.means)
            straight = margin is None and post.link.monotone
            rate = jnp.abs(self.loading) * (0.0 if straight else 1 / (0.3 * jnp.abs(eta if margin is None else margin)))
        if width is not None:
            rate = jnp.maximum(rate, jnp.abs(self.loading * post.link.slopes(eta, post.link.mean(eta))[0]) / width)
        if (abrupt := post.family.levels_off(post.d)) is not None:  # the further it falls, the sharper the turn
            rate *= jnp.where(abrupt, jnp.maximum(shortfalls / 1.5, 1.0), 1.0)
        cluster, count = post.factors[self.k].cluster, self.direction.shape[-1]
        return 1 / jnp.maximum(segments.largest(jnp.where(post.real, rate, 0.0), cluster, count), 1e-3)


def _axes(precision: Array, root: Array) -> Array:
    """Columns of one posterior sd each.

    Among many terms, a hill often lies where just one differs, and no other ray would pass near it. A long effect
    therefore has a further axis for each term, along which the others follow as the posterior expects.
    """
    axes = matrices.cholesky(matrices.inverse(precision))
    if not matrices.is_long(len(root)):
        return axes
    spread = matrices.transpose(matrices.product(root, axes))
    sd = jnp.sqrt((spread * spread).sum(axis=0))
    return jnp.concatenate([axes, jnp.where(sd > 0, matrices.product(axes, spread) / sd, axes)], axis=1)


def _ray(post: Posterior, u: Effects, k: int, axes: Array, number: Array) -> Ray:
    bearing = jnp.asarray(_compass(len(axes)), axes.dtype)[number]
    return Ray(post, u, k, jnp.broadcast_to(matrices.times(axes, bearing[:, None]), u[k].shape))


class _Walk(NamedTuple):
    strides: Array
    walking: Array  # the clusters that are neither cleared nor in doubt
    doubted: Array
    steepest: Array  # the posterior's steepest fall so far
    fall: Array  # and its last
    lost: Array  # no more than it has fallen in all


def _falls_for_good(ray: Ray, shortfalls: Array, totals: list[Array], stragglers: float) -> Array:
    """Whether each cluster's posterior falls steadily, until more is lost than could ever be regained."""
    post, start, stride, (shortfall, sizes) = ray.post, ray.u[ray.k], ray.stride(shortfalls), totals
    most = _MAX_STRIDES if post.link.bends or (post.family.means == REAL and post.link.monotone) else 3

    def advance(walk: _Walk) -> _Walk:
        distance, first = (walk.strides + 1).astype(stride.dtype) * stride, walk.strides == 0
        fall, hope = ray.pulls(distance, shortfalls)
        # In posterior sds, a normal posterior falls as steeply as the distance is long.
        steady = jnp.where(first, (fall > distance / 3) & (fall < 3 * distance), fall > walk.steepest / 2)
        lost = walk.lost + stride * jnp.where(first, fall / 3, jnp.sqrt(walk.fall * fall))
        here = start + distance * ray.direction
        prior, outwards = matrices.dot(here, here) / 2, matrices.dot(here, ray.direction) > 0
        cleared = lost > hope + jnp.where(outwards, 0.0, prior) + _MARGIN
        cleared |= outwards & (prior > shortfall + matrices.dot(start, start) / 2)
        walking, doubted = walk.walking & steady & ~cleared, walk.doubted | (walk.walking & ~steady)
        return _Walk(walk.strides + 1, walking, doubted, jnp.maximum(fall, walk.steepest), fall, lost)

    def going(walk: _Walk) -> Array:
        waiting = jnp.where(walk.walking, sizes, 0.0).sum()
        return (walk.strides < most) & (waiting > stragglers * sizes.sum())

    zero = jnp.zeros_like(stride)
    walk = lax.while_loop(going, advance, _Walk(jnp.int32(0), sizes > 0, zero > 0, zero, zero, zero))
    return ~(walk.walking | walk.doubted)


def _second_peaks_tempt(post: Posterior, u: Effects, k: int, shortfalls: Array) -> Array:
    """The clusters that may gain more, from the prior and from ill-fitting records, than second peaks would cost."""
    if (peaks := post.family.two_peaks(post.d)) is None:
        return jnp.zeros(u[k].shape[-1], bool)
    has_two = post.real & jnp.isfinite(peaks.depth)
    gains = jnp.where(has_two, shortfalls - peaks.depth, jnp.maximum(shortfalls - _ORDINARY, 0.0))
    count, gain = post.by_cluster(k, has_two.astype(gains.dtype), segments.apart(gains, post.never))
    return (count > 0) & (gain + matrices.dot(u[k], u[k]) / 2 > 0)


def settled(post: Posterior, u: Effects, shortfalls: Array, *, hurry: bool) -> list[Array]:
    """For each factor, the clusters that have no higher mode than `u`. In a `hurry`, the slowest are left in doubt."""
    out = []
    for k, precision in enumerate(post.derivatives(u)[1]):
        axes, totals = (
            _axes(precision, post.factors[k].root),
            post.by_cluster(k, shortfalls, post.real.astype(shortfalls.dtype)),
        )

        def walk(number: Array, cleared: Array, k: int = k, axes: Array = axes, totals: list[Array] = totals) -> Array:
            ray, stragglers = _ray(post, u, k, axes, number), _STRAGGLERS if hurry else 0.0
            return cleared & _falls_for_good(ray, shortfalls, totals, stragglers)

        out.append(lax.fori_loop(0, len(_compass(len(axes))), walk, ~_second_peaks_tempt(post, u, k, shortfalls)))
    return out


class _Scan(NamedTuple):
    visits: Array
    refinements: Array
    level: Array  # the height at the start
    place: Array  # the distance last visited
    before: Array  # the height at the place before that
    height: Array
    hill: Array  # the place of the highest other hill so far; 0 if there is none
    top: Array  # the height there
    shoulder: Array  # the last place where the fall eased; 0 if there is none


def _next_hill(ray: Ray) -> tuple[Array, Array]:
    """The distance to each cluster's highest other hill, or 0 if it has none; and the gain in height there.

    Places grow geometrically. From a hill's flank Newton's first step could leap back over the valley, so its top is
    then narrowed down. One loop does both, because each use of the density is slow to compile.
    """
    zero, start = jnp.zeros(ray.direction.shape[-1]), ray.u[ray.k]
    first = _FIRST_PLACE * jnp.clip(ray.stride(zero[0]), 1e-3, 1.0)
    offset, speed = (jnp.sqrt(matrices.dot(x, x)) for x in (start, ray.direction))

    def inside(scan: _Scan) -> Array:
        """Further out, the prior alone is lower than the start."""
        return (scan.level > _LOWEST) & (scan.place * speed <= _GROWTH * (jnp.sqrt(-2 * scan.level) + offset))

    def outwards(scan: _Scan, place: Array, height: Array) -> _Scan:
        rise, fall, judged = scan.height - scan.before, scan.height - height, inside(scan) & (scan.visits > 1)
        best = judged & (rise > 0) & (fall >= 0) & (scan.height > scan.top)
        eased = judged & (fall < -rise * _GROWTH) & (scan.visits > 2)
        return scan._replace(
            visits=scan.visits + 1,
            level=jnp.where(scan.visits == 0, height, scan.level),
            place=place,
            before=scan.height,
            height=height,
            hill=jnp.where(best, scan.place, scan.hill),
            top=jnp.where(best, scan.height, scan.top),
            shoulder=jnp.where(eased, place, scan.shoulder),
        )

    def upwards(scan: _Scan, place: Array, height: Array) -> _Scan:
        higher = (scan.hill > 0) & (height > scan.top)
        hill, top = jnp.where(higher, place, scan.hill), jnp.where(higher, height, scan.top)
        return scan._replace(refinements=scan.refinements + 1, hill=hill, top=top)

    def visit(scan: _Scan) -> _Scan:
        scanning = (scan.visits < _MAX_PLACES) & jnp.any(inside(scan))
        further = jnp.where(scan.visits < 2, scan.visits * first, scan.place * _GROWTH)
        place = jnp.where(scanning, further, scan.hill * jnp.asarray(_NUDGES)[scan.refinements])
        return lax.cond(scanning, outwards, upwards, scan, place, ray.height(place))

    scan = _Scan(jnp.int32(0), jnp.int32(0), zero, zero, zero, zero, zero, zero + _LOWEST, zero)
    scan = lax.while_loop(lambda scan: scan.refinements < len(_NUDGES), visit, scan)
    off_ray = len(ray.u) > 1 or len(start) > 1  # a shoulder may then be the flank of a hill that lies off the ray
    return jnp.where(scan.hill > 0, scan.hill, scan.shoulder if off_ray else 0.0), scan.top - scan.level


class Summit(NamedTuple):
    """The highest mode so far. But for `u`, each field has a value for each unit."""

    u: Effects
    height: Array
    converged: Array


def _leaps(post: Posterior, u: Effects, k: int, axes: Array, number: Array) -> tuple[Effects, Array]:
    """`u` with some of factor k's clusters moved to another hill, and whether any were."""
    all_together, number = jnp.divmod(number, len(_compass(len(axes))))
    ray = _ray(post, u, k, axes, number)
    distance, gain = _next_hill(ray)
    # A lower hill may yet prove higher once the other effects follow. A unit tries its best such, and later all.
    if (unit := post.factors[k].unit) is not None:
        rank = jnp.where(distance > 0, gain, -jnp.inf)
        leader = jnp.full(post.units, -jnp.inf).at[unit].max(rank)
        distance = jnp.where((gain > 0) | (rank == leader[unit]) | (all_together > 0), distance, 0.0)
    return ray.at(distance), jnp.any(distance > 0)


class _Tour(NamedTuple):
    tried: Array  # rays
    in_vain: Array  # since the last gain
    best: Summit


def highest(post: Posterior, u: Effects, climb: Callable[[Effects], tuple[Effects, Array]]) -> Summit:
    """Starting from the modes `u`, tries every ray of every factor in turn, until a whole round has gained nothing."""
    rays = [len(_compass(len(part))) * min(len(u), 2) for part in u]
    factors, numbers = np.repeat(np.arange(len(u)), rays), np.concatenate([np.arange(count) for count in rays])

    def attempt(best: Summit, start: Effects) -> tuple[Summit, Array]:
        trial, converged = climb(start)
        height = post.height(trial)
        higher = height > best.height + 1e-9 * (1 + jnp.abs(height))
        u = post.choose(higher, trial, best.u)
        return Summit(
            u, jnp.where(higher, height, best.height), jnp.where(higher, converged, best.converged)
        ), higher.any()

    def try_ray(state: _Tour) -> _Tour:
        tried, in_vain, best = state
        turn, precisions = tried % len(numbers), post.derivatives(best.u)[1]
        branches = [
            functools.partial(_leaps, post, best.u, k, _axes(x, post.factors[k].root)) for k, x in enumerate(precisions)
        ]
        start, any_leap = lax.switch(jnp.asarray(factors)[turn], branches, jnp.asarray(numbers)[turn])
        # The first turn stays where it is, and so measures the height of the modes that were given.
        start = [jnp.where(tried < 0, old, new) for old, new in zip(best.u, start, strict=True)]
        best, gained = lax.cond(any_leap | (tried < 0), attempt, lambda best, _: (best, jnp.bool_(False)), best, start)
        return _Tour(tried + 1, jnp.where(gained, 0, in_vain + 1), best)

    def going(state: _Tour) -> Array:
        return (state.in_vain < len(numbers)) & (state.tried < _MAX_ROUNDS * len(numbers))

    unmeasured = Summit(u, jnp.full(post.units, -jnp.inf), jnp.ones(post.units, bool))
    return lax.while_loop(going, try_ray, _Tour(jnp.int32(-1), jnp.int32(0), unmeasured)).best
