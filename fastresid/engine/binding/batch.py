"""A batch of records bound to a model, as arrays that the kernels can take."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastresid.engine.binding.covariates import Covariate
from fastresid.engine.binding.design import Levels
from fastresid.engine.binding.job import Job
from fastresid.engine.binding.keys import Clusters, Keys, hash_labels
from fastresid.engine.binding.ordering import in_sequence
from fastresid.engine.device.runtime import per_record
from fastresid.errors import FastresidError
from fastresid.io.values.labels import describe
from fastresid.io.values.partition import Partition
from fastresid.kernels.families.base import Data, without_weights
from fastresid.kernels.numerics.matrices import is_long
from fastresid.model.covariance import Roots

OK = "ok"
_STRETCH = 1024  # records whose terms stay in cache


class Unsound(Exception):
    """Among the values that were taken on trust, one may be missing or not allowed."""


def shift(clusters: Partition, z: Sequence[np.ndarray | None], effects: np.ndarray) -> np.ndarray:
    """What effects of shape (terms, ..., clusters) add to each record's predictor."""
    parts = map(clusters.spread, effects)
    return functools.reduce(np.add, (b if x is None else x * b for x, b in zip(z, parts, strict=True)))


@dataclasses.dataclass
class Grouping:
    """One grouping factor, over the records in use."""

    name: str
    terms: list[str]
    columns: pa.Table  # each record's labels
    clusters: Partition
    z: list[np.ndarray | None]  # each term's values; None for an intercept. A long effect's indicators are boolean.
    root: np.ndarray  # of the covariance: (sets, terms, terms), with one set or one for each group
    supplied: list[np.ndarray | None]  # each term's modes by record, where the user gave them
    groups: Partition | None = None  # of the clusters, once it is needed

    @functools.cached_property
    def labels(self) -> pa.Table:
        return self.columns.take(self.clusters.first)

    def only(self, rows: np.ndarray) -> "Grouping":
        z, supplied = per_record(lambda x: x[rows], (self.z, self.supplied))
        return Grouping(
            self.name, self.terms, self.columns.take(rows), self.clusters.only(rows)[0], z, self.root, supplied
        )

    def shift(self, modes: np.ndarray) -> np.ndarray:
        return shift(self.clusters, self.z, modes)


@dataclasses.dataclass
class Batch:
    """Records that lack a needed value, or whose group had failed by binding time, are in `table` but not in use."""

    job: Job
    table: pa.Table
    start: int  # input position of the first row
    all_groups: Partition  # of the table's rows
    labels: pa.Table  # of each group
    status: np.ndarray  # of each group: OK, or why it has no result
    n_missing: np.ndarray  # of each group
    counts: dict[str, np.ndarray]  # n_fixed and n_parameters of each group, where the model has them
    levels: Levels
    rows: np.ndarray | None  # the table's rows that are in use; None if all are
    groups: Partition  # of the records in use
    live: np.ndarray  # for each part of `groups`, its place among all groups
    data: Data
    eta: np.ndarray  # the fixed predictor
    x: list[np.ndarray | None]  # each fixed term's values, if the job keeps them; None for an intercept
    factors: list[Grouping]
    covariates: dict[str, Covariate]
    times: np.ndarray | None  # of the model's `order` column, if the job needs it
    trusted: bool  # whether the device has yet to check its outcomes and predictors
    doubts: list[tuple[int, str]] = dataclasses.field(default_factory=list)  # supplied modes: how many, and the first
    before: int = 0  # rows of the first group that earlier batches held
    unfinished: bool = False  # whether the next batch goes on with this one's group

    @functools.cached_property
    def keys(self) -> Keys:
        factors = [Clusters(factor.name, factor.labels, factor.clusters) for factor in self.factors]
        groups = hash_labels(self.labels.columns, len(self.status))[self.live]
        places = None if factors else self.in_use(self.all_groups.ranks()) + self.before
        return Keys(self.job.seed, groups, self.groups, (self.data.y, self.eta), factors, places)

    @functools.cached_property
    def sequence(self) -> np.ndarray | None:
        """The records sorted by the first factor's clusters, and in order within each; None if they already are."""
        return in_sequence(self.factors[0].clusters, self.times, lambda: self.keys.records("ordering"))

    @functools.cached_property
    def distribution(self) -> Data:
        """The data with any weights absorbed into the family's parameter."""
        return without_weights(self.job.family, self.data)

    @functools.cached_property
    def eta_range(self) -> tuple[float, float]:
        return self.eta.min(), self.eta.max()

    @property
    def n(self) -> int:
        return len(self.eta)

    @property
    def partial(self) -> bool:
        """Whether it holds only a part of its group."""
        return bool(self.before or self.unfinished)

    def only(self, chosen: np.ndarray) -> "Batch":
        """The same table and statuses, with only the chosen groups' records in use."""
        if chosen[self.live].all():
            return self
        rows = np.flatnonzero(self.groups.spread(chosen[self.live]))
        groups, kept = self.groups.only(rows)
        data, eta, x, times = per_record(lambda values: values[rows], (self.data, self.eta, self.x, self.times))
        return dataclasses.replace(
            self,
            rows=rows if self.rows is None else self.rows[rows],
            groups=groups,
            live=self.live[kept],
            data=data,
            eta=eta,
            x=x,
            factors=[factor.only(rows) for factor in self.factors],
            covariates={name: covariate.take(rows) for name, covariate in self.covariates.items()},
            times=times,
        )

    def in_use(self, values: Any) -> Any:
        """The records in use, from an array over the table's rows."""
        return values if self.rows is None else values.take(self.rows)

    def locate(self, record: int) -> str:
        return self.job.source.locate(self.start + int(record if self.rows is None else self.rows[record]))

    def name(self, group: int) -> str:
        return describe(self.labels, group)

    def by_group(self, values: np.ndarray) -> np.ndarray:
        """A value for each part of `groups`, as one for each group: zero where no record is in use."""
        out = np.zeros((*values.shape[:-1], len(self.status)), values.dtype)
        out[..., self.live] = values
        return out

    def sum_clusters(self, factor: Grouping, values: np.ndarray, operation: np.ufunc = np.add) -> np.ndarray:
        """A value for each cluster, reduced to one for each group."""
        if factor.groups is None:
            factor.groups = Partition.of([pa.array(self.groups.at(factor.clusters.first))], factor.clusters.count)
        return self.by_group(factor.groups.reduce(operation, values, np.float64))

    def count_clusters(self, factor: Grouping) -> np.ndarray:
        """In each group."""
        return self.by_group(np.bincount(self.groups.at(factor.clusters.first), minlength=self.groups.count) * 1.0)

    def reasons(self, records: np.ndarray, words: Callable[[int], str]) -> dict[int, str]:
        """For each group with a record in the mask, words about the first."""
        return {int(self.live[part]): words(record) for part, record in self.groups.first_where(records).items()}

    def fail(self, reasons: dict[int, str]) -> None:
        for group, reason in reasons.items():
            if self.status[group] == OK:
                self.status[group] = reason

    def fail_inexact(self, target: str, records: np.ndarray) -> None:
        words = f"inexact: the {target} distribution in {{}} is too extreme to compute accurately".format
        self.fail(self.reasons(records, lambda record: words(self.locate(record))))

    def reject(self, records: np.ndarray, words: Callable[[int], str]) -> None:
        """Refuse the input for the first record in the mask, or in a lenient job fail each group that has one."""
        if not self.job.lenient:
            raise FastresidError(words(int(records.argmax())))
        self.fail(self.reasons(records, lambda record: "invalid records: " + words(record)))

    def cluster_roots(self, factor: Grouping, matrices: np.ndarray | None = None) -> Roots:
        """The factor's roots, or other `matrices` of their shape, for each cluster."""
        return self._roots(factor.root if matrices is None else matrices, factor.clusters.first)

    def _roots(self, matrices: np.ndarray, records: np.ndarray) -> Roots:
        shared = len(matrices) == 1
        return Roots(matrices, np.broadcast_to(0, len(records)) if shared else self.live[self.groups.at(records)])

    def _long_sd(self, factor: Grouping) -> np.ndarray:
        """The length of z' root for each record, a few records at a time."""
        sd, transposed = np.empty(self.n), np.ascontiguousarray(factor.root.transpose(0, 2, 1))
        for start in range(0, self.n, _STRETCH):
            rows = np.arange(start, min(start + _STRETCH, self.n))
            z = np.array([np.ones(len(rows)) if x is None else x[start : start + _STRETCH] for x in factor.z], float)
            sd[rows] = np.linalg.norm(self._roots(transposed, rows).times(z), axis=0)
        return sd

    def _loadings(self, factor: Grouping) -> list[Any]:
        """For each record, what each of some independent standard normal scores adds to the predictor."""
        if is_long(len(factor.z)):
            return [self._long_sd(factor)]

        def entry(i: int, k: int) -> Any:
            values = factor.root[:, i, k]
            value = self.groups.spread(values[self.live]) if len(values) > 1 else values[0]
            return value if factor.z[i] is None else value * factor.z[i]

        q = len(factor.z)
        return [functools.reduce(np.add, (entry(i, k) for i in range(q))) for k in range(q)]

    @functools.cached_property
    def sd(self) -> Any:
        """Of each record's predictor over new clusters; one number if it is the same for all."""
        loadings = [loading for factor in self.factors for loading in self._loadings(factor)]
        if len(loadings) == 1:
            return np.abs(loadings[0])
        return np.sqrt(sum((loading * loading for loading in loadings), np.float64(0)))
