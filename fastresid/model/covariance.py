"""Square roots of random-effect covariances, singular ones included."""

import dataclasses
from typing import Any

import numpy as np

_ROUNDING = 1e-7  # how negative an eigenvalue of a singular correlation matrix may be printed
_ZERO = 1e-15  # an eigenvalue below this share of the largest is rounding error
_GATHERED = 1 << 20  # entries of matrices that are held at once


def covariance_root(sd: np.ndarray, correlation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Matrices R with R R' the covariance, and which correlation matrices are possible.

    `sd` is (sets, terms), and `correlation` holds each set's lower triangle by rows.
    """
    sets, q = sd.shape
    if q == 1:
        return sd[:, :, None], np.ones(sets, bool)
    rows, columns = np.tril_indices(q, -1)
    # A term that does not vary has no correlation, and lme4 prints NaN for it.
    correlation = np.where((sd[:, rows] == 0) | (sd[:, columns] == 0), 0.0, correlation)
    in_range = np.abs(correlation) <= 1 + _ROUNDING
    matrix = np.tile(np.eye(q), (sets, 1, 1))
    matrix[:, rows, columns] = np.where(in_range, correlation, 0.0)
    values, vectors = np.linalg.eigh(matrix)
    root = sd[:, :, None] * vectors * np.sqrt(np.where(values > _ZERO * values[:, -1:], values, 0.0))[:, None, :]
    # The rounding of a row's entries may add up.
    return root, in_range.all(axis=1) & (values[:, 0] > -_ROUNDING * max((q - 1) / 2, 1))


@dataclasses.dataclass(frozen=True)
class Roots:
    """A matrix for each cluster. It stands in for an array (clusters, terms, terms), which might not fit in memory."""

    matrices: np.ndarray  # (sets, terms, terms)
    sets: np.ndarray  # of each cluster

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.sets), *self.matrices.shape[1:]

    def __getitem__(self, clusters: Any) -> np.ndarray:
        sets = self.sets[clusters]
        if len(self.matrices) == 1:
            return np.broadcast_to(self.matrices, (len(sets), *self.shape[1:]))
        return self.matrices.take(sets, axis=0)

    def only(self, clusters: np.ndarray) -> "Roots":
        return Roots(self.matrices, self.sets[clusters])

    def repeated(self, times: int) -> "Roots":
        return Roots(self.matrices, np.broadcast_to(self.sets, (times, len(self.sets))).reshape(-1))

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """Each cluster's matrix times its vectors, which are (terms, ..., clusters)."""
        q = len(vectors)
        if q == 1:
            return self[:][:, 0, 0] * vectors
        if len(self.matrices) == 1:
            return np.einsum("ij,j...->i...", self.matrices[0], vectors)
        out, size = np.empty(vectors.shape), max(_GATHERED // (q * q), 1)
        for part in (slice(start, start + size) for start in range(0, len(self.sets), size)):
            out[..., part] = np.einsum("cij,j...c->i...c", self[part], vectors[..., part])
        return out
