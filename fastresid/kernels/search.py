"""Finds the highest mode of a posterior that may have several.

Both steps follow rays out of a mode that is already known. `settled` is cheap, and clears most clusters from the
slopes along each ray. `highest` is dear: it scans the posterior's height, and climbs every other hill that it meets.
Neither need look further than the prior allows, because no record's likelihood can rise above its ceiling.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fastresid.kernels import matrices, segments
from fastresid.kernels.posterior import Effects, Posterior

_STRIDE = 0.75  # in the predictor: a link that bends makes no hill narrower than this
_MAX_STRIDES = 24
_STRAGGLERS = 0.002  # of a block's records: so few cost less to scan than to wait for
_FIRST_PLACE, _GROWTH = 0.1, 1.25  # of a scan, in posterior sds
_MAX_PLACES, _BISECTIONS, _MAX_ROUNDS = 200, 8, 20
_LOWEST = -1e200  # stands in for the height at an invalid mean


def _compass(terms: int) -> np.ndarray:
    """Unit vectors spread over the directions that an effect of so many terms can take."""
    if terms == 1:
        return np.array([[1.0], [-1.0]])
    if terms == 2:
        angles = np.arange(12) * np.pi / 6
        return np.column_stack([np.cos(angles), np.sin(angles)])
    vectors = np.vstack([np.eye(terms), np.random.default_rng(0).normal(size=(12, terms))])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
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

    def pulls(self, distance: Array) -> tuple[Array, Array]:
        """How steeply the log posterior falls, and how much of that comes from records past their own peak."""
        u = self.at(distance)
        own = -self.loading * self.post.scores(u)[0]
        total, past_peak = self.post.by_cluster(self.k, own, jnp.maximum(own, 0.0))
        return total + matrices.dot(u[self.k], self.direction), past_peak

    def stride(self, shortfalls: Array) -> Array:
        """The distance over which each record's likelihood keeps its shape."""
        post, rate = self.post, jnp.abs(self.loading) / _STRIDE
        if not post.link.bends:  # the shape is then set by the distance to a mean of zero, or to the last valid one
            eta = post.eta + post.shift(self.u)
            margin = post.link.margin(eta, post.family.means)
            rate = jnp.abs(self.loading) / (0.3 * jnp.abs(eta if margin is None else margin))
        if post.d.zero is not None:  # the less likely a structural zero, the more abruptly it takes over
            rate *= jnp.where(post.d.y == 0, jnp.maximum(shortfalls / 1.5, 1.0), 1.0)
        cluster, count = post.factors[self.k].cluster, self.direction.shape[-1]
        return 1 / jnp.maximum(segments.largest(jnp.where(post.real, rate, 0.0), cluster, count), 1e-3)


def _axes(precision: Array) -> Array:
    """Columns of one posterior sd each."""
    return matrices.cholesky(matrices.inverse(precision))


def _ray(post: Posterior, u: Effects, k: int, axes: Array, number: Array) -> Ray:
    bearing = jnp.asarray(_compass(len(axes)), axes.dtype)[number]
    return Ray(post, u, k, matrices.times(axes, bearing[:, None]))


class _Walk(NamedTuple):
    strides: Array
    walking: Array  # the clusters that are neither cleared nor in doubt
    doubted: Array
    steepest: Array  # the posterior's steepest fall so far
    past_peak: Array  # the pull of the records that can only lose from here on
    lost: Array  # what they have lost so far


def _falls_for_good(ray: Ray, stride: Array, shortfall: Array, sizes: Array, stragglers: float) -> Array:
    """Whether each cluster's posterior falls steadily, until more is lost than its records could ever regain."""
    post, start = ray.post, ray.u[ray.k]
    budget = shortfall + matrices.dot(start, start) / 2

    def advance(walk: _Walk) -> _Walk:
        distance = (walk.strides + 1).astype(stride.dtype) * stride
        fall, past_peak = ray.pulls(distance)
        # In posterior sds, a normal posterior falls as steeply as the distance is long.
        steady = jnp.where(walk.strides == 0, (fall > distance / 3) & (fall < 3 * distance), fall > walk.steepest / 2)
        lost = walk.lost + stride * jnp.sqrt(walk.past_peak * past_peak) if post.link.monotone else walk.lost
        here = start + distance * ray.direction
        prior = jnp.where(matrices.dot(here, ray.direction) > 0, matrices.dot(here, here) / 2, 0.0)
        walking, doubted = walk.walking & steady & ~(lost + prior > budget), walk.doubted | (walk.walking & ~steady)
        return _Walk(walk.strides + 1, walking, doubted, jnp.maximum(fall, walk.steepest), past_peak, lost)

    def going(walk: _Walk) -> Array:
        waiting = jnp.where(walk.walking, sizes, 0.0).sum()
        return (walk.strides < (_MAX_STRIDES if post.link.bends else 3)) & (waiting > stragglers * sizes.sum())

    zero = jnp.zeros_like(stride)
    walk = lax.while_loop(going, advance, _Walk(jnp.int32(0), sizes > 0, zero > 0, zero, zero, zero))
    return ~(walk.walking | walk.doubted)


def settled(post: Posterior, u: Effects, *, hurry: bool) -> list[Array]:
    """For each factor, the clusters that have no higher mode than `u`. In a `hurry`, the slowest are left in doubt."""
    shortfalls, out = post.shortfalls(u), []
    for k, precision in enumerate(post.derivatives(u)[1]):
        axes, totals = _axes(precision), post.by_cluster(k, shortfalls, post.real.astype(shortfalls.dtype))

        def walk(number: Array, cleared: Array, k: int = k, axes: Array = axes, totals: list[Array] = totals) -> Array:
            ray = _ray(post, u, k, axes, number)
            return cleared & _falls_for_good(
                ray, ray.stride(shortfalls), totals[0], totals[1], _STRAGGLERS if hurry else 0.0
            )

        out.append(lax.fori_loop(0, len(_compass(len(axes))), walk, jnp.ones(axes.shape[-1], bool)))
    return out


class _Scan(NamedTuple):
    visits: Array
    place: Array  # the distance last visited
    before: Array  # the height at the place before that
    height: Array
    hill: Array  # the place of the most promising hill so far; 0 if there is none
    promise: Array  # the height that its top may have
    shoulder: Array  # the last place where the fall eased; 0 if there is none


def _next_hill(ray: Ray) -> tuple[Array, Array]:
    """The distance to each cluster's most promising other hill, or 0 if it has none; and the gain in height there."""
    zero = jnp.zeros(ray.direction.shape[-1])
    start, level = ray.u[ray.k], ray.height(zero)
    # The prior alone is lower than the mode beyond this distance.
    radius = jnp.where(level > _LOWEST, jnp.sqrt(-2 * level) + jnp.sqrt(matrices.dot(start, start)), 0.0)
    end = _GROWTH * radius / jnp.sqrt(matrices.dot(ray.direction, ray.direction))

    def advance(scan: _Scan) -> _Scan:
        after = ray.height(scan.place * _GROWTH)
        rise, fall, inside = scan.height - scan.before, scan.height - after, scan.place < end
        promise = scan.height + jnp.minimum(rise, fall) / 4
        best = inside & (rise > 0) & (fall >= 0) & (promise > scan.promise)
        eased = inside & (fall < -rise * _GROWTH) & (scan.visits > 0)
        hill, promise = jnp.where(best, scan.place, scan.hill), jnp.where(best, promise, scan.promise)
        shoulder = jnp.where(eased, scan.place * _GROWTH, scan.shoulder)
        return _Scan(scan.visits + 1, scan.place * _GROWTH, scan.height, after, hill, promise, shoulder)

    first = _FIRST_PLACE * jnp.clip(ray.stride(zero[0]), 1e-3, 1.0)
    scan = _Scan(jnp.int32(0), first, level, ray.height(first), zero, zero + _LOWEST, zero)
    scan = lax.while_loop(lambda scan: (scan.visits < _MAX_PLACES) & jnp.any(scan.place < end), advance, scan)

    def bisect(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        rising = ray.pulls(middle)[0] < 0
        return jnp.where(rising, middle, ends[0]), jnp.where(rising, ends[1], middle)

    # From a hill's flank, Newton's first step could leap back over the valley.
    top = lax.fori_loop(0, _BISECTIONS, bisect, (scan.hill / _GROWTH, scan.hill * _GROWTH))[0]
    top = jnp.where(ray.height(top) > ray.height(scan.hill), top, scan.hill)
    if len(ray.u) > 1 or len(start) > 1:  # a shoulder may be the flank of a hill that lies off the ray
        top = jnp.where(top > 0, top, scan.shoulder)
    return top, ray.height(top) - level


class _Best(NamedTuple):
    u: Effects
    converged: Array  # by unit
    moved: Array  # whether any unit has reached a higher mode in this round


def highest(post: Posterior, u: Effects, climb: Callable[[Effects], tuple[Effects, Array]]) -> tuple[Effects, Array]:
    """The highest modes, starting from the modes `u`, and which units have converged."""

    def try_ray(k: int, axes: Array, number: Array, best: _Best) -> _Best:
        all_together, number = jnp.divmod(number, len(_compass(len(axes))))
        ray = _ray(post, best.u, k, axes, number)
        distance, gain = _next_hill(ray)
        # A lower hill may yet prove higher once the other effects follow. A unit tries its best such, then all.
        rank, unit = jnp.where(distance > 0, gain, -jnp.inf), post.factors[k].unit
        if unit is not None:
            leader = jnp.full(post.units, -jnp.inf).at[unit].max(rank)
            distance = jnp.where((gain > 0) | (rank == leader[unit]) | (all_together > 0), distance, 0.0)

        def leap() -> _Best:
            trial, converged = climb(ray.at(distance))
            level = post.height(best.u)
            higher = post.height(trial) > level + 1e-9 * (1 + jnp.abs(level))
            u = [jnp.where(up, new, old) for up, new, old in zip(post.each(higher), trial, best.u, strict=True)]
            return _Best(u, jnp.where(higher, converged, best.converged), best.moved | higher.any())

        return lax.cond(jnp.any(distance > 0), leap, lambda: best)

    def one_round(state: tuple[Array, _Best]) -> tuple[Array, _Best]:
        best = state[1]._replace(moved=jnp.bool_(False))
        for k, precision in enumerate(post.derivatives(best.u)[1]):
            axes = _axes(precision)
            rays = len(_compass(len(axes))) * min(len(post.factors), 2)
            best = lax.fori_loop(0, rays, lambda number, best, k=k, axes=axes: try_ray(k, axes, number, best), best)
        return state[0] + 1, best

    start = jnp.int32(0), _Best(u, jnp.ones(post.units, bool), jnp.bool_(True))
    best = lax.while_loop(lambda state: (state[0] < _MAX_ROUNDS) & state[1].moved, one_round, start)[1]
    return best.u, best.converged
