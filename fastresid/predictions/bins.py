"""Bins of time within strata, and percentiles within those."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from fastresid.errors import FastresidError
from fastresid.io.values.labels import describe, label_text
from fastresid.io.values.partition import Partition, stable_order
from fastresid.predictions.reading.candidate import finite
from fastresid.resources import whole_number

MAX_BINS, _MAX_OVER_STRATA = 200, 2000
_MOST_TIMES = 15  # that get a bin each
_RECORDS_PER_BIN, _MOST_AUTOMATIC = 15, 10  # when the number of bins is not given
_MOST_SHIFT = 0.4  # of a bin's records, by which an edge may move to find a gap


def _clumps(x: np.ndarray) -> np.ndarray | None:
    """Edges between nominal sampling times, if the records lie in a few clumps of like size around such times."""
    x, near = np.sort(x), max(len(x) // 30, 4)
    # A record ends a clump if the gap after it is wider than the span of the `near` records on either side.
    last = np.arange(near, len(x) - near - 1)
    last = last[x[last + 1] - x[last] > np.maximum(x[last] - x[last - near], x[last + 1 + near] - x[last + 1])]
    sizes = np.diff([-1, *last, len(x) - 1])
    if not 3 <= len(sizes) <= _MOST_TIMES or sizes.max() > 2 * sizes.mean():
        return None
    return np.array([x[0], *(x[last] + x[last + 1]) / 2, x[-1]])


def _automatic(x: np.ndarray, count: int | None) -> np.ndarray:
    """Edges for bins of about equal counts. Each moves to the widest gap nearby, to keep a sampling time whole."""
    values, sizes = np.unique(x, return_counts=True)
    if len(values) == 1:
        return values[0] + np.array([-0.5, 0.5]) * max(1, abs(values[0]) * 1e-6)
    cuts: Sequence[int] | np.ndarray = np.arange(len(values) - 1)  # a cut at k falls after values[k]
    if len(values) > (count or min(_MOST_TIMES, max(len(x) // 3, 2))):  # else each sampling time is a bin
        if not count and (edges := _clumps(x)) is not None:
            return edges
        count = count or int(np.clip(len(x) // _RECORDS_PER_BIN, 1, _MOST_AUTOMATIC))
        below, gaps = np.cumsum(sizes)[:-1] * count / len(x), np.diff(values)
        distances = (np.abs(below - k) for k in range(1, count))
        cuts = sorted({int(np.argmax(gaps * (far <= max(_MOST_SHIFT, far.min())))) for far in distances})
    cuts = np.array(cuts, int)
    return np.unique([values[0], *(values[cuts] + values[cuts + 1]) / 2, values[-1]])


def bin_edges(x: np.ndarray, bins: int | Sequence[float] | None) -> np.ndarray:
    if bins is None or not isinstance(bins, Sequence | np.ndarray) or isinstance(bins, str):
        return _automatic(x, None if bins is None else whole_number("bins", bins, 1, MAX_BINS))
    edges = np.array([finite("A bin edge", edge) for edge in bins[: MAX_BINS + 2]])
    if not 2 <= len(edges) <= MAX_BINS + 1 or np.any(np.diff(edges) <= 0):
        raise FastresidError(f"The bin edges must be from 2 to {MAX_BINS + 1} increasing numbers, as 0,2,6,24.")
    return edges


def percentiles_of_sorted(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """R's type 7, along the last axis. One that needs a value of minus infinity is NaN."""
    position = np.round(shares * (values.shape[-1] - 1), 9)  # 0.55 * 100 must not reach for the next value
    low, high = values[..., np.floor(position).astype(int)], values[..., np.ceil(position).astype(int)]
    with np.errstate(invalid="ignore"):
        return low + (high - low) * (position % 1)


class StratumBins:
    """The records within the edges, by stratum and bin. A bin holds its left edge, and the last its right edge too."""

    def __init__(self, x: np.ndarray, edges: np.ndarray, labels: Mapping[str, pa.Array], *, has_endpoint: bool) -> None:
        self.edges, self._has_endpoint = edges, has_endpoint
        self.inside = inside = np.flatnonzero((x >= edges[0]) & (x <= edges[-1]))
        if not len(inside):
            raise FastresidError(f"No record is within the bins: they run from {x.min():g} to {x.max():g}. Widen them.")
        self.x, labels = x[inside], {name: values.take(inside) for name, values in labels.items()}
        strata, bins = Partition.of(list(labels.values()), len(inside)), len(edges) - 1
        own_bin = np.minimum(np.searchsorted(edges, self.x, "right") - 1, bins - 1)
        codes, self.of_record, self.sizes = np.unique(
            strata.codes.astype(int) * bins + own_bin, return_inverse=True, return_counts=True
        )
        if len(codes) > _MAX_OVER_STRATA:
            raise FastresidError(
                f"The strata and bins make {len(codes):,} cells, over the limit of {_MAX_OVER_STRATA:,}. "
                "Stratify by columns with fewer values."
            )
        self.count, (self.stratum, self.bin) = len(codes), np.divmod(codes, bins)
        self.labels = pa.table({name: values.take(strata.first) for name, values in labels.items()})
        self._order, self._starts = inside[stable_order(self.of_record)], np.cumsum(self.sizes) - self.sizes
        self.middle = self.medians(x)

    def percentiles(self, values: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """From rows with a value for each observation, an array by row, share and bin."""
        grouped = np.split(values.take(self._order, axis=-1), self._starts[1:], axis=-1)
        for one_bin in grouped:
            one_bin.sort(axis=-1)
        return np.stack([percentiles_of_sorted(one_bin, shares) for one_bin in grouped], axis=-1)

    def medians(self, values: np.ndarray) -> np.ndarray:
        return self.percentiles(values, np.array([0.5]))[0]

    def shares(self, marked: np.ndarray) -> np.ndarray:
        return np.add.reduceat(marked.take(self._order, axis=-1), self._starts, axis=-1, dtype=np.int64) / self.sizes

    @property
    def endpoints(self) -> list[str | None]:
        """Of each stratum."""
        return label_text(self.labels[0]).to_pylist() if self._has_endpoint else [None] * (self.stratum[-1] + 1)

    def strata_of(self, endpoint: str | None) -> list[int]:
        return [k for k, own in enumerate(self.endpoints) if own == endpoint]

    def describe(self, stratum: int) -> str:
        first = 1 if self._has_endpoint else 0  # a figure names its endpoint in the title
        return describe(self.labels.select(range(first, self.labels.num_columns)), stratum)
