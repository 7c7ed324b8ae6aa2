"""The posterior precision of all of a sample's random effects, I + A' W A, in a form that can be solved.

The factor with the most effects leads: its clusters' blocks are eliminated one by one. That leaves a dense matrix for
each unit, over the effects of the other factors.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from fastresid.engine.execution.layout import ranks
from fastresid.engine.likelihood.sample import Sample
from fastresid.io.values.partition import Partition, stable_order

_LARGE = 32  # matrices of this order are worth a call to LAPACK each
_HELD = 1 << 21  # entries of a dense product at a time


def other_effects(sample: Sample, units: Partition, lead: int) -> np.ndarray:
    """How many effects each unit has outside the leading factor."""
    counts = np.zeros(units.count, int)
    for k, (clusters, z) in enumerate(sample.factors):
        counts += np.bincount(units.at(clusters.first), minlength=units.count) * len(z) * (k != lead)
    return counts


class Pattern:
    """Which effects act on each record. The leading factor's are numbered first, and then `room` for each unit."""

    def __init__(self, sample: Sample, units: Partition, lead: int) -> None:
        self.units, self.clusters, self.q = units, sample.factors[lead].clusters, len(sample.factors[lead].z)
        self.room, self.leading = int(other_effects(sample, units, lead).max()), self.clusters.count * self.q
        self.size = self.leading + units.count * self.room
        self.order = [lead, *(k for k in range(len(sample.factors)) if k != lead)]
        self.effects = {lead: np.arange(self.leading).reshape(-1, self.q).T}  # of each factor, (terms, clusters)
        taken = np.zeros(units.count, int)
        for k in self.order[1:]:
            (clusters, z), unit = sample.factors[k], units.at(sample.factors[k].clusters.first)
            counts, rank = np.bincount(unit, minlength=units.count), np.empty(clusters.count, int)
            rank[stable_order(unit)] = ranks(counts)
            self.effects[k] = self.leading + unit * self.room + taken[unit] + rank * len(z) + np.arange(len(z))[:, None]
            taken += counts * len(z)
        # A row for each term, factor by factor in that order.
        self.of_records = np.concatenate([sample.factors[k].clusters.spread(self.effects[k]) for k in self.order])
        self.unit = np.concatenate(
            [units.at(self.clusters.first).repeat(self.q), np.arange(units.count).repeat(self.room)]
        )

    def gather(self, values: np.ndarray) -> np.ndarray:
        """By effect, the sums of values of shape (terms, records)."""
        return np.bincount(self.of_records.ravel(), values.ravel(), self.size)

    def matrix(self, values: np.ndarray, *, leading: bool) -> sparse.csr_array:
        """(records, effects), from a row of values for each of the leading terms, or for each of the others."""
        columns = self.of_records[: self.q] if leading else self.of_records[self.q :] - self.leading
        shape = columns.shape[1], self.leading if leading else self.size - self.leading
        return sparse.csr_array(
            (values.T.ravel(), columns.T.ravel(), np.arange(0, columns.size + 1, len(columns))), shape
        )


def _inverted(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their inverses and log determinants. The latter is NaN for one that is not positive definite."""
    size = matrices.shape[-1]
    if size == 1:
        return 1 / matrices, np.log(matrices[:, 0, 0])
    log_determinants = np.zeros(len(matrices))
    if size >= _LARGE:
        for k, matrix in enumerate(matrices):
            root, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
            log_determinants[k] = np.nan if failed else 2 * np.log(root.diagonal()).sum()
            half = lapack.dpotri(root, lower=True, overwrite_c=True)[0]
            matrices[k] = half + np.tril(half, -1).T
        return matrices, log_determinants
    for k in range(size):  # sweeping, which unlike NumPy's routines goes on past a matrix that fails
        column, pivot = matrices[:, k].copy(), matrices[:, k, k, None].copy()
        log_determinants += np.log(pivot[:, 0])
        column[:, k], matrices[:, k], matrices[:, :, k] = -1.0, 0.0, 0.0
        matrices -= column[:, :, None] * (column / pivot)[:, None]
    return -matrices, log_determinants


class Precision:
    """`loadings` is A by term and record, and `weights` is W."""

    def __init__(self, pattern: Pattern, loadings: np.ndarray, weights: np.ndarray) -> None:
        self.pattern, self.loadings, self._weights = pattern, loadings, weights
        q, room, clusters = pattern.q, pattern.room, pattern.clusters
        lead, others = loadings[:q], loadings[q:]
        blocks = np.stack([clusters.sum(lead * (weights * row)) for row in lead]).T + np.eye(q)
        self._inverses, log_determinants = _inverted(blocks)
        self.log_determinants = np.bincount(pattern.unit[: pattern.leading : q], log_determinants, pattern.units.count)
        self._alone = self._times(self._inverses, lead)  # the inverse applied to each record, were there no others
        if not room:
            return
        weighted = pattern.matrix(others * weights, leading=False)
        coupling, self._pull = (pattern.matrix(x, leading=True).T.tocsr() @ weighted for x in (lead, self._alone))
        rest = (pattern.matrix(others, leading=False).T.tocsr() @ weighted - coupling.T.tocsr() @ self._pull).tocoo()
        dense = np.tile(np.eye(room), (pattern.units.count, 1))
        dense[rest.row, rest.col % room] += rest.data
        self._rest, log_determinants = _inverted(dense.reshape(-1, room, room))
        self.log_determinants += log_determinants

    def _times(self, matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Each leading cluster's matrix times its records' vectors."""
        return sum(self.pattern.clusters.spread(matrices[:, :, k].T) * row for k, row in enumerate(vectors))  # type: ignore[return-value]

    def solve(self, vector: np.ndarray) -> np.ndarray:
        leading, rest = np.split(vector, [self.pattern.leading])
        solved = np.einsum("cij,cj->ci", self._inverses, leading.reshape(-1, self.pattern.q)).ravel()
        if not self.pattern.room:
            return solved
        rest = (self._rest @ (rest - self._pull.T @ leading).reshape(-1, self.pattern.room, 1)).ravel()
        return np.concatenate([solved - self._pull @ rest, rest])

    def _stretches(self) -> Iterator[tuple[slice, Any]]:
        """The leading effects a few at a time, with their records."""
        pattern, clusters = self.pattern, self.pattern.clusters
        ends, size = np.append(0, np.cumsum(clusters.sizes)), max(_HELD // (pattern.room * pattern.q), 1)
        for low in range(0, clusters.count, size):
            high = min(low + size, clusters.count)
            rows = slice(ends[low], ends[high])
            yield slice(low * pattern.q, high * pattern.q), rows if clusters.order is None else clusters.order[rows]

    def of_records(self) -> np.ndarray:
        """The inverse applied to each record's loadings, at that record's own effects: (terms, records)."""
        pattern, q = self.pattern, self.pattern.q
        if not pattern.room:
            return self._alone
        lead, others, inverse = self.loadings[:q], self.loadings[q:], self._rest.reshape(-1, pattern.room)
        effects = pattern.of_records[q:] - pattern.leading
        places, between = effects % pattern.room, np.empty((q, *others.shape))  # minus the inverse's own entries
        for own, rows in self._stretches():
            between[:, :, rows] = (self._pull[own] @ inverse)[
                pattern.of_records[:q, None, rows] - own.start, places[:, rows]
            ]
        through = (between * others).sum(axis=1)
        gain = np.stack([pattern.clusters.sum(through * (self._weights * row)) for row in self._alone]).T
        of_others = (inverse[effects[:, None], places] * others).sum(axis=1) - (between * lead[:, None]).sum(axis=0)
        return np.concatenate([self._alone + self._times(gain, lead) - through, of_others])
