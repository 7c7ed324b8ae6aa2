"""The order of records within a cluster: by the model's `order` column, and at random without one or within ties."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.engine.batch import Batch
from fastresid.engine.partition import stable_order
from fastresid.errors import FastresidError
from fastresid.io.columns import decoded, is_number, is_text


def _times(name: str, column: pa.Array) -> np.ndarray:
    """Numbers that sort as the column does."""
    if pa.types.is_dictionary(column.type) and column.type.ordered:
        return column.indices.to_numpy()
    column = decoded(column)
    if is_text(column.type):
        for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
            try:
                return _times(name, column.cast(kind))
            except pa.ArrowInvalid:
                continue
        raise FastresidError(
            f"The order column {name!r} holds text (first {column[0].as_py()!r}), whose order is unknown. "
            "Use numbers, ISO dates or an ordered factor."
        )
    return (column if is_number(column.type) else pc.rank(column, tiebreaker="dense")).to_numpy()


def sequence(batch: Batch) -> np.ndarray | None:
    """The records in use, sorted by the first factor's clusters and in order within each; None if they already are."""
    clusters, name = batch.factors[0].clusters, batch.job.model.order
    order, times = clusters.order, None
    if name:
        times = _times(name, batch.values[name])
        codes, values = (clusters.codes, times) if order is None else (clusters.codes[order], times[order])
        if np.all((values[1:] > values[:-1]) | (codes[1:] != codes[:-1])):
            return order
    bits = np.uint64(clusters.count.bit_length())
    order = np.argsort(clusters.codes.astype(np.uint64) << (64 - bits) | batch.keys.records("ordering") >> bits)
    if times is not None:
        order = order[stable_order(np.unique(times, return_inverse=True)[1][order])]
        order = order[stable_order(clusters.codes[order])]
    return order
