"""Finds the replicates that were written twice to their file.

A design may repeat on purpose, and outcomes that hardly vary within clusters then repeat with it. So a repeat is proof
only if its first copy shows noise that a second, independent set of outcomes could not have matched. Unrounded
outcomes of a continuous family are such noise by themselves.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastresid.engine.binding.batch import Batch
from fastresid.engine.execution.layout import bounds_of
from fastresid.kernels.draws import mix

_SHORTEST = 20  # records in a repeat
_UNROUNDED = 20  # distinct outcomes of a continuous family that prove a repeat
_REVERSALS = 30  # prove a repeat by themselves
_REVERSALS_WITHOUT_CLUSTERS = 100  # what looks like noise may then be a subject's effect, which does repeat
_REVERSING_SHARE = 0.1  # of the records; with fewer reversals, the predictor may explain what varies
_CHANCE = 1e-9  # that a shorter run of varied outcomes comes again


class _Noise(NamedTuple):
    reversals: int  # of the outcome's order within a cluster; each has at most one chance in four of coming again
    log_chance: float  # of drawing these outcomes again, each from its own cluster's


def _noise(y: np.ndarray, eta: np.ndarray, clusters: np.ndarray) -> _Noise:
    order = np.lexsort((eta, clusters))
    reversals, log_chance, shapes = 0, 0.0, set()
    for outcomes in np.split(y[order], np.flatnonzero(np.diff(clusters[order])) + 1):
        steps = np.sign(np.diff(outcomes)).astype(np.int8)
        if steps.tobytes() in shapes:  # clusters that rise and fall together may follow a term that the model lacks
            continue
        shapes.add(steps.tobytes())
        # The rarer direction counts, since a cluster's own slope may have either sign.
        reversals += int(min(np.sum(steps > 0), np.sum(steps < 0)))
        counts = np.unique(outcomes, return_counts=True)[1]
        log_chance += float(counts @ np.log(counts / len(outcomes)))
    return _Noise(reversals, log_chance)


def _count_unrounded(y: np.ndarray) -> int:
    """The distinct outcomes with over five significant digits, or over three and a third decimal."""
    y = np.unique(y[np.abs(y) > 1e-290])
    leading = 10.0 ** np.floor(np.log10(np.abs(y)))

    def finer_than(step: np.ndarray | float) -> np.ndarray:
        return np.abs(np.rint(y / step) * step - y) > 1e-7 * np.abs(y)  # single precision adds no digits

    return int(np.count_nonzero(finer_than(leading / 1e4) | (finer_than(leading / 100) & finer_than(0.01))))


def _beyond_chance(batch: Batch, records: np.ndarray) -> bool:
    y, trials = batch.data.y[records], batch.data.trials
    if not batch.job.family.discrete and _count_unrounded(y) >= _UNROUNDED:
        return True
    if trials is not None:  # or else a run of sure successes would vary with its trials
        y = y / trials[records]
    if not batch.factors:
        return _noise(y, batch.eta[records], np.zeros(len(y))).reversals >= _REVERSALS_WITHOUT_CLUSTERS
    clusters = np.unique([factor.clusters.codes[records] for factor in batch.factors], axis=1, return_inverse=True)[1]
    noise = _noise(y, batch.eta[records], clusters.ravel())
    varied = len(np.unique(y)) > 2 and noise.reversals >= _REVERSING_SHARE * len(y)
    return noise.reversals >= _REVERSALS or (varied and noise.log_chance < np.log(_CHANCE))


def _candidates(batch: Batch) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """A group, its opening records, and the later ones that seem to repeat them."""
    groups, codes = batch.groups, (batch.factors[0].clusters if batch.factors else batch.groups).codes
    order = np.arange(batch.n) if groups.order is None else groups.order
    y, eta, codes = batch.data.y[order], batch.eta[order], codes[order]
    bounds = bounds_of(groups.sizes)
    start = np.repeat(bounds[:-1], groups.sizes)
    again = np.flatnonzero((codes == codes[start]) & (y == y[start]) & (eta == eta[start]))
    group = np.searchsorted(bounds, again, "right") - 1
    first = bounds[group]
    length = np.minimum(again - first, bounds[group + 1] - again)
    keep = length >= _SHORTEST
    if not keep.any():
        return
    # Running sums of hashes compare whole stretches at once. They wrap around, which does no harm.
    hashes = mix(mix(mix(y.view(np.uint64)) + eta.view(np.uint64)) + codes.astype(np.uint64))
    sums = np.append(np.uint64(0), np.cumsum(hashes))
    group, first, again, length = group[keep], first[keep], again[keep], length[keep]
    same = sums[first + length] - sums[first] == sums[again + length] - sums[again]

    def vary(values: np.ndarray) -> np.ndarray:
        changes = np.append(0, np.cumsum(values[1:] != values[:-1]))
        return changes[first + length - 1] > changes[first]

    varies = vary(y) & vary(codes) if batch.factors else vary(y)
    for k in np.flatnonzero(same & varies):
        yield int(batch.live[group[k]]), order[first[k] :][: length[k]], order[again[k] :][: length[k]]


def _counted_by_the_fit(batch: Batch) -> np.ndarray:
    """Whether the estimates say that each group's fit had just these records."""
    estimates, sizes = batch.job.estimates, batch.all_groups.sizes
    if estimates is None or "n_records" not in estimates.numbers:
        return np.zeros(len(sizes), bool)
    stated = estimates.values("n_records", estimates.rows(batch.labels))
    return (stated == sizes) | (stated == sizes - batch.n_missing)


def written_twice(batch: Batch) -> set[int]:
    """The groups whose opening records come again in every column that was read, beyond chance."""
    if not batch.n or (batch.factors and batch.factors[0].clusters.grouped):  # no cluster comes again
        return set()
    settled = _counted_by_the_fit(batch)
    if settled.all():
        return set()
    found: set[int] = set()
    for group, first, again in _candidates(batch):
        if settled[group] or group in found:
            continue
        rows = (first, again) if batch.rows is None else (batch.rows[first], batch.rows[again])
        copies = [batch.table.slice(r[0], r[-1] + 1 - r[0]).take(r - r[0]) for r in rows]
        if copies[0].equals(copies[1]) and _beyond_chance(batch, first):
            found.add(group)
    return found
