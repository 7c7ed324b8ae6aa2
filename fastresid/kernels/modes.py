"""Conditional modes of random effects, by safeguarded Newton steps.

Each unit of clusters has its own step length and stops on its own, so its result does not depend on its neighbours.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fastresid.kernels import search
from fastresid.kernels.families import Data, Family, has_one_mode, is_linear_gaussian
from fastresid.kernels.links import Link
from fastresid.kernels.numerics import matrices, segments
from fastresid.kernels.numerics.elementary import log1p
from fastresid.kernels.posterior import Effects, Factor, Posterior

MAX_STEPS = 300
_TOLERANCE = 1e-10  # squared length of a last Newton step in posterior sds; taking it leaves an error near 1e-10
_ROUGH_STEPS, _ROUGH_TOLERANCE = 12, 1e-5  # in float32; the squared length is in prior sds


def _climb(post: Posterior, u: Effects, rough: bool = False) -> tuple[Effects, Array]:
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
        decrement = post.dot(gradient, fresh)
        accept &= jnp.isfinite(decrement)
        near = post.dot(fresh, fresh) < _ROUGH_TOLERANCE if rough else jnp.abs(decrement) < _TOLERANCE
        rise = jnp.abs(post.factors[0].root[0, 0]) * fresh[0][0]  # in the predictor, if that is hoisted
        if post.exp_eta is not None and not rough:  # a step's error is its length times its rise
            near |= jnp.abs(decrement) * rise * rise < _TOLERANCE**2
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


def _rough_start(post: Posterior, u: Effects) -> Effects:
    """The climb in float32, where a step costs a third as much. One step in float64 then usually finishes it."""
    (found,), done = _climb(post.in_float32(), [u[0].astype(jnp.float32)], True)
    narrow = jnp.abs(post.factors[0].root).max(axis=(0, 1)) < 10  # else float32 may stop far from the mode
    return [jnp.where(done & narrow, found.astype(jnp.float64), u[0])]


class Solver(NamedTuple):
    """What `solve` is compiled for."""

    family: Family
    link: Link
    width: int  # of a strip
    hoist: bool  # exp(eta) may be taken once, outside the steps
    rough: bool  # start in float32
    climb: bool  # find a mode; otherwise stay at the start
    search: bool  # the start is a mode: look for a higher one
    curvature: bool  # also give the posterior's shape there


def solve(solver: Solver, strips: Array, d: Data, eta: Array, factors: list[Factor]) -> list[dict[str, Array]]:
    """For each factor, with a value for each cluster:

    After a climb, `u` and `converged`; and where the posterior may have several modes, whether u is `settled`.
    With `curvature`, the `covariance` of u and the Newton `decrement`; and where it may have several modes, its `depth`
    below the height that no mode can exceed.
    """
    per_record = [(f.z, f.cluster if f.cluster.shape == eta.shape else None) for f in factors]
    (d, eta, per_record), real = segments.in_strips(strips, solver.width, (d, eta, per_record))
    factors = [
        f._replace(z=z, cluster=f.cluster if c is None else c) for f, (z, c) in zip(factors, per_record, strict=True)
    ]
    post = Posterior(solver.family, solver.link, solver.hoist, d, eta, real, factors)
    one_mode, rough = has_one_mode(solver.family, solver.link, d), solver.rough and len(factors) == 1
    u = [jnp.zeros(f.root.shape[1:]) if f.start is None else f.start for f in factors]
    out: list[dict[str, Array]] = [{} for _ in factors]
    if solver.climb:
        if solver.search:
            u, height, done = search.highest(post, u, functools.partial(_climb, post))
        elif sum(len(f.z) for f in factors) == 1 and is_linear_gaussian(solver.family, solver.link):
            u = [u[0] + post.newton(*post.derivatives(u), real)[0]]  # one Newton step is exact
            done = jnp.isfinite(post.dot(u, u))
        else:
            u, done = _climb(post, _rough_start(post, u) if rough else u)
        out = [{"u": part, "converged": ok} for part, ok in zip(u, post.each(done), strict=True)]
        if not (one_mode or solver.search):
            quick, start = (post.in_float32(), [u[0].astype(jnp.float32)]) if rough else (post, u)
            shortfalls = quick.shortfalls(start)
            height = quick.height(start, shortfalls).astype(eta.dtype)
            for result, cleared in zip(out, search.settled(quick, start, shortfalls, hurry=rough), strict=True):
                result["settled"] = cleared
    if solver.curvature:
        for result, gradient, precision in zip(out, *post.derivatives(u)[:2], strict=True):
            result["covariance"] = matrices.inverse(precision)
            result["decrement"] = matrices.dot(gradient, matrices.times(result["covariance"], gradient))
        if solver.climb and not one_mode:
            for result, depth in zip(out, post.each(-height), strict=True):
                result["depth"] = depth
    return out
