"""Fits groups by maximum likelihood: from their starts to estimates, standard errors and a verdict on each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastresid.engine.binding.batch import OK
from fastresid.engine.binding.job import Job
from fastresid.engine.likelihood import quadrature
from fastresid.engine.likelihood.laplace import Laplace
from fastresid.engine.likelihood.newton import MAX_STEPS, Climb, Outcome, Summit
from fastresid.engine.likelihood.sample import Sample
from fastresid.engine.likelihood.space import Space
from fastresid.engine.likelihood.starts import Ground, Survey
from fastresid.kernels.families.base import is_linear_gaussian
from fastresid.kernels.likelihood.clusters import Likelihood
from fastresid.kernels.links import UNIT

_ZERO, _COSTLESS = 2e-3, 1e-6  # a root's entry is 0 if it is this small along its axis, and that changes so little
_DRIFT = 0.02  # a last step this long, in a parameter or a record's predictor, has no top to end at
_LEVEL = 1e-6  # nor has one along which the records carry less information than this each
# In so few records, an sd with so large a standard error may have other summits. These starts look for them.
_FEW, _VAGUE, _OTHER_SDS, _HIGHER = 5000, 0.25, (0.02, 5.0), 1e-4
_MANY, _SLACK = 20_000, 4e-4  # records; and beyond them the decrement that may be left, for each root of their number
_LENIENT_TOP = 7  # the highest rung that a check tries: beyond it, an sd has nearly always run off
_FAR = 9.0  # a family's parameter has run off if its logarithm is this large, and its standard error too
_UNIDENTIFIED = 1e-8, 1e-5  # the information's least eigenvalue, scaled: where it is exact, and where it is measured
_REASONS = {
    Outcome.NO_START: "not converged: the likelihood is not finite at any start. Check the link",
    Outcome.STUCK: f"not converged: no maximum was found in {MAX_STEPS} steps. Simplify the model",
    Outcome.INEXACT: "inexact: the finest quadrature rules disagree. Use the method laplace",
}


class Part:
    """Some records of the groups, with what is kept between their evaluations."""

    def __init__(self, sample: Sample) -> None:
        self.sample, self.laplace = sample, Laplace(sample)


Summed = Callable[[Callable[[Part], Any]], Any]  # adds up what a function gives for each part of the records


class Task(NamedTuple):
    """What is to be fitted, and how."""

    job: Job  # its model has placeholders for the numbers
    space: Space
    start: np.ndarray | None  # vectors for each group, or one for all; NaN where nothing is given
    laplace: bool
    reml: bool = False
    # For checks. A fixed term that adds nothing to the others is held at 0, and does not fail its group. And a large
    # group may end a small share of a standard error from its maximum, since the checks allow for that.
    lenient: bool = False


class Fitted(NamedTuple):
    """With a row for each group."""

    status: np.ndarray
    loglik: np.ndarray
    singular: np.ndarray
    estimates: np.ndarray  # as `Space.reported` gives them
    std_errors: np.ndarray  # NaN on a boundary

    @staticmethod
    def none(status: np.ndarray, size: int) -> "Fitted":
        count = len(status)
        return Fitted(status.copy(), np.full(count, np.nan), np.zeros(count, bool), *np.full((2, count, size), np.nan))


def _climb(task: Task, summed: Summed, ground: Ground) -> Climb:
    space, job = task.space, task.job
    pinned = np.pad(ground.redundant & task.lenient, ((0, 0), (0, space.size - space.p)))

    def evaluate(theta: np.ndarray, rungs: np.ndarray) -> Likelihood:
        values = space.values(theta)
        if task.laplace:
            found = summed(
                lambda part: part.laplace.by_group(values, space.free, rungs >= 0, reml=task.reml)
            ).restricted()
        else:
            found = summed(lambda part: quadrature.by_group(part.sample, values, space.free, rungs))
        value, score, information = space.chained(theta, found)
        if pinned.any():  # a spring, which costs nothing, as the other terms can take its place
            value, score = value - (pinned * theta * theta).sum(axis=1) / 2, score - pinned * theta
            information = None if information is None else information + pinned[:, None] * np.eye(space.size)
        return Likelihood(value, score, information)

    terms = sum(len(effect.terms) for effect in job.model.random)
    exact = not terms or is_linear_gaussian(job.family, job.link)
    top = None if task.laplace else MAX_STEPS if exact else quadrature.top_rung(terms)
    if task.lenient and top and not exact:
        top = _LENIENT_TOP
    return Climb(evaluate, ground.axes, ground.limits(), top)


def _replace(summit: Summit, other: Summit, groups: np.ndarray) -> None:
    for old, new in zip(summit, other, strict=True):
        old[groups] = new[groups]


def _summit(task: Task, climb: Climb, ground: Ground, wanted: np.ndarray) -> Summit:
    """A group that fails from one start tries the next. One whose variances are vague looks for a higher summit."""
    starts = [ground.start(), ground.start(flat=True, sd=0.3)]
    first, *others = starts if task.start is None else [ground.start_at(task.start), *starts]
    slack = np.sqrt(ground.records) * _SLACK * (ground.records > _MANY) * (task.lenient and not task.laplace)
    summit = climb.run(first, wanted, slack)
    for start in others:
        if (again := wanted & np.isin(summit.outcome, (Outcome.NO_START, Outcome.STUCK))).any():
            _replace(summit, other := climb.run(start, again), again & (other.outcome != Outcome.NO_START))
    places = slice(task.space.p, task.space.own.start)
    curvatures, vectors = np.linalg.eigh(np.nan_to_num(summit.information))
    variances = (vectors[:, places] ** 2 / np.abs(curvatures)[:, None]).sum(axis=2)
    vague = (summit.outcome == Outcome.CONVERGED) & (ground.records < _FEW) & ~(variances < _VAGUE**2).all(axis=1)
    for sd in _OTHER_SDS if vague.any() else ():
        start = ground.start(sd=sd)
        if task.job.family.means == UNIT:  # a wide effect flattens the curve that a rough predictor follows
            start[:, : task.space.p] *= np.hypot(1, sd / 2)
        other = climb.run(start, vague)
        inside = (other.outcome == Outcome.CONVERGED) & ~other.held[:, places].any(axis=1)
        _replace(summit, other, vague & inside & (other.value > summit.value + _HIGHER))
    return summit


def _separations(task: Task, ground: Ground, summit: Summit) -> dict[int, str]:
    """The groups whose likelihood only levels off, as a coefficient or an sd grows without limit."""
    space, reasons, (low, high) = task.space, dict[int, str](), ground.limits()
    for root in space.roots:
        boundless = ((summit.theta <= low) | (summit.theta >= high))[:, root.places].any(axis=1)
        words = (
            f"separation: the sd of {root.effect.cluster!r} grows without limit, as its clusters are all but uniform"
        )
        reasons |= dict.fromkeys(np.flatnonzero(boundless).tolist(), words)
    if task.job.link.bends and space.p:
        # The step is a root mean square over all records, and may move just one of them.
        own = summit.step[:, : space.p]
        drifts = np.linalg.norm(own, axis=1) * np.sqrt(ground.records) > _DRIFT
        curvature = np.einsum("gi,gij,gj->g", own, summit.information[:, : space.p, : space.p], own)
        level = np.abs(curvature) < _LEVEL * (own * own).sum(axis=1) * ground.records
        moves = np.abs(np.einsum("gij,gj->gi", ground.axes[:, : space.p, : space.p], own))
        for group in np.flatnonzero(drifts & level).tolist():
            term = task.job.model.terms[int(np.argmax(moves[group] * ground.sizes[group]))]
            reasons.setdefault(
                group, f"separation: the coefficient of {term!r} grows without limit. Drop a term, or merge levels"
            )
    return reasons


def _on_boundary(space: Space, ground: Ground, summit: Summit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The vectors with exact zeros; the axes that stay put there; and the parameters that have no standard error."""
    along = np.linalg.solve(ground.axes, np.nan_to_num(summit.theta)[:, :, None])[:, :, 0]
    zero = (np.abs(along) < _ZERO) & (along**2 * np.abs(summit.information.diagonal(0, 1, 2)) < _COSTLESS)
    fixed, theta = np.zeros(along.shape, bool), summit.theta.copy()
    lost = (np.abs(theta) > _FAR) & (summit.information.diagonal(0, 1, 2) < 1 / _FAR**2)
    fixed[:, space.own] = (summit.held | (np.abs(summit.step) > _DRIFT) | lost)[:, space.own]
    lacking = fixed.copy()
    for root in space.roots:
        vanished = zero[:, root.places[root.rows == root.columns]]
        fixed[:, root.places], singular = vanished[:, root.columns], vanished.any(axis=1, keepdims=True)
        lacking[:, root.places] = singular if root.effect.correlation else vanished
        own = np.where(singular & zero[:, root.places], 0.0, along[:, root.places])
        snapped = np.einsum("gij,gj->gi", ground.axes[:, root.places[:, None], root.places], own)
        theta[:, root.places] = np.where(singular, snapped, theta[:, root.places])
    return theta, fixed, lacking


def _std_errors(task: Task, ground: Ground, theta: np.ndarray, information: np.ndarray, fixed: np.ndarray) -> Any:
    """By the delta method; and whether each group's parameters are identified."""
    space, identity = task.space, np.eye(task.space.size)
    apart = fixed[:, None] | fixed[:, :, None]
    if is_linear_gaussian(task.job.family, task.job.link):  # its coefficients and variances are orthogonal on average
        apart |= np.not_equal.outer(*[np.arange(space.size) < space.p] * 2)
    information = np.where(apart, identity, np.nan_to_num(information))
    scales = np.sqrt(np.maximum(np.abs(information.diagonal(0, 1, 2)), _COSTLESS))
    curvatures, vectors = np.linalg.eigh(information / (scales[:, None] * scales[:, :, None]))
    spread = ground.axes @ (vectors * (~fixed / scales)[:, :, None] / np.sqrt(curvatures)[:, None])
    slopes = np.tile(identity, (len(theta), 1, 1))
    for k in range(space.p, space.size):  # a complex step gives a derivative to full precision
        slopes[:, :, k] = np.nan_to_num(space.reported(theta + 1e-100j * identity[k]).imag * 1e100)
    return np.linalg.norm(slopes @ spread, axis=2), (curvatures > _UNIDENTIFIED[task.laplace]).all(axis=1)


def maximise(task: Task, summed: Summed, status: np.ndarray) -> Fitted:
    """The groups whose status is OK."""
    space, status = task.space, status.copy()
    ground = Ground(task.job, space, summed(lambda part: Survey.of(part.sample, len(status))))

    def fail(reasons: dict[int, str]) -> None:
        for group, reason in reasons.items():
            status[group] = reason if status[group] == OK else status[group]

    dependent = "rank deficient: the term {!r} is 0, or a combination of others, or nearly so. Drop it, or centre it"
    terms = ground.dependent_effects | ({} if task.lenient else ground.dependent)
    fail({group: dependent.format(term) for group, term in terms.items()})
    if not (status == OK).any():
        return Fitted.none(status, space.size)
    summit = _summit(task, _climb(task, summed, ground), ground, status == OK)
    fail(_separations(task, ground, summit))
    perfect = np.flatnonzero(ground.perfect & (summit.outcome != Outcome.CONVERGED)).tolist()
    fail(dict.fromkeys(perfect, "not converged: the fixed terms give the outcome exactly, so no variance is left"))
    fail({group: _REASONS[own] for group, own in enumerate(summit.outcome.tolist()) if own in _REASONS})
    theta, fixed, lacking = _on_boundary(space, ground, summit)
    std_errors, identified = _std_errors(task, ground, theta, summit.information, fixed)
    words = "not identified: these records cannot tell some parameters apart. Drop a random effect or a term"
    fail(dict.fromkeys(np.flatnonzero(~identified).tolist(), words))
    ok = status == OK
    estimates, std_errors = (
        np.where(ok[:, None], space.reported(theta), np.nan),
        np.where(ok[:, None] & ~lacking, std_errors, np.nan),
    )
    return Fitted(status, np.where(ok, summit.value, np.nan), ok & fixed.any(axis=1), estimates, std_errors)
