"""The records that a likelihood is taken over, and the values that it is taken at."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastresid.engine.binding.batch import Batch, shift
from fastresid.engine.binding.job import Job
from fastresid.engine.device.runtime import per_record
from fastresid.engine.execution.blocks import Effect, Load
from fastresid.io.values.partition import Partition, stable_order
from fastresid.kernels.families.base import Data
from fastresid.kernels.posterior import HOIST_LIMIT
from fastresid.kernels.scene import Cargo
from fastresid.memory import pooled
from fastresid.model.covariance import Roots

Columns = Sequence[np.ndarray | None]  # None is a column of ones
_MANY, _WIDEST = 50_000, 12  # so many records in clusters this small repay a kernel of their own
_STRETCH = 1 << 12  # records that are stacked at a time: for more, BLAS would wake threads that then spin


class Values(NamedTuple):
    """Each array has a row for each group."""

    coefficients: np.ndarray
    roots: list[np.ndarray]  # of each factor; a single row serves all groups
    parameters: dict[str, np.ndarray]  # those of the family that the records do not carry

    @staticmethod
    def of(batch: Batch) -> "Values":
        """The model's own. The batch's predictor and data already hold all but the roots."""
        return Values(np.empty((len(batch.status), 0)), [factor.root for factor in batch.factors], {})


class Terms(NamedTuple):
    """Of one grouping factor."""

    clusters: Partition
    z: Columns

    def shift(self, effects: np.ndarray) -> np.ndarray:
        """What effects of shape (terms, ..., clusters) add to each record's predictor."""
        return shift(self.clusters, self.z, effects)


@dataclasses.dataclass
class Sample:
    """Records in the order of their groups."""

    job: Job
    d: Data
    offset: np.ndarray
    x: Columns
    factors: list[Terms]
    groups: Partition
    index: np.ndarray  # of each part of `groups`, its row in `Values`
    whole: int = 0  # if not 0, the size of the largest cluster, which is then the width of every strip
    places: np.ndarray | None = None  # of its records in the batch; None if they are all there, in order

    @staticmethod
    def of(batch: Batch, *, sort: bool = True) -> "Sample":
        """Sorted once, so that no evaluation need sort. Only `lots` and `gram` rely on it."""
        factors = [Terms(factor.clusters, factor.z) for factor in batch.factors]
        sample = Sample(batch.job, batch.data, batch.eta, batch.x, factors, batch.groups, batch.live)
        if len(factors) == 1 and batch.n >= _MANY:
            sizes = factors[0].clusters.sizes
            sample.whole = int(sizes.max()) if sizes.max() <= min(_WIDEST, 2 * sizes.mean()) else 0
        if not sort:
            return sample
        order = factors[sample.lead].clusters.order if factors else None
        if order is not None and batch.groups.count > 1:
            order = order[stable_order(batch.groups.codes[order])]
        order = batch.groups.order if order is None else order
        return sample if order is None else sample.only(order)

    @property
    def n(self) -> int:
        return len(self.offset)

    @property
    def lead(self) -> int:
        """The factor with the most effects."""
        return int(np.argmax([factor.clusters.count * len(factor.z) for factor in self.factors]))

    def only(self, rows: np.ndarray) -> "Sample":
        def take(tree: Any) -> Any:
            return per_record(lambda x: x.take(rows), tree)

        groups, kept = self.groups.only(rows)
        factors = [Terms(factor.clusters.only(rows)[0], take(factor.z)) for factor in self.factors]
        d, offset, x = take((self.d, self.offset, self.x))
        places = rows if self.places is None else self.places.take(rows)
        return Sample(self.job, d, offset, x, factors, groups, self.index[kept], self.whole, places)

    def where(self, parts: Partition, chosen: np.ndarray) -> "Sample":
        """The records of the chosen parts."""
        return self if chosen.all() else self.only(np.flatnonzero(parts.spread(chosen)))

    def lots(self, records: int, groups: int) -> list[Callable[[], "Sample"]]:
        """Functions that each give some consecutive groups: about so many records, and at most so many groups."""
        number = self.groups.first // records + np.arange(self.groups.count) // groups
        starts = self.groups.first[np.unique(number, return_index=True)[1]].tolist()
        spans = zip(starts, [*starts[1:], self.n], strict=True)
        return [lambda span=span: self if len(starts) == 1 else self.only(np.arange(*span)) for span in spans]  # type: ignore[misc]

    def rows_of(self, parts: Partition) -> np.ndarray:
        """For each part, its group's row in `Values`."""
        return self.index[self.groups.at(parts.first)]

    def spread(self, values: np.ndarray) -> Any:
        """From a value for each row of `Values`."""
        return self.groups.spread(values[self.index]) if self.job.by else values[0]

    def load(self, values: Values) -> Load:
        eta = pooled(self.n)
        eta[:] = self.offset
        for x, beta in zip(self.x, values.coefficients.T, strict=True):
            eta += self.spread(beta) if x is None else self.spread(beta) * x
        d = self.d._replace(parameters=self.d.parameters | {k: self.spread(v) for k, v in values.parameters.items()})
        return Load(self.job, Cargo(d, eta), self.job.link.uses_exp and bool(max(eta.max(), -eta.min()) < HOIST_LIMIT))

    def effects(self, values: Values) -> list[Effect]:
        return [
            Effect(clusters, z, Roots(root, self.rows_of(clusters) if len(root) > 1 else np.zeros(clusters.count, int)))
            for (clusters, z), root in zip(self.factors, values.roots, strict=True)
        ]

    def total(self, parts: Partition, sums: np.ndarray, count: int) -> np.ndarray:
        """Sums with a row for each part, added up into `count` rows of `Values`."""
        out = np.zeros((count, *sums.shape[1:]))
        np.add.at(out, self.rows_of(parts), sums)
        return out

    def gram(self, left: Columns, right: Columns, count: int) -> np.ndarray:
        """(count, left, right): each group's sums of products."""
        pieces = self.groups.in_pieces(_STRETCH)
        out, rows, ends = np.zeros((count, len(left), len(right))), self.rows_of(pieces), pieces.first + pieces.sizes
        for chunk in np.split(np.arange(pieces.count), np.flatnonzero(np.diff(pieces.first // _STRETCH)) + 1):
            low, high = pieces.first[chunk[0]], ends[chunk[-1]]
            a, b = (_stacked(columns, low, high) for columns in (left, right))
            for row, start, end in zip(rows[chunk], pieces.first[chunk] - low, ends[chunk] - low, strict=True):
                out[row] += a[:, start:end] @ b[:, start:end].T
        return out


def _stacked(columns: Columns, low: int, high: int) -> np.ndarray:
    out = np.ones((len(columns), high - low))
    for row, values in zip(out, columns, strict=True):
        if values is not None:
            row[:] = values[low:high]
    return out
