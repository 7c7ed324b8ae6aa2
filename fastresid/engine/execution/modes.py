"""Conditional modes for a batch: solved where the user gave none, and checked where they did."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastresid.engine.binding.batch import Batch, Grouping
from fastresid.engine.binding.job import Job
from fastresid.engine.device.runtime import padded, per_record
from fastresid.engine.execution.layout import Block, Layout, units_of
from fastresid.io.values.labels import describe
from fastresid.io.values.partition import Partition
from fastresid.kernels import modes as kernel
from fastresid.kernels.families import Data
from fastresid.kernels.posterior import HOIST_LIMIT, Factor
from fastresid.memory import pooled

_FAR = 0.25  # conditional sds: supplied modes further than this from stationary are reported


class Effect(NamedTuple):
    """One factor as the solver sees it."""

    clusters: Partition
    z: Sequence[np.ndarray | None]
    root: np.ndarray  # (terms, terms, clusters)
    start: np.ndarray | None = None  # u: (terms, clusters)


def solve(
    job: Job,
    data: Data,
    eta: np.ndarray,
    effects: Sequence[Effect],
    groups: Partition,
    *,
    climb: bool = True,
    curvature: bool = False,
    extremes: tuple[float, float] | None = None,
) -> list[dict[str, np.ndarray]]:
    """What `kernels.modes.solve` gives for each factor, with clusters on the last axis. `extremes` are eta's."""
    found = _solve_blocks(job, data, eta, effects, groups, extremes, climb=climb, curvature=curvature, search=False)
    if "settled" not in found[0]:
        return found
    units = units_of([effect.clusters for effect in effects], groups)
    in_doubt = np.zeros(units.count, bool)
    for effect, result in zip(effects, found, strict=True):
        in_doubt[units.at(effect.clusters.first[result["converged"] & ~result.pop("settled")])] = True
    if not in_doubt.any():
        return found
    rows = np.flatnonzero(units.spread(in_doubt))
    doubtful, places = [], []
    for effect, result in zip(effects, found, strict=True):
        clusters, kept = effect.clusters.only(rows)
        z = per_record(lambda x: x[rows], effect.z)
        doubtful.append(Effect(clusters, z, effect.root[..., kept], result["u"][:, kept]))
        places.append(kept)
    data, eta = per_record(lambda x: x[rows], (data, eta))
    higher = _solve_blocks(job, data, eta, doubtful, units.only(rows)[0], climb=True, curvature=curvature, search=True)
    for result, kept, better in zip(found, places, higher, strict=True):
        for key, values in better.items():
            result[key][..., kept] = values
    return found


def _solve_blocks(
    job: Job,
    data: Data,
    eta: np.ndarray,
    effects: Sequence[Effect],
    groups: Partition,
    extremes: tuple[float, float] | None = None,
    *,
    climb: bool,
    curvature: bool,
    search: bool,
) -> list[dict[str, np.ndarray]]:
    def merit(k: int) -> tuple[bool, bool, int]:
        clusters = effects[k].clusters
        return clusters.n >= 4 * clusters.count, clusters.grouped, clusters.count

    ranking = sorted(range(len(effects)), key=merit, reverse=True)  # the first is cut into strips
    effects = [effects[k] for k in ranking]
    partitions = [effect.clusters for effect in effects]
    units, size = units_of(partitions, groups), job.runtime.block_for(len(eta))
    layout = Layout(partitions, units, size)
    blocks = layout.blocks()
    if size < job.runtime.block and not all(map(layout.is_usual, blocks)):  # spare a compilation for one more shape
        layout = Layout(partitions, units, job.runtime.block)
        blocks = layout.blocks()
    rough = size == job.runtime.block and job.runtime.device.platform == "cpu"  # elsewhere it would not repay compiling
    hoist = job.link.uses_exp and bool(np.abs(extremes or (eta.min(), eta.max())).max() < HOIST_LIMIT)

    def factor(block: Block, k: int, cluster: np.ndarray) -> Factor:
        effect, arranged, span, room = effects[k], layout.factors[k], block.clusters[k], block.capacities[k]
        own: Any = span if arranged.order is None else arranged.order[span]
        z = per_record(lambda x: layout.records(block, x), tuple(effect.z))
        unit = None
        if len(effects) > 1:
            units = np.arange(span.start, span.stop) if arranged.unit is None else arranged.unit[span]
            unit = padded((units - block.units.start).astype(np.int32), room, block.capacities[0] - 1)
        start = None if effect.start is None else padded(effect.start[:, own], room, 0.0)
        return Factor(cluster, z, padded(effect.root[..., own], room, 0.0), unit, start)  # type: ignore[arg-type]

    def run(block: Block) -> list[dict[str, np.ndarray]]:
        strips, clusters = layout.strips(block)
        records = per_record(lambda x: layout.records(block, x), (data, eta))
        static = (kernel.Solver(job.family, job.link, layout.width, hoist, rough, climb, search, curvature),)
        out = job.runtime.call(
            kernel.solve, static, strips, *records, [factor(block, *pair) for pair in enumerate(clusters)]
        )
        sizes = [span.stop - span.start for span in block.clusters]
        return [{key: x[..., :size].copy() for key, x in part.items()} for part, size in zip(out, sizes, strict=True)]

    results = []
    for parts, arranged in zip(zip(*job.runtime.map(run, blocks), strict=True), layout.factors, strict=True):
        back: Any = slice(None) if arranged.order is None else np.argsort(arranged.order)
        results.append({key: np.concatenate([part[key] for part in parts], axis=-1)[..., back] for key in parts[0]})
    return [results[ranking.index(k)] for k in range(len(effects))]


class Modes(NamedTuple):
    eta: np.ndarray  # the predictor at the modes
    b: list[np.ndarray]  # for each factor, (terms, clusters)
    sd: np.ndarray | None  # their conditional sds, if asked for and there is one factor


def _apply(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ijc,jc->ic", matrices, vectors)


def _supplied(batch: Batch, factor: Grouping) -> np.ndarray:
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
        return f"modes did not converge in {kernel.MAX_STEPS} steps at {cluster}: no finite mode gives a valid mean"

    if not converged.all():
        batch.fail(batch.reasons(factor.clusters.spread(~converged), words))


def conditional_modes(batch: Batch, want_sd: bool = False) -> Modes:
    job, factors = batch.job, batch.factors
    roots = [batch.cluster_roots(factor) for factor in factors]
    given = [np.array([values is not None for values in factor.supplied]) for factor in factors]
    b = [_supplied(batch, factor) for factor in factors]
    eta = batch.eta
    for z, values in (pair for factor in factors for pair in zip(factor.z, factor.supplied, strict=True)):
        eta = eta if values is None else np.add(eta, values if z is None else z * values, out=pooled(batch.n))
    supplied = any(mask.any() for mask in given)
    want_sd &= len(factors) == 1

    free = {
        k: roots[k] * ~mask[:, None, None] if mask.any() else roots[k] for k, mask in enumerate(given) if not mask.all()
    }
    found = []
    if free:
        effects = [Effect(factors[k].clusters, factors[k].z, root) for k, root in free.items()]
        found = solve(
            job,
            batch.data,
            eta,
            effects,
            batch.groups,
            curvature=want_sd and not supplied,
            extremes=None if supplied else batch.eta_range,
        )
    for (k, root), result in zip(free.items(), found, strict=True):
        report_unconverged(batch, factors[k], result["converged"])
        solved = _apply(root, result["u"])
        b[k] += solved
        eta = np.add(eta, factors[k].shift(solved), out=pooled(batch.n))

    if supplied:
        effects = []
        for factor, root, modes in zip(factors, roots, b, strict=True):
            inverse = batch.cluster_roots(factor, np.linalg.pinv(np.nan_to_num(factor.root, posinf=0, neginf=0)))
            effects.append(Effect(factor.clusters, factor.z, root, _apply(inverse, modes)))
        found = solve(
            job, batch.data, batch.eta, effects, batch.groups, climb=False, curvature=True, extremes=batch.eta_range
        )
        for factor, effect, modes, result in zip(factors, effects, b, found, strict=True):
            _doubt(batch, factor, effect, modes, result["decrement"])
    sd = np.sqrt(np.einsum("ijc,jkc,ikc->ic", roots[0], found[0]["covariance"], roots[0])) if want_sd else None
    return Modes(eta, b, sd)


def _doubt(batch: Batch, factor: Grouping, effect: Effect, modes: np.ndarray, decrement: np.ndarray) -> None:
    """Note modes that are far from stationary, or that a singular covariance rules out."""
    assert effect.start is not None
    outside = np.abs(_apply(effect.root, effect.start) - modes).max(axis=0) > 1e-3 * (1 + np.abs(modes).max(axis=0))
    far = np.flatnonzero(~(decrement <= _FAR**2) | outside)
    if len(far):
        record = int(factor.clusters.first[far[0]])
        group = batch.name(int(batch.live[batch.groups.at(np.array([record]))[0]]))
        batch.doubts.append((len(far), ", ".join(filter(None, [group, describe(factor.columns, record)]))))
