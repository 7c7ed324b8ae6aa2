"""Integrates each record over its cluster's posterior, refining until the error estimates pass.

A task is a run of one cluster's records that share a grid. At first a whole cluster is one run. Records whose
integrals fail are tried again on a finer or wider grid, then in shorter runs, and at last alone, with one grid for
the moments and another for the tail, which for a far outlier lie nowhere near each other.
"""

import dataclasses
import threading
from typing import Any, NamedTuple

import jax
import numpy as np

from fastresid.engine.binding.job import Job
from fastresid.engine.execution.layout import ranks
from fastresid.engine.heldout import lanes
from fastresid.engine.heldout.grids import Placement, approximate
from fastresid.engine.heldout.lanes import Ranges
from fastresid.kernels.families.base import is_linear_gaussian
from fastresid.kernels.posterior import HOIST_LIMIT
from fastresid.kernels.predictive import COARSE, NARROW, Frame, Integrator, Record
from fastresid.model.covariance import Roots

NODES = {1: (48, 192, 1536), 2: (40, 96, 256), 3: (24, 44, 80)}  # on each axis, by terms and rung
_REACH, _WIDEN, _MAX_REACH = 6.3, 2.0, 2000.0
_FEWER_NODES = (32, 96, 1536)  # with one term: a quantile needs fewer digits than a mean does
_SMALL = 64  # records: conditioning on no more than this again is cheap
_MAX_REPEATS = 4000  # times that a cluster's records may be conditioned on, on average
BOTH, MOMENTS, TAIL = range(3)


class Series(NamedTuple):
    """Records in the order of conditioning."""

    records: Record
    bounds: np.ndarray  # of the clusters
    root: np.ndarray | Roots  # (clusters, terms, terms)


class _Tasks(NamedTuple):
    cluster: np.ndarray
    low: np.ndarray
    high: np.ndarray
    rung: np.ndarray
    reach: np.ndarray
    role: np.ndarray


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def _join(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)


def _fresh(cluster: np.ndarray, low: np.ndarray, high: np.ndarray, role: int = BOTH) -> _Tasks:
    n = len(cluster)
    return _Tasks(cluster, low, high, np.zeros(n, int), np.full(n, _REACH), np.full(n, role))


@dataclasses.dataclass
class Integration:
    job: Job
    series: Series
    wanted: tuple[str, ...]  # of "moments", "tail", "density" and "zero"
    leave_out: bool

    def __post_init__(self) -> None:
        self.n, self.q = int(self.series.bounds[-1]), self.series.root.shape[1]
        self.sums: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()
        # Whether each record still lacks its moments, and its tail or density.
        self.lacking = np.stack(
            [np.ones(self.n, bool), np.full(self.n, "tail" in self.wanted or "density" in self.wanted)]
        )

    def run(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The integrals of `kernels.predictive.predict` for each record, and which records could not be done."""
        tasks, sizes = self._first_tasks(), np.diff(self.series.bounds)
        if is_linear_gaussian(self.job.family, self.job.link):
            self._predict(0, tasks, Frame(self.series.root[tasks.cluster]))
            return self.sums, np.zeros(self.n, bool)
        placement, spent = self._place(tasks), np.zeros(len(sizes))
        while len(tasks.low):
            again, split = self._retry(tasks, *self._attempt(tasks, placement))
            spent += np.bincount(split.cluster, sum(r.high - r.low for r in self._given(split)), len(sizes))
            split = _take(split, (spent <= _MAX_REPEATS * sizes)[split.cluster])
            tasks, placement = _join([again[1], split]), _join([_take(placement, again[0]), self._place(split)])
        return self.sums, self.lacking[0] | self.lacking[1]

    def _first_tasks(self) -> _Tasks:
        bounds = self.series.bounds
        tasks = _fresh(np.arange(len(bounds) - 1), bounds[:-1], bounds[1:])
        # With three terms there are too few nodes for a posterior that narrows much.
        doubles = self.q == 3 and not self.leave_out and not is_linear_gaussian(self.job.family, self.job.link)
        return self._doubling(tasks) if doubles else tasks

    @staticmethod
    def _doubling(tasks: _Tasks) -> _Tasks:
        counts = 1 + np.ceil(np.log2(tasks.high - tasks.low)).astype(int)
        cluster, low, high = (np.repeat(x, counts) for x in tasks[:3])
        length = 1 << ranks(counts)
        return _fresh(cluster, low + length // 2, np.minimum(low + length, high))

    def _subtracts(self, tasks: _Tasks) -> np.ndarray:
        return self.leave_out & (tasks.high - tasks.low > 1)

    def _given(self, tasks: _Tasks) -> list[Ranges]:
        start, end = self.series.bounds[tasks.cluster], self.series.bounds[tasks.cluster + 1]
        if not self.leave_out:
            return [Ranges(start, tasks.low)]
        return [Ranges(start, np.where(self._subtracts(tasks), tasks.high, tasks.low)), Ranges(tasks.high, end)]

    def _place(self, tasks: _Tasks) -> Placement:
        records, root, given = self.series.records, self.series.root[tasks.cluster], self._given(tasks)
        subtracts, start = self._subtracts(tasks), given[0].low
        end = np.where(tasks.role == MOMENTS, start, given[1].high if self.leave_out else tasks.high)
        after = approximate(self.job, records, root, [Ranges(start, end)])
        given = [Ranges(part.low, np.where(subtracts, part.low, part.high)) for part in given]
        before = approximate(self.job, records, root, given)
        if subtracts.any():  # without any one record, take the posterior to have lost a share of its information
            size = (end - start)[subtracts, None, None]
            kept, identity = np.clip(1 - 1.5 * self.q / size, 0, 0.8), np.eye(self.q)
            precision = identity + kept * (np.linalg.pinv(after.covariance[subtracts], rcond=0) - identity)
            before.mean[subtracts], before.covariance[subtracts] = (
                after.mean[subtracts],
                np.linalg.pinv(precision, rcond=0),
            )
        alone = tasks.role == MOMENTS
        for later, earlier in zip(after, before, strict=True):
            later[alone] = earlier[alone]
        z = np.column_stack([np.ones(len(start)) if x is None else x[tasks.low] for x in records.z])
        return Placement.of(self.job, root, z, before, after)

    def _predict(self, nodes: int, tasks: _Tasks, frames: Frame) -> np.ndarray:
        """Stores the results that pass, and returns each task's faults."""
        job, records, faults = self.job, self.series.records, np.zeros(len(tasks.low), np.uint8)

        def deliver(task: np.ndarray, positions: np.ndarray, results: dict[str, np.ndarray]) -> None:
            tail: dict[str, np.ndarray] = {
                key: results.pop(key) for key in ("log_tail", "is_lower", "log_joint") if key in results
            }
            flags = [results.pop(key, np.zeros(len(task), np.uint8)) for key in ("faults", "tail_faults")]
            parts: list[dict[str, np.ndarray]] = [results, tail]
            for lacking, found, flag, other in zip(self.lacking, parts, flags, (TAIL, MOMENTS), strict=True):
                needed = (tasks.role != other).take(task) & lacking.take(positions)
                passed = needed & (flag == 0)
                rows = slice(None) if passed.all() else np.flatnonzero(passed)
                with self._lock:
                    for key, values in found.items():
                        if key not in self.sums:
                            self.sums[key] = np.zeros(self.n, values.dtype)
                        self.sums[key][positions[rows]] = values[rows]
                    lacking[positions[rows]] = False
                    if (failed := needed & ~passed).any():
                        np.bitwise_or.at(faults, task[failed], flag[failed])

        hoist = job.link.uses_exp and self.q == 1 and records.z[0] is None and np.abs(records.eta).max() < HOIST_LIMIT
        integrator, run = Integrator(job.family, job.link, nodes, bool(hoist)), Ranges(tasks.low, tasks.high)
        lanes.predict(
            job.runtime,
            integrator,
            self.wanted,
            records,
            frames,
            self._given(tasks),
            run,
            self._subtracts(tasks),
            deliver,
        )
        return faults

    def _attempt(self, tasks: _Tasks, placement: Placement) -> tuple[np.ndarray, np.ndarray]:
        """For each task, whether some record's grid was too coarse, and too narrow."""
        faults, moments = np.zeros(len(tasks.low), np.uint8), "moments" in self.wanted or "density" in self.wanted
        for rung in np.unique(tasks.rung).tolist():
            chosen = np.flatnonzero(tasks.rung == rung)
            own, nodes = _take(tasks, chosen), NODES[self.q][rung]
            nodes = _FEWER_NODES[rung] if self.q == 1 and not moments else nodes
            frames = _take(placement, chosen).frame(nodes, own.reach, own.role == TAIL, moments)
            faults[chosen] = self._predict(nodes, own, frames)
        return faults & COARSE > 0, faults & NARROW > 0

    def _retry(self, tasks: _Tasks, coarse: np.ndarray, narrow: np.ndarray) -> tuple[tuple[np.ndarray, _Tasks], _Tasks]:
        """The tasks to try again where they are, with their indices, and the new tasks that replace the others."""
        failed = np.flatnonzero(coarse | narrow)
        tasks, coarse, narrow = _take(tasks, failed), coarse[failed], narrow[failed]
        pending = np.flatnonzero(self.lacking.any(axis=0))
        first, last = np.searchsorted(pending, tasks.low), np.searchsorted(pending, tasks.high)
        single = tasks.high - tasks.low == 1
        large = np.diff(self.series.bounds)[tasks.cluster] > _SMALL
        # With one term a finer grid costs little, so it is tried first, and is made wider as well.
        coarse |= (tasks.reach > _MAX_REACH) | ((self.q == 1) & (tasks.rung == 0))
        top = np.where(large, 2 if self.leave_out else 1, int(self.q == 1))
        top = np.where(tasks.role == BOTH, np.where(single, int(self.q == 1), top), 2)
        stay = ~coarse | (tasks.rung < top)
        reach = tasks.reach * np.where(narrow | (self.q == 1), _WIDEN, 1)
        again = _Tasks(tasks.cluster, pending[first], pending[last - 1] + 1, tasks.rung + coarse, reach, tasks.role)

        parting = ~stay & ~single
        count = (last - first)[parting]
        pieces = count if self.leave_out else np.minimum(count, 4)
        k, begin, count, of = ranks(pieces), *(np.repeat(x, pieces) for x in (first[parting], count, pieces))
        low, high = pending[begin + k * count // of], pending[begin + (k + 1) * count // of - 1] + 1
        split = [_fresh(np.repeat(tasks.cluster[parting], pieces), low, high)]
        for role, lacking in zip((MOMENTS, TAIL), self.lacking, strict=True):
            chosen = ~stay & single & (tasks.role == BOTH) & lacking[tasks.low]
            split.append(_fresh(tasks.cluster[chosen], tasks.low[chosen], tasks.high[chosen], role))
        return (failed[stay], _take(again, stay)), _join(split)


@dataclasses.dataclass
class Forecast(Integration):
    """The moments of each record that has no outcome, given its cluster's observed records, which come first."""

    seen: np.ndarray  # whether each record is observed

    def __post_init__(self) -> None:
        super().__post_init__()
        self.lacking[0] = ~self.seen
        starts = self.series.bounds[:-1]
        self._observed = Ranges(starts, starts + np.add.reduceat(self.seen, starts, dtype=int))

    def _first_tasks(self) -> _Tasks:
        low = np.flatnonzero(~self.seen)
        return _fresh(np.searchsorted(self.series.bounds, low, "right") - 1, low, low + 1, MOMENTS)

    def _given(self, tasks: _Tasks) -> list[Ranges]:
        return [_take(self._observed, tasks.cluster)]
