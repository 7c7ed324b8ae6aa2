"""Maximises many groups' likelihoods side by side, by Newton steps within a trust region for each.

A group climbs on a rough likelihood first. Near its top it moves up a rung, to a finer quadrature rule or a fresh
measure of the information, and it is done once such a move changes nothing.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastresid.kernels.likelihood.clusters import Likelihood

MAX_STEPS = 200
# Decrements: squared distances to the top, in standard errors.
_NEAR, _NEAR_IF_MEASURED, _DONE, _FLAT = 1e-2, 1e-7, 1e-6, 1e-9
_SHORT, _TINY = 0.1, 1e-3  # steps, along the axes
_FIRST_RADIUS, _LEAST_RADIUS, _PROBE = 1.5, 1e-9, 0.1
_AGREEMENT = 3e-5  # between the log-likelihoods of two rungs
_NUDGE = 1e-6  # along an axis, to measure the information

# From each group's vector and rung. A negative rung leaves the group out. The information may be None.
Evaluate = Callable[[np.ndarray, np.ndarray], Likelihood]


class Outcome(enum.IntEnum):
    CLIMBING = 0
    CONVERGED = 1
    NO_START = 2  # the likelihood is not finite there
    STUCK = 3
    INEXACT = 4  # the finest rules disagree


class Summit(NamedTuple):
    """With a row for each group. The last three are along the axes."""

    outcome: np.ndarray
    theta: np.ndarray
    value: np.ndarray
    information: np.ndarray
    step: np.ndarray  # the last: a long one runs along a likelihood that levels off
    held: np.ndarray  # at a limit


class _Plan(NamedTuple):
    step: np.ndarray
    gain: np.ndarray  # that the quadratic promises
    decrement: np.ndarray
    held: np.ndarray


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("gij,gj->gi", matrices, vectors)


def _plan(score: np.ndarray, information: np.ndarray, radius: np.ndarray, held: np.ndarray) -> _Plan:
    """Curvatures are taken as positive, so each step climbs. At a saddle, it probes the direction that bends up."""
    score, identity = np.where(held, 0.0, score), np.eye(score.shape[1])
    curvatures, vectors = np.linalg.eigh(np.where(held[:, None] | held[:, :, None], identity, information))
    slopes, sizes = _times(vectors.transpose(0, 2, 1), score), np.maximum(np.abs(curvatures), 1e-11)
    decrement, damping = (slopes * slopes / sizes).sum(axis=1), np.zeros((len(score), 1))
    for _ in range(20):  # Newton's method for the damping that brings the step within the radius
        step = slopes / (sizes + damping)
        length = np.linalg.norm(step, axis=1)
        if not (outside := length > 1.05 * radius).any():
            break
        change = (length / radius - 1) * length**2 / (step * step / (sizes + damping)).sum(axis=1)
        damping[outside, 0] += change[outside]
    probe = np.where((curvatures[:, 0] < 0) & (decrement < _NEAR), np.minimum(radius, _PROBE), 0.0)
    probe[-curvatures[:, 0] * probe**2 < 100 * _FLAT] = 0.0
    step[:, 0] += np.copysign(probe, slopes[:, 0])
    gain = (step * (slopes - curvatures * step / 2)).sum(axis=1)
    return _Plan(_times(vectors, step), gain, np.where(probe > 0, np.inf, decrement), held)


def _secant(information: np.ndarray, step: np.ndarray, fall: np.ndarray) -> np.ndarray:
    """The BFGS update, damped as Powell does, from the score's `fall` over a step."""
    curvatures, vectors = np.linalg.eigh(information)
    information = (vectors * np.abs(curvatures)[:, None]) @ vectors.transpose(0, 2, 1)
    expected = _times(information, step)
    bend, found = ((step * x).sum(axis=1, keepdims=True) for x in (expected, fall))
    fall = np.where(found < 0.2 * bend, expected + 0.8 * bend / (bend - found) * (fall - expected), fall)
    gained = fall[:, None] * (fall / (step * fall).sum(axis=1, keepdims=True))[:, :, None]
    change = gained - expected[:, None] * (expected / bend)[:, :, None]
    return information + np.where(np.isfinite(change).all(axis=(1, 2), keepdims=True), change, 0.0)


class Climb:
    """`top` is the highest rung; or None if the likelihood comes without its information, which is then measured."""

    def __init__(
        self, evaluate: Evaluate, axes: np.ndarray, limits: tuple[np.ndarray, np.ndarray], top: int | None
    ) -> None:
        self._evaluate, self._axes, self._limits, self._top = evaluate, axes, limits, top

    def _at(self, theta: np.ndarray, rungs: np.ndarray, measured: np.ndarray) -> tuple[Likelihood, np.ndarray]:
        """Along the axes, and whether it is finite. If it lacks the information, `measured` groups get theirs."""
        back = self._axes.transpose(0, 2, 1)
        value, score, information = self._evaluate(theta, rungs)
        sound = np.isfinite(value) & np.isfinite(score).all(axis=1)
        if information is not None:
            information = back @ information @ self._axes
        else:
            information, own = np.zeros_like(back), np.where(measured & sound, rungs, -1)
            for k in range(theta.shape[1]) if (own >= 0).any() else ():
                moved = self._evaluate(theta + _NUDGE * self._axes[:, :, k], own).score
                information[own >= 0, k] = _times(back, score - moved)[own >= 0] / _NUDGE
        information = (information + information.transpose(0, 2, 1)) / 2
        return Likelihood(value, _times(back, score), information), sound & np.isfinite(information).all(axis=(1, 2))

    def run(self, theta: np.ndarray, wanted: np.ndarray, slack: Any = 0.0) -> Summit:
        """A group with `slack` rises a rung at each short step, and ends once a rung leaves only that decrement."""
        (count, size), (low, high), theta = theta.shape, self._limits, theta.copy()
        rungs, refusals, radius = np.zeros(count, int), np.zeros(count, int), np.full(count, _FIRST_RADIUS)
        here, sound = self._at(theta, np.where(wanted, 0, -1), wanted)
        outcome = np.where(wanted & sound, Outcome.CLIMBING, Outcome.NO_START)
        confirmed, risen = np.zeros((2, count), bool)
        plan = _Plan(np.zeros((count, size)), np.zeros(count), np.zeros(count), np.zeros((count, size), bool))
        for _ in range(MAX_STEPS):
            going = outcome == Outcome.CLIMBING
            held = ((theta <= low) & (here.score < 0)) | ((theta >= high) & (here.score > 0))
            for whole, part in zip(plan, _plan(*(x[going] for x in (*here[1:], radius, held))), strict=True):
                whole[going] = part
            longest, flat = np.abs(plan.step).max(axis=1, initial=0), plan.decrement < _FLAT
            near = flat | (
                (plan.decrement < (_NEAR if self._top is not None else _NEAR_IF_MEASURED)) & (longest < _SHORT)
            )
            at_top = rungs >= (np.inf if self._top is None else self._top)
            outcome[going & (radius < _LEAST_RADIUS)] = Outcome.STUCK
            outcome[going & near & at_top & ~confirmed] = Outcome.INEXACT
            outcome[going & confirmed & (flat | ((plan.decrement < _DONE) & (longest < _TINY)))] = Outcome.CONVERGED
            outcome[going & risen & (plan.decrement < slack) & (longest < 10 * _TINY)] = Outcome.CONVERGED
            if not (going := outcome == Outcome.CLIMBING).any():
                break
            # Steps that fail again and again may only show that the rung is too rough.
            stalled = going & ~at_top & (refusals >= np.where(plan.decrement < 1, 1, 3))
            rising = going & ~at_top & (near | stalled | ((slack > 0) & (longest < _SHORT / 2)))
            trial = np.clip(theta + _times(self._axes, plan.step * (going & ~stalled)[:, None]), low, high)
            there, sound = self._at(trial, np.where(going, rungs + rising, -1), rising)
            rise, noise = there.value - here.value, 1e-9 + 1e-13 * np.abs(here.value)
            accepted = going & sound & (rising | (rise > 1e-3 * plan.gain - noise))
            agreed = np.abs(rise - plan.gain) < _AGREEMENT + 1e-10 * np.abs(here.value)
            confirmed = np.where(going, accepted & np.where(rising, agreed & ~stalled, confirmed & at_top), confirmed)
            if self._top is None and (updated := accepted & ~rising).any():
                moves = (x[updated] for x in (here.information, plan.step, here.score - there.score))
                there.information[updated] = _secant(*moves)
            length = np.linalg.norm(plan.step, axis=1)
            grown = np.where((rise > 0.6 * plan.gain) & ~rising, np.maximum(radius, 2 * length), radius)
            radius = np.where(going & ~accepted, np.minimum(radius, length) / 4, grown)
            refusals, risen = np.where(accepted, 0, refusals + 1), accepted & rising
            rungs = rungs + risen
            for old, new in zip((theta, *here), (trial, *there), strict=True):
                old[accepted] = new[accepted]
        outcome[outcome == Outcome.CLIMBING] = Outcome.STUCK
        last = np.abs(plan.step).max(axis=1, initial=0) < _SHORT
        theta = np.clip(theta + _times(self._axes, plan.step * last[:, None]), low, high)
        return Summit(outcome, theta, here.value + plan.gain * last, here.information, plan.step, plan.held)
