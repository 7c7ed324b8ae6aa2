"""Modes and conditional quantile residuals, of observed outcomes and of simulated ones.

The draws of a lot are laid end to end as further groups, so many small ones share a block.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastresid.engine.binding.batch import Batch
from fastresid.engine.execution import sampling
from fastresid.engine.execution.blocks import Columns, Effect, Load, finish
from fastresid.engine.execution.direct import load_of
from fastresid.engine.execution.modes import highest_modes
from fastresid.kernels.block import Stage
from fastresid.kernels.draws import Draws
from fastresid.kernels.quantile import quantile_residual
from fastresid.kernels.scene import Finished, Scene


class AtModes(NamedTuple):
    effects: list[np.ndarray]  # for each factor, (terms, draws, clusters)
    quantiles: Any  # (draws, records), if they were asked for


def quantile_records(scene: Scene, keys: Any) -> Finished:
    m, v = scene.link.mean(*scene.conditional(strips=False)[:2]), Draws(keys, scene.real).uniform()
    return Finished(by_record=[quantile_residual(scene.family, m, scene.records.d, v)])


def _at_modes(batch: Batch, load: Load, keys: np.ndarray | None) -> AtModes:
    times, roots = len(load.records.eta) // batch.n, [batch.cluster_roots(factor) for factor in batch.factors]
    effects = [
        Effect(factor.clusters.repeated(times), sampling.repeated(factor.z, times), root.repeated(times))
        for factor, root in zip(batch.factors, roots, strict=True)
    ]
    last = None if keys is None else Columns(Stage(quantile_records), keys, 1, len(keys))
    found, finished = highest_modes(load, effects, batch.groups.repeated(times), last)
    modes = [root.times(own.u.reshape(len(own.u), times, -1)) for root, own in zip(roots, found, strict=True)]
    if last is not None and not finished:
        eta = sum((factor.shift(b) for factor, b in zip(batch.factors, modes, strict=True)), batch.eta)
        finish(load._replace(records=load.records._replace(conditional=eta.ravel())), last)
    return AtModes(modes, last and last.values[0].reshape(times, -1))


def observed_and_simulated(batch: Batch, draws: int, *, quantiles: bool) -> Iterator[AtModes]:
    """The observed outcomes first, and then lots of outcomes in new clusters."""
    observed, new = load_of(batch, as_distribution=True), sampling.NewClusters(batch, "checking")
    yield _at_modes(batch, observed, batch.keys.records("randomising") if quantiles else None)
    keys = batch.keys.records("checking, randomising")

    def one(lot: range) -> AtModes:
        records = new.load(lot).records._replace(eta=sampling.repeated(batch.eta, len(lot)))
        return _at_modes(
            batch, observed._replace(records=records), sampling.draw_keys(keys, lot) if quantiles else None
        )

    yield from batch.job.runtime.stream(one, sampling.lots(draws, batch.n, batch.job))
