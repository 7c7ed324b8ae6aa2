"""Laplace's approximation to the likelihood, and its score. For a linear Gaussian model it is exact."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from fastresid.engine.execution.blocks import Load
from fastresid.engine.execution.layout import units_of
from fastresid.engine.execution.modes import highest_modes
from fastresid.engine.likelihood.precision import Pattern, Precision, other_effects
from fastresid.engine.likelihood.sample import Sample, Terms, Values
from fastresid.io.values.partition import Partition
from fastresid.kernels.families.base import is_linear_gaussian
from fastresid.kernels.likelihood.clusters import Free, Likelihood
from fastresid.kernels.likelihood.tile import record_derivatives

MAX_CROSSED = 6000  # effects of one unit outside its largest factor
_ENTRIES = 1 << 22  # of the dense matrices of units that are done together
_STALE = 0.6  # once no more than this share of the groups is wanted, the others are dropped


class Restriction(NamedTuple):
    """What REML needs: the information on the coefficients, and its slope in each other parameter."""

    information: Any
    slopes: Any


class Sums(NamedTuple):
    """By group. Those of a group's parts add up."""

    likelihood: Likelihood
    restriction: Restriction | None = None

    def restricted(self) -> Likelihood:
        """With the coefficients integrated out under a flat prior, if that was asked for."""
        if self.restriction is None:
            return self.likelihood
        (value, score, _), (information, slopes) = self.likelihood, self.restriction
        size = information.shape[-1]
        usable = np.isfinite(information).all(axis=(1, 2))
        sign, log_determinant = np.linalg.slogdet(np.where(usable[:, None, None], information, 0.0))
        inverse = np.linalg.inv(np.where(sign[:, None, None] > 0, information, np.eye(size)))
        score = score - np.pad(np.einsum("gij,gkij->gk", inverse, slopes), ((0, 0), (size, 0))) / 2
        return Likelihood(
            np.where(sign > 0, value + (size * math.log(2 * math.pi) - log_determinant) / 2, np.nan), score
        )


def units_in(sample: Sample) -> Partition:
    return units_of([factor.clusters for factor in sample.factors], sample.groups)


def crowded(sample: Sample) -> dict[int, int]:
    """The groups that are past the limit, with their number of effects."""
    units = units_in(sample)
    counts = other_effects(sample, units, sample.lead)
    return dict(zip(*(x[counts > MAX_CROSSED].tolist() for x in (sample.rows_of(units), counts)), strict=True))


class Lot:
    """Units of about one size. It keeps its modes, as the start for the next values."""

    def __init__(self, sample: Sample, units: Partition, lead: int) -> None:
        self.sample, self.units, self.pattern = sample, units, Pattern(sample, units, lead)
        self._u = np.zeros(self.pattern.size)
        self._z = [[1.0 if z is None else z for z in factor.z] for factor in sample.factors]
        sizes = np.cumsum([0, *(len(self._z[k]) for k in self.pattern.order)])
        self._first_term = dict(zip(self.pattern.order, sizes.tolist(), strict=False))

    def _loadings(self, values: Values) -> np.ndarray:
        """What each part of u adds to each record's predictor."""
        out, sample = np.zeros(self.pattern.of_records.shape), self.sample
        for k, root in enumerate(values.roots):
            for row, column in zip(*np.nonzero(root.any(axis=0)), strict=True):
                entry = sample.spread(root[:, row, column]) if len(root) > 1 else root[0, row, column]
                out[self._first_term[k] + column] += entry * self._z[k][row]
        return out

    def _modes(self, load: Load, values: Values) -> np.ndarray:
        """NaN where they are not found. A linear Gaussian model needs only the Newton step that all take later."""
        job, places, u = self.sample.job, self.pattern.effects, self._u.copy()
        if not is_linear_gaussian(job.family, job.link):
            effects = [own._replace(start=u[places[k]]) for k, own in enumerate(self.sample.effects(values))]
            for k, found in enumerate(highest_modes(load, effects, self.sample.groups)[0]):
                u[places[k]] = np.where(found.converged, found.u, np.nan)
        return u

    def _derivatives(self, load: Load, shift: np.ndarray, free: Free | None) -> dict[tuple[int, ...], np.ndarray]:
        job, keys = self.sample.job, free.keys if free else ()
        orders: list[tuple[int, ...]] = [(), (0,), (0, 0), *([(0, 0, 0)] if free else [])]
        orders += [(*[0] * times, k + 1) for k in range(len(keys)) for times in range(3)]
        static, (d, eta, _) = (job.family, job.link, keys, tuple(orders)), load.records
        return dict(
            zip(orders, job.runtime.over_records(record_derivatives, static, len(eta), d, eta + shift), strict=True)
        )

    def evaluate(self, values: Values, free: Free | None, *, reml: bool = False) -> tuple[np.ndarray, Sums]:
        """Each unit's log-likelihood, and the sums by group."""
        sample, pattern, count = self.sample, self.pattern, len(values.coefficients)
        load, a = sample.load(values), self._loadings(values)
        u = self._modes(load, values)
        of = self._derivatives(load, (a * u[pattern.of_records]).sum(axis=0), free)
        precision = Precision(pattern, a, -of[0, 0])
        # One exact Newton step takes the modes' error out of the score, whose differences give the information.
        step = precision.solve(pattern.gather(a * of[0,]) - u)
        u += step
        of = self._derivatives(load, (a * u[pattern.of_records]).sum(axis=0), free)
        self._u = np.where(np.isfinite(u), u, 0.0)
        by_unit = (
            self.units.sum(of[()])
            - (np.bincount(pattern.unit, u * u, self.units.count) + precision.log_determinants) / 2
        )
        value = sample.total(self.units, by_unit, count)
        if free is None:
            return by_unit, Sums(Likelihood(value))
        score = self._score(free, precision, u, of, count)
        return by_unit, Sums(Likelihood(value, score), self._restriction(free, precision, of, count) if reml else None)

    def _score(self, free: Free, precision: Precision, u: np.ndarray, of: dict[Any, np.ndarray], count: int) -> Any:
        """Each parameter acts directly, through the log determinant, and on that again by moving the modes."""
        pattern, a, inverse = self.pattern, precision.loadings, precision.of_records()
        variance = (a * inverse).sum(axis=0)  # of each record's predictor under the posterior
        skew = of[0, 0, 0] * variance / 2
        adjoint = precision.solve(pattern.gather(a * skew))[pattern.of_records]
        drift = (a * adjoint).sum(axis=0)
        in_predictor = of[0,] + skew + of[0, 0] * drift
        in_loadings = in_predictor * u[pattern.of_records] + of[0,] * adjoint + of[0, 0] * inverse
        others = [self._z[k][row] * in_loadings[self._first_term[k] + column] for k, row, column in free.entries]
        others += [of[k,] + of[0, k] * drift + of[0, 0, k] * variance / 2 for k in range(1, len(free.keys) + 1)]
        sums = self.sample.gram(self.sample.x, [in_predictor], count), self.sample.gram(others, [None], count)
        return np.concatenate(sums, axis=1)[:, :, 0]

    def _restriction(self, free: Free, precision: Precision, of: dict[Any, np.ndarray], count: int) -> Restriction:
        """Each covariate is regressed on the effects, as the outcome is. Its residuals give X' V^-1 X."""
        sample, pattern, a, weights = self.sample, self.pattern, precision.loadings, -of[0, 0]
        x = [1.0 if column is None else column for column in sample.x]
        effects = [precision.solve(pattern.gather(a * (weights * column))) for column in x]
        left = [column - (a * own[pattern.of_records]).sum(axis=0) for column, own in zip(x, effects, strict=True)]
        weighted, slopes = [weights * column for column in left], []
        for k, row, column in free.entries:
            moved = [self._z[k][row] * own[pattern.of_records[self._first_term[k] + column]] for own in effects]
            half = sample.gram(weighted, moved, count)
            slopes.append(-half - half.transpose(0, 2, 1))
        slopes += [
            sample.gram([-of[0, 0, k + 1] * column for column in left], left, count) for k in range(len(free.keys))
        ]
        size = len(x)
        return Restriction(
            sample.gram(weighted, sample.x, count), np.reshape(slopes, (len(slopes), count, size, size)).swapaxes(0, 1)
        )


def lots(sample: Sample) -> Iterator[tuple[np.ndarray, Lot]]:
    """Each lot, after the numbers of its units."""
    units, lead = units_in(sample), sample.lead
    sizes = np.ceil(np.log2(other_effects(sample, units, lead) + 1)).astype(int)
    for size in np.unique(sizes).tolist():
        alike = np.flatnonzero(sizes == size)
        for chosen in np.array_split(alike, min(len(alike), (len(alike) * 4**size) // _ENTRIES + 1)):
            if len(chosen) == units.count:
                yield chosen, Lot(sample, units, lead)
            else:
                rows = np.flatnonzero(units.spread(np.isin(np.arange(units.count), chosen)))
                yield chosen, Lot(sample.only(rows), units.only(rows)[0], lead)


class Laplace:
    """A sample's likelihood at one set of values after another."""

    def __init__(self, sample: Sample) -> None:
        # Without random effects, one that has no variance leaves the algebra as it is.
        factors = sample.factors or [Terms(sample.groups, [None])]
        self._sample, self._held, self._lots = (
            dataclasses.replace(sample, factors=factors),
            np.zeros(sample.groups.count, bool),
            list[Lot](),
        )

    def by_group(self, values: Values, free: Free, wanted: np.ndarray, *, reml: bool) -> Sums:
        """For the rows of `values` that are wanted, and perhaps others."""
        wanted = wanted[self._sample.index]
        wanted[0] |= not wanted.any()  # so that there are sums of the right shapes
        if (wanted & ~self._held).any() or wanted.sum() <= _STALE * self._held.sum():
            self._held, self._lots = wanted, [lot for _, lot in lots(self._sample.where(self._sample.groups, wanted))]
        return jax.tree.map(
            lambda *parts: sum(parts), *(lot.evaluate(values, free, reml=reml)[1] for lot in self._lots)
        )
