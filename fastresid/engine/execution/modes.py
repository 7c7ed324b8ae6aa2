"""Conditional modes for a batch: solved where the user gave none, and checked where they did."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from fastresid.engine.binding.batch import Batch, Grouping
from fastresid.engine.device.runtime import per_record
from fastresid.engine.execution.blocks import Effect, Finisher, Load, solve
from fastresid.engine.execution.layout import units_of
from fastresid.io.values.labels import describe
from fastresid.io.values.partition import Partition
from fastresid.kernels.families.base import has_one_mode
from fastresid.kernels.modes import MAX_STEPS, Found, Solver
from fastresid.kernels.posterior import EFFECT_LIMIT
from fastresid.memory import pooled
from fastresid.model.covariance import Roots

_SAME = 1e-7  # prior sds: a search that moves a mode less has found it again
_FAR = 0.25  # conditional sds: supplied modes further than this from stationary are reported


def highest_modes(
    load: Load,
    effects: Sequence[Effect],
    groups: Partition,
    last: Finisher | None = None,
    *,
    curvature: bool = False,
    sds: bool = False,
) -> tuple[list[Found], bool]:
    """As `blocks.solve`. Where there may be several modes, the units that are left in doubt are searched."""
    found, finished = solve(load, effects, groups, Solver("climb", curvature, sds=sds), last)
    if has_one_mode(load.job.family, load.job.link):
        return found, finished
    units = units_of([effect.clusters for effect in effects], groups)
    in_doubt = np.zeros(units.count, bool)
    for effect, own in zip(effects, found, strict=True):
        in_doubt[units.at(effect.clusters.first[own.converged & ~own.settled])] = True
    if not in_doubt.any():
        return found, finished
    rows, doubtful, places = np.flatnonzero(units.spread(in_doubt)), [], []
    for effect, own in zip(effects, found, strict=True):
        clusters, kept = effect.clusters.only(rows)
        doubtful.append(
            Effect(clusters, per_record(lambda x: x[rows], effect.z), effect.root.only(kept), own.u[:, kept])
        )
        places.append(kept)
    load = load._replace(records=per_record(lambda x: x[rows], load.records))
    higher, _ = solve(load, doubtful, units.only(rows)[0], Solver("search", curvature, sds=sds))
    if all(np.abs(own.u - old.start).max() < _SAME for own, old in zip(higher, doubtful, strict=True)):
        return found, finished
    found = jax.tree.map(np.array, found)  # the device's own arrays are read-only
    for own, kept, better in zip(found, places, higher, strict=True):
        for old, new in zip(own, better, strict=True):
            if new is not None:
                old[..., kept] = new
    return found, False


@dataclasses.dataclass
class Modes:
    batch: Batch
    b: list[np.ndarray]  # for each factor, (terms, clusters)
    sd: np.ndarray | None  # their conditional sds, if asked for and there is one factor
    finished: bool  # whether the last stage was run in the same trip

    @functools.cached_property
    def eta(self) -> np.ndarray:
        """The predictor at the modes."""
        return _shifted(self.batch, self.b)


def _shifted(batch: Batch, b: list[np.ndarray]) -> np.ndarray:
    eta = batch.eta
    for factor, modes in zip(batch.factors, b, strict=True):
        eta = np.add(eta, factor.shift(modes), out=pooled(batch.n))
    return eta


def supplied_modes(batch: Batch, factor: Grouping) -> np.ndarray:
    """The user's modes by cluster, and zero for terms that have none."""
    b = np.zeros((len(factor.z), factor.clusters.count))
    for k, values in enumerate(factor.supplied):
        if values is None:
            continue
        b[k] = values[factor.clusters.first]
        if not (same := factor.clusters.constant(values)).all():

            def words(record: int, values: np.ndarray = values, term: str = factor.terms[k]) -> str:
                return (
                    f"Modes must be constant within a cluster: the mode of {term} is {values[record]:g} in "
                    f"{batch.locate(record)}, but differs earlier in that cluster of {factor.name!r}."
                )

            batch.reject(~same, words)
    return b


def report_unconverged(batch: Batch, factor: Grouping, converged: np.ndarray) -> None:
    def words(record: int) -> str:
        cluster = describe(factor.columns, record)
        return f"modes did not converge in {MAX_STEPS} steps at {cluster}: no finite mode gives a valid mean"

    if not converged.all():
        batch.fail(batch.reasons(factor.clusters.spread(~converged), words))


def _solved(
    batch: Batch, load: Load, roots: dict[int, Roots], last: Finisher | None, *, sds: bool
) -> tuple[list[np.ndarray], list[Found], bool]:
    """The effects of the factors that have these roots, and what `highest_modes` gives."""
    effects = [Effect(batch.factors[k].clusters, batch.factors[k].z, root) for k, root in roots.items()]
    found, finished = highest_modes(load, effects, batch.groups, last, sds=sds)
    for k, own in zip(roots, found, strict=True):
        report_unconverged(batch, batch.factors[k], own.converged)
    return [root.times(own.u) for root, own in zip(roots.values(), found, strict=True)], found, finished


def _as_supplied(
    batch: Batch, load: Load, last: Finisher | None, *, sds: bool
) -> tuple[list[np.ndarray], list[Found], bool]:
    """As `_solved`, where the user gave some modes. Any others are solved with those held, and all are then checked."""
    b, free = [supplied_modes(batch, factor) for factor in batch.factors], {}
    load = load._replace(hoist=load.hoist and all(np.abs(modes).max() < EFFECT_LIMIT for modes in b))
    for k, factor in enumerate(batch.factors):
        if (is_free := np.array([values is None for values in factor.supplied])).any():
            free[k] = batch.cluster_roots(factor, factor.root * is_free[:, None])
    if free:
        held = Load(batch.job, load.records._replace(eta=_shifted(batch, b)), hoist=False, limits=load.limits)
        for k, solved in zip(free, _solved(batch, held, free, None, sds=False)[0], strict=True):
            b[k] += solved
    effects = []
    for factor, modes in zip(batch.factors, b, strict=True):
        inverse = batch.cluster_roots(factor, np.linalg.pinv(np.nan_to_num(factor.root, posinf=0, neginf=0)))
        effects.append(Effect(factor.clusters, factor.z, batch.cluster_roots(factor), inverse.times(modes), modes))
    found, finished = solve(load, effects, batch.groups, Solver("stay", curvature=True, sds=sds), last)
    for factor, effect, own in zip(batch.factors, effects, found, strict=True):
        _doubt(batch, factor, effect, own.decrement)
    return b, found, finished


def conditional_modes(batch: Batch, load: Load, last: Finisher | None = None, *, want_sd: bool = False) -> Modes:
    """The last stage, if any, shares the trip where it can."""
    if not batch.factors:
        return Modes(batch, [], None, finished=False)
    roots, want_sd = [batch.cluster_roots(factor) for factor in batch.factors], want_sd and len(batch.factors) == 1
    if any(values is not None for factor in batch.factors for values in factor.supplied):
        b, found, finished = _as_supplied(batch, load, last, sds=want_sd)
    else:
        b, found, finished = _solved(batch, load, dict(enumerate(roots)), last, sds=want_sd)
    return Modes(batch, b, found[0].sd, finished)


def _doubt(batch: Batch, factor: Grouping, effect: Effect, decrement: np.ndarray) -> None:
    """Note modes that are far from stationary, or that a singular covariance rules out."""
    assert effect.start is not None and effect.given is not None
    modes = effect.given
    outside = np.abs(effect.root.times(effect.start) - modes).max(axis=0) > 1e-3 * (1 + np.abs(modes).max(axis=0))
    far = np.flatnonzero(~(decrement <= _FAR**2) | outside)
    if len(far):
        record = int(factor.clusters.first[far[0]])
        group = batch.name(int(batch.live[batch.groups.at(np.array([record]))[0]]))
        batch.doubts.append((len(far), ", ".join(filter(None, [group, describe(factor.columns, record)]))))
