"""Conditional quantile residuals of observed and simulated outcomes, for models with no sequential target."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastresid.engine.binding.batch import Batch
from fastresid.engine.execution import sampling
from fastresid.engine.execution.modes import Effect, report_unconverged, solve
from fastresid.engine.targets import fail_inexact
from fastresid.kernels.residuals import residuals


class Residuals(NamedTuple):
    """Each is (draws, records)."""

    y: np.ndarray
    z: np.ndarray
    zero: np.ndarray | None  # the chance of a zero


def _conditional(batch: Batch, y: np.ndarray, v: np.ndarray, zeros: bool) -> Residuals:
    """The draws are laid end to end as further groups, so many small ones share a block."""
    job, times = batch.job, len(y)
    data, eta = sampling.tiled((batch.distribution._replace(y=None), batch.eta), times)
    data = data._replace(y=y.ravel())
    roots = [batch.cluster_roots(factor) for factor in batch.factors]
    effects = [
        Effect(factor.clusters.repeated(times), *sampling.tiled((factor.z, root), times))
        for factor, root in zip(batch.factors, roots, strict=True)
    ]
    found = solve(job, data, eta, effects, batch.groups.repeated(times))
    eta = eta.reshape(y.shape)
    for factor, root, result in zip(batch.factors, roots, found, strict=True):
        report_unconverged(batch, factor, result["converged"].reshape(times, -1).min(axis=0))
        eta = eta + factor.shift(np.einsum("ijc,jdc->idc", root, result["u"].reshape(len(root), times, -1)))
    static = (job.family, job.link, ("quantile", "zero")[: 1 + zeros])
    values, _ = job.runtime.over_records(residuals, static, y.size, data, eta.ravel(), None, v.ravel())
    z = values["quantile"].reshape(y.shape)
    fail_inexact(batch, "conditional", ~np.isfinite(z).all(axis=0))
    return Residuals(y, z, values["zero"].reshape(y.shape) if zeros else None)


def observed_residuals(batch: Batch, zeros: bool) -> Residuals:
    return _conditional(batch, batch.data.y[None], batch.keys.uniforms("randomising"), zeros)


def simulated_residuals(batch: Batch, draws: int, zeros: bool) -> Iterator[Residuals]:
    runtime = batch.job.runtime
    outcomes, keys = sampling.new_cluster_outcomes(batch, "checking"), batch.keys.records("checking, randomising")

    def lot(span: range) -> Residuals:
        return _conditional(
            batch, outcomes(span), sampling.Sampler(runtime, sampling.draw_keys(keys, span)).uniform(), zeros
        )

    return runtime.stream(lot, sampling.spans(draws, batch.n, runtime))
