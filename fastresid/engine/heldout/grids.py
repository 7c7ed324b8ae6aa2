"""Places the quadrature grid for a run of records, from the cluster's posterior before and after the run."""

from typing import NamedTuple

import numpy as np

from fastresid.engine.binding.job import Job
from fastresid.engine.device.runtime import per_record
from fastresid.engine.execution.blocks import Effect, Load
from fastresid.engine.execution.layout import bounds_of
from fastresid.engine.execution.modes import highest_modes
from fastresid.engine.heldout.lanes import Ranges
from fastresid.io.values.partition import Partition
from fastresid.kernels.links import UNIT
from fastresid.kernels.posterior import HOIST_LIMIT
from fastresid.kernels.predictive import Frame, Record
from fastresid.kernels.scene import Cargo
from fastresid.model.covariance import Roots

_LINEAR = 3.5  # the grid is nearly even within this many sds of the later posterior, and geometric beyond
_HEAVY = 1.6
_NEGLIGIBLE = 20.0  # a mode this far below the highest, in logarithms, holds no mass


class Normal(NamedTuple):
    """Laplace's approximation to each task's posterior of u."""

    mean: np.ndarray  # (tasks, terms)
    covariance: np.ndarray
    radius: np.ndarray  # of a ball that holds every mode given any of the records; 0 if there can be only one


def approximate(job: Job, records: Record, root: np.ndarray, given: list[Ranges]) -> Normal:
    tasks, q, _ = root.shape
    mean, covariance = np.zeros((tasks, q)), np.tile(np.eye(q), (tasks, 1, 1))
    radius = np.zeros(tasks)
    sizes = np.sum([part.high - part.low for part in given], axis=0)
    informed = np.flatnonzero(sizes)
    lot = np.cumsum(sizes[informed]) // (16 * job.runtime.block)  # tasks may repeat records, so bound the copies
    for chosen in np.split(informed, np.flatnonzero(np.diff(lot)) + 1) if len(informed) else ():
        ranges = Ranges(*(np.stack(ends, axis=1)[chosen].ravel() for ends in zip(*given, strict=True)))
        rows = (
            slice(ranges.low[0], ranges.high[-1]) if np.all(ranges.low[1:] == ranges.high[:-1]) else ranges.positions()
        )
        d, eta, z = per_record(lambda x, rows=rows: x[rows], records[:3])  # type: ignore[misc]
        parts = Partition(bounds_of(sizes[chosen]))
        load = Load(job, Cargo(d, eta), job.link.uses_exp and bool(np.abs(eta).max() < HOIST_LIMIT))
        (found,), _ = highest_modes(load, [Effect(parts, z, Roots(root, chosen))], parts, curvature=True)
        # A poor centre costs only another attempt, since the quadrature checks itself.
        usable = np.isfinite(found.covariance).all(axis=(0, 1)) & np.isfinite(found.u).all(axis=0)
        mean[chosen[usable]] = found.u.T[usable]
        covariance[chosen[usable]] = found.covariance.transpose(2, 0, 1)[usable]
        if found.depth is not None:
            radius[chosen] = np.sqrt(2 * (np.where(np.isfinite(found.depth), found.depth, 0.0) + _NEGLIGIBLE))
    return Normal(mean, covariance, radius)


def _eigen(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = (matrices[:, 0], np.ones_like(matrices)) if matrices.shape[1] == 1 else np.linalg.eigh(matrices)
    return np.sqrt(np.maximum(values, 1e-15 * values[:, -1:])), vectors


class Placement(NamedTuple):
    """Axes on which the earlier posterior has sd 1, and on which both are uncorrelated."""

    root: np.ndarray
    origin: np.ndarray  # the later mode
    axes: np.ndarray
    log_determinant: np.ndarray
    narrow: np.ndarray  # the later sd on each axis
    earlier: np.ndarray  # the earlier mode on each axis
    tilt: np.ndarray  # how much further a second moment's integrand reaches
    lowest: np.ndarray  # on each axis, the ends of a box that holds every mode
    highest: np.ndarray

    @staticmethod
    def of(job: Job, root: np.ndarray, z: np.ndarray, before: Normal, after: Normal) -> "Placement":
        sd, vectors = _eigen(before.covariance)
        whiten = (vectors / sd[:, None, :]).transpose(0, 2, 1)
        narrow, rotation = _eigen(whiten @ after.covariance @ whiten.transpose(0, 2, 1))
        axes = (vectors * sd[:, None, :]) @ rotation
        earlier = np.einsum("tji,tjk,tk->ti", rotation, whiten, before.mean - after.mean)
        tilt = 2 * np.abs(np.einsum("ti,tij,tjk->tk", z, root, axes)) * job.link.bends
        tilt = np.minimum(tilt, 1.0 if job.family.means == UNIT else 50.0)
        to_axes = rotation.transpose(0, 2, 1) @ whiten
        half = after.radius[:, None] * np.linalg.norm(to_axes, axis=2)
        middle = np.where(half > 0, -np.einsum("tij,tj->ti", to_axes, after.mean), 0.0)
        ends = middle - half, middle + half
        return Placement(root, after.mean, axes, np.log(sd).sum(axis=1), narrow, earlier, tilt, *ends)

    def frame(self, nodes: int, reach: np.ndarray, tail_only: np.ndarray, moments: bool) -> Frame:
        """`reach` is in sds. A tail's integrand lies near the later mode, however far off the earlier one is."""
        reach, tail_only = reach[:, None] * (1.0 if moments else 0.88), tail_only[:, None]
        # A posterior's tails can be far heavier than its sd suggests, though never heavier than the prior's.
        heavy = reach * np.minimum(1 / np.linalg.norm(self.axes, axis=1), _HEAVY)
        wide = np.where(tail_only, heavy * heavy / (heavy + np.abs(self.earlier)), heavy + self.tilt * moments)
        centre, near = np.where(tail_only, 0.0, self.earlier), heavy * self.narrow
        scale = _LINEAR * np.minimum(self.narrow, 1.0)
        first = np.arcsinh(np.minimum(np.minimum(centre - wide, -near), self.lowest) / scale)
        last = np.arcsinh(np.maximum(np.maximum(centre + wide, near), self.highest) / scale)
        step = (last - first) / (nodes - 1)
        volume = self.log_determinant + np.log(scale * step).sum(axis=1)
        return Frame(self.root, self.origin, self.axes, scale, first, step, volume)
