"""The likelihood of a model with one short random effect or none, by `kernels.likelihood.clusters`."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from fastresid.engine.binding.job import Job
from fastresid.engine.device.runtime import CPU_BLOCK
from fastresid.engine.execution.blocks import Sums, finish, solve
from fastresid.engine.execution.layout import WIDTH, Block, Layout
from fastresid.engine.execution.modes import highest_modes
from fastresid.engine.likelihood import rules
from fastresid.engine.likelihood.sample import Sample, Values
from fastresid.io.values.partition import Partition
from fastresid.kernels.block import Stage
from fastresid.kernels.families.base import has_one_mode, is_linear_gaussian
from fastresid.kernels.likelihood.clusters import Free, Inputs, Likelihood, cluster_likelihoods
from fastresid.kernels.modes import Solver
from fastresid.kernels.scene import Finished

_TILE = CPU_BLOCK // 32  # a node's many arrays must stay in cache
_FEW_PARAMETERS = 16  # with more, each cluster's matrices decide the size of a block
_NEGLIGIBLE = 20.0  # a mode this far below the highest, in logarithms, holds no mass
_SETTLED = 1e-7  # a cluster's log-likelihood is known once a finer rule moves it less
_ALL_WIDE = 4  # a posterior that needs this rung may have a kink, which the wide rules close in on faster
_EXACT = 3  # nodes on each axis that integrate a linear Gaussian model's likelihood, score and information exactly


def _size(sample: Sample, free: Free | None) -> int:
    return len(sample.x) + len(free.entries) + len(free.keys) if free else 0


def usual_sizes(job: Job, *, small: bool = False) -> tuple[int, int]:
    """Of a block and of a tile, for a stage that walks over nodes."""
    if job.runtime.device.platform != "cpu":
        return 16 * _TILE, 16 * _TILE
    return _TILE if small else 8 * _TILE, _TILE


class _Summed(Sums):
    """Adds the clusters' likelihoods up by row, given the row of each of `parts`."""

    def __init__(self, sample: Sample, free: Free | None, rule: rules.Rule, parts: Partition, rows: np.ndarray) -> None:
        stage = Stage(cluster_likelihoods, (free, bool(sample.whole)))
        super().__init__(stage, Inputs(tuple(sample.x), rule), parts)
        self._rows, size = rows, _size(sample, free)
        if size > _FEW_PARAMETERS:
            largest = int(self.clusters.sizes.max() if not sample.factors else parts.sizes.max())
            tile = block = 1 << max(2 * _TILE * _FEW_PARAMETERS**2 // size**2, 64, largest + WIDTH).bit_length()
        else:
            block, tile = usual_sizes(sample.job, small=sample.n < _TILE // 2 and not sample.job.by)
        self.sizes = block, tile, sample.whole

    def collect(self, layout: Layout | None, block: Block, finished: Finished) -> None:
        assert layout is not None
        rows = self._rows[self.parts.at(layout.heads[block.spans.clusters[0]])]
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        sums = jax.tree.map(lambda x: np.add.reduceat(x[..., : len(rows)], starts, axis=-1).T, finished.by_cluster)
        self._pieces[block.spans.records.start] = rows[starts], sums

    def add_to(self, totals: Likelihood) -> None:
        for start in sorted(self._pieces):
            rows, sums = self._pieces[start]
            jax.tree.map(lambda total, part, rows=rows: np.add.at(total, rows, part), totals, sums)


def top_rung(terms: int) -> int:
    return len(rules.LADDERS[terms]) - 1


def _add(sample: Sample, values: Values, free: Free | None, rung: int, rows: np.ndarray, totals: Likelihood) -> None:
    """Adds each cluster's likelihood to its row of `totals`. A cluster whose mode is not found adds NaN."""
    job, load, (effect,) = sample.job, sample.load(values), sample.effects(values)
    terms, clusters = len(effect.z), effect.clusters
    nodes = _EXACT if is_linear_gaussian(job.family, job.link) else rules.LADDERS[terms][rung]
    if has_one_mode(job.family, job.link):
        last = _Summed(sample, free, rules.normal(terms, nodes), clusters, rows)
        (found,), _ = solve(load, [effect], sample.groups, Solver("climb"), last)
        last.add_to(totals)
    else:
        (found,), _ = highest_modes(load, [effect], sample.groups, curvature=True)
        for rule, chosen in fitting_rules(found, nodes):
            own = sample.where(clusters, chosen)
            last = _Summed(own, free, rule, own.factors[0].clusters, rows[chosen])
            centred = own.effects(values)[0]._replace(start=found.u[:, chosen])
            solve(load if own is sample else own.load(values), [centred], own.groups, Solver("stay"), last)
            last.add_to(totals)
    totals.value[rows[~found.converged]] = np.nan


def fitting_rules(found: Any, nodes: int) -> Iterator[tuple[rules.Rule, np.ndarray]]:
    """Rules for posteriors that may have several modes, each with the clusters that it suits."""
    terms = len(found.u)
    narrow = (found.settled & (nodes < rules.LADDERS[terms][_ALL_WIDE])) | ~found.converged
    reaches = np.where(narrow, 0, _reaches(found))
    for reach in np.unique(reaches).tolist():
        yield rules.wide(terms, nodes, reach) if reach else rules.normal(terms, nodes), reaches == reach


def _reaches(found: Any) -> np.ndarray:
    """In posterior sds, as a power of 4: beyond it the prior alone is too low to matter."""
    radius = np.sqrt(2 * (found.depth + _NEGLIGIBLE)) + np.linalg.norm(found.u, axis=0)
    covariance = np.nan_to_num(found.covariance.transpose(2, 0, 1), nan=1.0, posinf=1.0, neginf=1.0)
    narrowest = covariance[:, 0, 0] if covariance.shape[1] == 1 else np.linalg.eigvalsh(covariance)[:, 0]
    return 4 ** np.ceil(np.log2(np.clip(np.nan_to_num(radius / np.sqrt(narrowest)), 16, 4.0**10)) / 2)


def by_group(sample: Sample, values: Values, free: Free | None, rungs: np.ndarray) -> Likelihood:
    """For each row of `values`, on its own rung of the ladder. A group whose rung is negative is left out."""
    count, size = len(rungs), _size(sample, free)
    totals = Likelihood(np.zeros(count), *((np.zeros((count, size)), np.zeros((count, size, size))) if free else ()))
    one_rule = not sample.factors or is_linear_gaussian(sample.job.family, sample.job.link)
    rungs = np.minimum(rungs, 0 if one_rule else top_rung(len(sample.factors[0].z)))[sample.index]
    for rung in np.unique(rungs[rungs >= 0]).tolist():
        own = sample.where(sample.groups, rungs == rung)
        if own.factors:
            _add(own, values, free, rung, own.rows_of(own.factors[0].clusters), totals)
        else:
            last = _Summed(own, free, rules.normal(1, 1), own.groups, own.index)
            finish(own.load(values), last)
            last.add_to(totals)
    return totals


def by_cluster(sample: Sample, values: Values) -> np.ndarray:
    """Each cluster's log-likelihood, on as high a rung as it needs; NaN if there is none."""
    (clusters, z), job = sample.factors[0], sample.job
    known, last, doubtful = np.full(clusters.count, np.nan), np.full(clusters.count, np.nan), np.arange(clusters.count)
    for rung in range(1, top_rung(len(z)) + 1):
        totals = Likelihood(np.zeros(len(doubtful)))
        _add(sample, values, None, rung, np.arange(len(doubtful)), totals)
        if is_linear_gaussian(job.family, job.link):
            return totals.value
        settled = np.abs(totals.value - last) < _SETTLED + 1e-13 * np.abs(last)
        known[doubtful[settled]] = totals.value[settled]
        if not (going := ~settled & np.isfinite(totals.value)).any():
            break
        sample, last, doubtful = sample.where(sample.factors[0].clusters, going), totals.value[going], doubtful[going]
    return known
