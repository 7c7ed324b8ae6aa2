"""The order of records within a cluster: by the model's `order` column, and at random without one or within ties."""

import numpy as np

from fastresid.engine.binding.batch import Batch
from fastresid.io.values.partition import stable_order


def sequence(batch: Batch) -> np.ndarray | None:
    """The records in use, sorted by the first factor's clusters and in order within each; None if they already are."""
    clusters, times = batch.factors[0].clusters, batch.times
    order = clusters.order
    if times is not None:
        codes, values = (clusters.codes, times) if order is None else (clusters.codes[order], times[order])
        if np.all((values[1:] > values[:-1]) | (codes[1:] != codes[:-1])):
            return order
    bits = np.uint64(clusters.count.bit_length())
    order = np.argsort(clusters.codes.astype(np.uint64) << (64 - bits) | batch.keys.records("ordering") >> bits)
    if times is not None:
        order = order[stable_order(np.unique(times, return_inverse=True)[1][order])]
        order = order[stable_order(clusters.codes[order])]
    return order
