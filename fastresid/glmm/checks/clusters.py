"""New-cluster predictive checks: do cluster means spread as the random-effects distribution says they should?"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from fastresid.engine.binding.batch import Batch, Grouping
from fastresid.engine.binding.job import Job
from fastresid.engine.execution import sampling
from fastresid.glmm.checks.evidence import LARGEST, Evidence, Sums, Verdict, monte_carlo
from fastresid.kernels.families import Data
from fastresid.kernels.links import POSITIVE, UNIT
from fastresid.kernels.residuals import means

MIN_CLUSTERS = 3


def check_names(job: Job) -> list[tuple[str, str]]:
    """The two checks' names for each grouping factor."""
    factors = job.model.factors
    endings = [f":{blocks[0].cluster}" * (len(factors) > 1) for blocks in factors]
    return [(f"cluster_spread{ending}", f"cluster_extremes{ending}") for ending in endings]


def scale_name(job: Job) -> str:
    return {UNIT: "log odds ratio", POSITIVE: "log ratio"}.get(job.family.means, "difference")


def _departure(batch: Batch, factor: Grouping, typical: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From cluster totals to each cluster's mean less its typical mean, on a scale where effects are about even."""
    family, clusters = batch.job.family, factor.clusters
    size = clusters.sum(np.broadcast_to(batch.data.n, batch.n))
    pad = 0.5 if family.discrete else 1e-300  # a cluster may have no events

    def stretch(total: np.ndarray) -> np.ndarray:
        if family.means == UNIT:
            return np.log((total + pad) / (np.maximum(size - total, 0) + pad))
        return np.log(total + pad) if family.means == POSITIVE else total / size

    centre = stretch(clusters.sum(typical))
    return lambda total: stretch(total) - centre


def _total_sampler(batch: Batch, typical: np.ndarray) -> tuple[Callable[[range], list[np.ndarray]], int]:
    """A function from some draws to each factor's cluster totals, and how many values a draw takes."""
    job, lead = batch.job, batch.factors[0]
    intercept_only = len(batch.factors) == 1 and len(lead.z) == 1 and lead.z[0] is None
    if not (job.family.additive and job.link.name == "log" and intercept_only and batch.data.zero is None):
        outcomes = sampling.new_cluster_outcomes(batch, "checking")
        return lambda span: [factor.clusters.sum(y) for y in [outcomes(span)] for factor in batch.factors], batch.n
    # A total of such counts is one such count, so a cluster takes one draw whatever its size.
    eta, keys = np.log(lead.clusters.sum(typical)), batch.keys.clusters(lead, "checking")
    count_keys = batch.keys.clusters(lead, "checking, totals")

    def totals(span: range) -> list[np.ndarray]:
        effects = sampling.new_effects(batch, lead, keys, span)[0]
        return [sampling.outcomes(job, Data(None), eta + effects, count_keys, span)]

    return totals, lead.clusters.count


def departures(batch: Batch, draws: int) -> Iterator[list[np.ndarray]]:
    """For each factor, (draws, clusters): the observed clusters first, then lots of simulated ones."""
    job, d = batch.job, batch.data
    typical = job.runtime.over_records(means, (job.family, job.link), batch.n, batch.eta, light=True)[0]
    typical = typical * d.n * (1.0 if d.zero is None else 1 - d.zero)
    with np.errstate(divide="ignore"):
        measures = [_departure(batch, factor, typical) for factor in batch.factors]
        totals, cost = _total_sampler(batch, typical)

    def measured(sums: list[np.ndarray]) -> list[np.ndarray]:
        return [measure(total) for measure, total in zip(measures, sums, strict=True)]

    observed = measured([factor.clusters.sum(d.y[None]) for factor in batch.factors])
    lots = job.runtime.stream(lambda span: measured(totals(span)), sampling.spans(draws, cost, job.runtime))
    return itertools.chain([observed], lots)


def evidence(batch: Batch, draws: int) -> Evidence:
    def sums(lot: list[np.ndarray]) -> Sums:
        out: Sums = {}
        for k, (factor, d) in enumerate(zip(batch.factors, lot, strict=True)):
            out["moments", k] = np.stack([batch.sum_clusters(factor, x) for x in (d, d * d)])
            out[LARGEST, k] = batch.sum_clusters(factor, np.abs(d), np.maximum)
        return out

    design = {("clusters", k): batch.sum_clusters(f, np.ones(f.clusters.count)) for k, f in enumerate(batch.factors)}
    return Evidence(design, map(sums, departures(batch, draws)))


def judge(job: Job, found: Evidence) -> dict[str, Verdict]:
    counts = [found.design["clusters", k] for k in range(len(job.model.factors))]

    def statistics(lot: Sums) -> Sums:
        out = {}
        for k, (spread, extremes) in enumerate(check_names(job)):
            (first, second), n = lot["moments", k], np.maximum(counts[k], 2)
            out[spread], out[extremes] = np.sqrt(np.maximum(second - first * first / n, 0) / (n - 1)), lot[LARGEST, k]
        return out

    out = monte_carlo(found.draws, statistics, {})
    for count, (spread, extremes) in zip(counts, check_names(job), strict=True):
        out[extremes].below = None
        for name in (spread, extremes):
            out[name].skip(count < MIN_CLUSTERS, f"fewer than {MIN_CLUSTERS} clusters")
    return out
