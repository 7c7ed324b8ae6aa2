"""The order of records within a cluster: by the model's `order` column, and at random without one or within ties."""

from collections.abc import Callable

import numpy as np

from fastresid.io.values.partition import Partition, stable_order


def in_sequence(clusters: Partition, times: np.ndarray | None, keys: Callable[[], np.ndarray]) -> np.ndarray | None:
    """The records sorted by cluster, then by time, then by their random keys; None if they already are."""
    order = clusters.order
    if times is not None:
        codes, values = (clusters.codes, times) if order is None else (clusters.codes[order], times[order])
        if np.all((values[1:] > values[:-1]) | (codes[1:] != codes[:-1])):
            return order
    bits = np.uint64(clusters.count.bit_length())
    order = np.argsort(clusters.codes.astype(np.uint64) << (64 - bits) | keys() >> bits)
    if times is not None:
        order = order[stable_order(np.unique(times, return_inverse=True)[1][order])]
        order = order[stable_order(clusters.codes[order])]
    return order
