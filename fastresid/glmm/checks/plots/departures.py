"""How far each cluster's mean lies from its typical mean, in the records and in new clusters."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastresid.engine.binding.batch import Batch, Grouping
from fastresid.engine.binding.job import Job
from fastresid.engine.execution import direct, sampling
from fastresid.kernels.families.base import Data
from fastresid.kernels.links import POSITIVE, UNIT
from fastresid.kernels.stages import Wanted


def scale_name(job: Job) -> str:
    return {UNIT: "log odds ratio", POSITIVE: "log ratio"}.get(job.family.means, "difference")


def _departure(batch: Batch, factor: Grouping, typical: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From cluster totals to each cluster's mean less its typical mean, on a scale where effects are about even."""
    family, clusters = batch.job.family, factor.clusters
    size = clusters.sum(np.broadcast_to(batch.data.n, batch.n))
    expected = clusters.sum(typical)
    pad: Any = 0.5 if family.discrete else 1e-300  # a cluster may have no events
    if family.atoms and not family.discrete:  # half a typical record
        pad += (np.minimum(expected, size - expected) if family.means == UNIT else expected) / (2 * size)

    def stretch(total: np.ndarray) -> np.ndarray:
        if family.means == UNIT:
            return np.log((total + pad) / (np.maximum(size - total, 0) + pad))
        return np.log(total + pad) if family.means == POSITIVE else total / size

    centre = stretch(expected)
    return lambda total: stretch(total) - centre


def _total_sampler(batch: Batch, typical: np.ndarray) -> tuple[Callable[[range], list[np.ndarray]], int]:
    """A function from some draws to each factor's cluster totals, and how many values a draw takes."""
    job, lead = batch.job, batch.factors[0]
    intercept_only = len(batch.factors) == 1 and len(lead.z) == 1 and lead.z[0] is None
    if job.family.additive and job.link.name == "log" and intercept_only:
        # A total of such counts is one such count, so a cluster takes one draw whatever its size.
        eta, keys = np.log(lead.clusters.sum(typical)), batch.keys.clusters(lead.name, "checking")
        count_keys = batch.keys.clusters(lead.name, "checking, totals")

        def pooled(lot: range) -> list[np.ndarray]:
            effects = sampling.new_effects(batch, lead, keys, lot)[0]
            return [sampling.outcomes(sampling.to_draw(job, Data(None, {}), eta + effects, count_keys, lot), len(lot))]

        return pooled, lead.clusters.count
    new = sampling.NewClusters(batch, "checking")

    def totals(lot: range) -> list[np.ndarray]:
        if len(batch.factors) == 1:
            return [sampling.totals(new.load(lot), lead.clusters, len(lot))]
        y = new.outcomes(lot)
        return [factor.clusters.sum(y) for factor in batch.factors]

    return totals, batch.n


def departures(batch: Batch, draws: int) -> Iterator[list[np.ndarray]]:
    """For each factor, (draws, clusters): the observed clusters first, then lots of simulated ones."""
    runtime, d = batch.job.runtime, batch.data
    ((values, _),) = direct.columns(batch, [Wanted("typical", ("mean",))])
    typical = values["mean"] * d.n
    with np.errstate(divide="ignore"):
        measures = [_departure(batch, factor, typical) for factor in batch.factors]
        totals, cost = _total_sampler(batch, typical)

    def measured(sums: list[np.ndarray]) -> list[np.ndarray]:
        return [measure(total) for measure, total in zip(measures, sums, strict=True)]

    observed = measured([factor.clusters.sum(d.y[None]) for factor in batch.factors])
    lots = runtime.stream(lambda lot: measured(totals(lot)), sampling.lots(draws, cost, batch.job))
    return itertools.chain([observed], lots)
