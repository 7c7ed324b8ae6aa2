"""A part's records at the values that they are judged at, and pieces of them with observed or simulated outcomes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from fastresid.engine.binding.covariates import Covariate
from fastresid.engine.binding.job import Job
from fastresid.engine.binding.keys import hash_numbers
from fastresid.engine.device.runtime import per_record
from fastresid.engine.execution import sampling
from fastresid.engine.execution.layout import bounds_of, ranks, units_of
from fastresid.engine.likelihood.sample import Sample, Terms, Values
from fastresid.glmm.checks.covariates import Scale, Standard
from fastresid.glmm.fitting.groups import Part
from fastresid.io.values.partition import Partition
from fastresid.kernels import draws
from fastresid.kernels.families.base import without_weights

PREDICTOR = ""  # the fixed predictor's name among the covariates; no column has it
_ABSENT = np.pi  # stands for a missing number in a key


def covariate_of(part: Part, sample: Sample, name: str) -> Covariate:
    if name == PREDICTOR:
        return Covariate(sample.offset, None)
    covariate = part.batch.covariates[name]
    return covariate if sample.places is None else covariate.take(sample.places)


def settled(part: Part, values: Values) -> Sample:
    """The part's sample with its whole fixed predictor as the offset, and with the family's parameters in its data."""
    d, eta, _ = part.sample.load(values).records
    return dataclasses.replace(part.sample, offset=eta, d=without_weights(part.sample.job.family, d), whole=0)


class Records:
    """They are sorted by unit, and then by the lead factor. Without random effects each record is a unit.

    If `linked`, a check looks across clusters, so that a whole group is one unit.
    """

    def __init__(self, part: Part, values: Values, scales: dict[str, Scale], *, linked: bool) -> None:
        self.batch, self.roots, self.scales, sample = part.batch, values.roots, scales, settled(part, values)
        self.lead = sample.lead if sample.factors else 0
        if sample.factors and (order := sample.factors[self.lead].clusters.order) is not None:
            sample = sample.only(order)
        self.sample, self.units = sample, self.units_of(sample, linked=linked)
        if self.units.order is not None:
            self.sample = sample.only(self.units.order)
            self.units = self.units_of(self.sample, linked=linked)
        self.rows = self.sample.rows_of(self.units)  # of each unit's group
        self.covariates = {name: covariate_of(part, self.sample, name) for name in scales}
        self.standard = {name: scale.standard(self.sample, self.covariates[name]) for name, scale in scales.items()}
        self.inputs: list[Any] = []  # by record, for each check

    @staticmethod
    def units_of(sample: Sample, *, linked: bool) -> Partition:
        if linked:
            return sample.groups
        factors = [factor.clusters for factor in sample.factors]
        return units_of(factors, sample.groups) if factors else Partition(np.arange(sample.n + 1))

    def places(self, records: np.ndarray) -> np.ndarray:
        """In the batch."""
        return records if self.sample.places is None else self.sample.places[records]

    @functools.cached_property
    def times(self) -> np.ndarray | None:
        times = self.batch.times
        return times if times is None or self.sample.places is None else times[self.sample.places]

    @functools.cached_property
    def importance(self) -> np.ndarray:
        """Of each unit, as a power of 4: how much more than others it needs simulating, for its rare covariates."""
        leverage = [scale.leverage(self.sample, self.standard[name]) for name, scale in self.scales.items()]
        mean = self.units.sum(functools.reduce(np.fmax, leverage, np.ones(self.sample.n))) / self.units.sizes
        return 4.0 ** np.floor(np.log2(mean) / 2 + 0.49)

    def cluster_keys(self, k: int, records: np.ndarray) -> np.ndarray:
        """For each of some records, the key of its cluster in factor k."""
        return self._cluster_keys[k][self.batch.factors[k].clusters.at(self.places(records))]

    @functools.cached_property
    def _cluster_keys(self) -> list[np.ndarray]:
        return [self.batch.keys.clusters(factor.name, "checking") for factor in self.batch.factors]

    def record_keys(self, records: np.ndarray) -> np.ndarray:
        """For the records of whole units. They rest on what the records hold, and not on the order of the rows."""
        batch, places = self.batch, self.places(records)
        given = jax.tree.leaves((batch.data, batch.eta, batch.x, [factor.z for factor in batch.factors]))
        content = [x[places] for x in given if x.ndim]
        for name in batch.covariates:  # in one form, whatever forms the other groups have it in
            numbers, level = self.covariates[name].numbers, self.standard[name].level
            values = np.full(len(records), _ABSENT) if numbers is None else np.nan_to_num(numbers[records], nan=_ABSENT)
            content.append(values if level is None else values + level[records])
        keys = hash_numbers(content) + batch.keys.groups("checking")[batch.groups.at(places)]
        keys = draws.mix(sum((self.cluster_keys(k, records) for k in range(len(batch.factors))), keys))
        # Times tell records apart by their order alone, since their codes may depend on other groups.
        order = np.argsort(keys) if self.times is None else np.lexsort((self.times[records], keys))
        bounds = np.flatnonzero(np.r_[True, keys[order[1:]] != keys[order[:-1]], True])
        # Records that are alike in everything may take their numbers in any order. Without clusters, earlier batches
        # may hold more of them.
        sizes = np.diff(bounds)
        earlier = 0 if batch.factors else (batch.before * (sizes > 1)).repeat(sizes)
        keys[order] += (ranks(sizes) + earlier).view(np.uint64)
        return draws.mix(keys)

    @functools.cached_property
    def unit_keys(self) -> np.ndarray:
        if not self.sample.factors:
            return self.units.reduce(np.add, self.record_keys(np.arange(self.sample.n)))
        clusters = self.sample.factors[self.lead].clusters
        keys = np.add.reduceat(self.cluster_keys(self.lead, clusters.first), clusters.at(self.units.first))
        return draws.mix(~keys)  # turned over, or they would be the very numbers that draw the effects

    def of_units(self, units: np.ndarray) -> np.ndarray:
        """Their records, one unit after another."""
        sizes = self.units.sizes[units]
        return np.arange(sizes.sum()) + np.repeat(self.units.first[units] - bounds_of(sizes)[:-1], sizes)

    def piece(self, units: np.ndarray) -> "Piece":
        """Some units, which may recur. Each is a group of the piece's sample."""
        records, sample = self.of_units(units), self.sample
        parts = Partition(bounds_of(self.units.sizes[units]))

        def clusters(own: Partition) -> Partition:
            return parts if own is self.units else Partition.of([pa.array(own.at(records))], len(records), parts)

        d, offset, x, z, inputs, standard = per_record(
            lambda values: values.take(records),
            (sample.d, sample.offset, sample.x, [factor.z for factor in sample.factors], self.inputs, self.standard),
        )
        factors = [Terms(clusters(factor.clusters), own) for factor, own in zip(sample.factors, z, strict=True)]
        return Piece(
            self, records, Sample(sample.job, d, offset, x, factors, parts, self.rows[units]), inputs, standard
        )


@dataclasses.dataclass
class Piece:
    """What is worked on at once."""

    source: Records
    records: np.ndarray  # their places in the source
    sample: Sample
    inputs: Sequence[Any]
    standard: dict[str, Standard]

    def simulate(self, copies: np.ndarray, record_keys: np.ndarray) -> None:
        """Gives it new effects and outcomes, from each unit's number among its copies."""
        sample, job = self.sample, self.sample.job
        effects = sample.effects(Values(np.empty((0, 0)), self.source.roots, {}))

        def draw(k: int, keys: np.ndarray) -> np.ndarray:
            clusters, z = sample.factors[k]
            return effects[k].root.times(new_scores(job, keys, copies[sample.groups.at(clusters.first)], len(z)))

        keys = [self.source.cluster_keys(k, self.records[own.clusters.first]) for k, own in enumerate(sample.factors)]
        eta, _ = sampling.valid_predictors(job, sample.offset, sample.factors, keys, draw)
        keys_of_records = sampling.keys_of_copies(record_keys, sample.groups.spread(copies))
        y = sampling.outcomes(sampling.to_draw(job, sample.d, eta, keys_of_records, range(1)), 1)[0]
        sample.d = sample.d._replace(y=y)


def new_scores(job: Job, keys: np.ndarray, copies: np.ndarray, terms: int) -> np.ndarray:
    """(terms, clusters): the standardised effects of these copies of the clusters that have these keys."""
    keys = sampling.keys_of_copies(keys, copies, terms)
    return job.runtime.over_records(draws.normals, (), len(keys), keys).reshape(terms, -1)  # type: ignore[no-any-return]


def heads(cells: Partition) -> np.ndarray:
    """How many places before each record its cell begins. Unlike the cell's number, this holds in a piece too."""
    return (np.arange(cells.n) - cells.spread(cells.first)).astype(np.int32)
