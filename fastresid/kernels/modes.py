"""Conditional modes of random effects, by safeguarded Newton steps.

Each unit of clusters has its own step length and stops on its own, so its result does not depend on its neighbours.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fastresid.kernels import search
from fastresid.kernels.families.base import has_one_mode, is_linear_gaussian
from fastresid.kernels.numerics import matrices
from fastresid.kernels.numerics.elementary import exp, log1p
from fastresid.kernels.posterior import CanonicalPosterior, Effects, Posterior, near_main_peaks

MAX_STEPS = 300
_TOLERANCE = 1e-10  # squared length of a last Newton step in posterior sds; taking it leaves an error near 1e-10
_ROUGH_STEPS, _ROUGH_TOLERANCE = 24, 1e-5  # in float32; the squared length is in prior sds
_WIDEST_ROUGH = 10.0  # under a larger sd, float32 may stop far from the mode
_SWING = 0.5  # a step is refused if the slope at its end is this share of the first, in the other direction
_LEAPS = 2  # after so many, each further one shortens all later steps
_CRAWL = 0.9  # Newton's steps are not shrinking if the next is this share of the last
_ROUNDING_SLOPE, _ROUNDING_SWING = 1e-5, 1e-3  # so short a step can overshoot only through rounding


class _Climb(NamedTuple):
    """But for the first, each field has a value for each cluster or unit."""

    steps: Array
    u: Effects
    direction: Effects  # Newton's, from u
    slope: Array  # of the log posterior along it
    length: Array  # the multiple of it to try next
    done: Array
    leaps: Any  # that have passed over a hill and left a long way back; None if the posterior is concave


def _next_length(post: Posterior, state: _Climb, fresh: Effects, rise: Array) -> Array:
    """Twice the last where steps crawl, as on an exponential tail; and at first no further than two prior sds."""
    before, ones = post.dot(state.direction, state.direction), [jnp.ones_like(part) for part in fresh]
    last = jnp.where(state.steps == 0, post.dot(ones, ones), state.length * state.length * before)
    reach = 2 * jnp.sqrt(last / post.dot(fresh, fresh))
    if state.leaps is not None:  # between heavy tails, steps could leap to and fro for ever
        longest = jnp.sqrt(post.dot(ones, ones) / post.dot(fresh, fresh)) * exp((_LEAPS - state.leaps) / 2)
        reach = jnp.where(state.leaps > _LEAPS, jnp.minimum(reach, longest), reach)
    length = jnp.where(post.dot(fresh, state.direction) > _CRAWL * before, 2 * jnp.maximum(state.length, 1.0), 1.0)
    if post.exp_eta is not None and post.family.discrete and post.link.name == "log":
        # Newton overshoots a count from below, by just what turns log(1 + x) into x.
        length = jnp.where(rise > 1e-8, log1p(rise) / rise, length)
    return jnp.minimum(length, reach)


def _step(post: Posterior, state: _Climb, *, rough: bool) -> _Climb:
    """A step is judged by the slope at its end, which needs no logarithm. One that is refused is quartered."""
    trial = post.move(state.u, state.length, state.direction)
    gradient, precision, information = post.derivatives(trial)
    ahead = post.dot(gradient, state.direction)
    accepted = ~state.done & (ahead >= -_SWING * state.slope)
    fresh = post.newton(gradient, precision, information, accepted)
    decrement = post.dot(gradient, fresh)
    accepted &= jnp.isfinite(decrement)

    near = post.dot(fresh, fresh) < _ROUGH_TOLERANCE if rough else jnp.abs(decrement) < _TOLERANCE
    rise = jnp.abs(post.factors[0].root[0, 0]) * fresh[0][0]  # in the predictor, if that is hoisted
    if post.exp_eta is not None and not rough:  # a step's error is its length times its rise
        near |= jnp.abs(decrement) * rise * rise < _TOLERANCE**2
    tiny = (state.slope > 0) & (state.slope < _ROUNDING_SLOPE) & (ahead > -_ROUNDING_SWING) & (state.length <= 1)
    converged, at_rounding = accepted & near, ~state.done & ~accepted & tiny

    forwards = jnp.where(converged, 1.0, _next_length(post, state, fresh, rise))
    length = jnp.where(accepted, forwards, jnp.where(at_rounding, 0.0, state.length / 4))
    return _Climb(
        steps=state.steps + 1,
        u=post.choose(accepted, trial, state.u),
        direction=post.choose(accepted, fresh, state.direction),
        slope=jnp.where(accepted, decrement, state.slope),
        length=jnp.where(state.done, state.length, length),
        done=state.done | converged | at_rounding,
        leaps=None if state.leaps is None else state.leaps + (accepted & (ahead < 0) & (decrement > 1)),
    )


def _climb(post: Posterior, u: Effects, *, give_up: Any = False, rough: bool = False) -> tuple[Effects, Array]:
    """The nearest modes, and which units converged."""
    zero, most = jnp.zeros(post.units, u[0].dtype), _ROUGH_STEPS if rough else MAX_STEPS
    done, leaps = jnp.full(post.units, give_up), None if has_one_mode(post.family, post.link) else zero
    start = _Climb(jnp.int32(0), u, [jnp.zeros_like(part) for part in u], zero, zero, done, leaps)
    end = lax.while_loop(
        lambda state: (state.steps < most) & ~jnp.all(state.done), functools.partial(_step, post, rough=rough), start
    )
    return post.move(end.u, jnp.where(end.done, end.length, 0.0), end.direction), end.done


def _rough_start(post: Posterior, u: Effects, give_up: Array) -> Effects:
    """The climb in float32, where a step costs a third as much. One step in float64 then usually finishes it."""
    (found,), done = _climb(post.in_float32(), [u[0].astype(jnp.float32)], give_up=give_up, rough=True)
    narrow = jnp.abs(post.factors[0].root).max(axis=(0, 1)) < _WIDEST_ROUGH
    return [jnp.where(done & narrow, found.astype(jnp.float64), u[0])]


class Solver(NamedTuple):
    """What is to be done about a block's modes."""

    task: Literal["climb", "search", "stay"]  # find a mode; look for one higher than the start; or take the start
    curvature: bool = False  # also give the posterior's shape there
    rough: bool = False  # start in float32
    sds: bool = False  # also give the effects' conditional sds


class Found(NamedTuple):
    """For one factor, with its clusters on the last axis. A field is None where it does not apply."""

    u: Any
    converged: Any = None
    settled: Any = None  # of a posterior that may have several modes: whether u is sure to be the highest
    covariance: Any = None  # of u, unless the effect is long
    decrement: Any = None  # the squared distance to the mode in posterior sds, as Newton's step sees it
    depth: Any = None  # of a posterior that may have several modes: how far it lies below what none can exceed
    sd: Any = None  # of the effects


def _nearest(solver: Solver, post: Posterior, u: Effects, give_up: Array) -> tuple[Effects, Array]:
    if len(u) == len(u[0]) == 1 and is_linear_gaussian(post.family, post.link):  # one Newton step is exact
        u = [u[0] + post.newton(*post.derivatives(u), post.real)[0]]
        return u, jnp.isfinite(post.dot(u, u))
    u = near_main_peaks(post, u)
    if isinstance(post, CanonicalPosterior):
        u = post.guess()
    elif solver.rough:
        u = _rough_start(post, u, give_up)
    return _climb(post, u, give_up=give_up)


def solve(solver: Solver, post: Posterior, *, give_up: Array) -> list[Found]:
    """`give_up` spares the steps on a block whose values are unsound."""
    u = [jnp.zeros((len(f.z), f.places)) if f.start is None else f.start for f in post.factors]
    nothing: list[Any] = [None] * len(u)
    converged, settled, height = nothing, nothing, None
    if solver.task == "search":
        u, height, done = search.highest(post, u, functools.partial(_climb, post))
        converged = post.each(done)
    elif solver.task == "climb":
        u, done = _nearest(solver, post, u, give_up)
        converged = post.each(done)
        if not has_one_mode(post.family, post.link):
            quick, start = (post.in_float32(), [u[0].astype(jnp.float32)]) if solver.rough else (post, u)
            shortfalls = quick.shortfalls(start)
            height = quick.height(start, shortfalls).astype(u[0].dtype)
            settled = search.settled(quick, start, shortfalls, hurry=solver.rough)
    found = [Found(*fields) for fields in zip(u, converged, settled, strict=True)]
    if not (solver.curvature or solver.sds):
        return found
    gradients, precisions, _ = post.derivatives(u)
    for k, depth in enumerate(nothing if height is None else post.each(-height)):
        f, covariance = post.factors[k], matrices.inverse(precisions[k])
        if solver.sds:
            found[k] = found[k]._replace(sd=jnp.sqrt((matrices.product(f.root, covariance) * f.root).sum(axis=1)))
        if solver.curvature:
            decrement = matrices.dot(gradients[k], matrices.times(covariance, gradients[k]))
            found[k] = found[k]._replace(covariance=None if f.is_long else covariance, decrement=decrement, depth=depth)
    return found
