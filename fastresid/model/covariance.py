"""Square roots of random-effect covariances, singular ones included."""

import numpy as np

_ROUNDING = 1e-7  # how negative an eigenvalue of a singular correlation matrix may be printed
_ZERO = 1e-15  # a smaller eigenvalue is rounding error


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
    root = sd[:, :, None] * vectors * np.sqrt(np.where(values > _ZERO, values, 0.0))[:, None, :]
    return root, in_range.all(axis=1) & (values[:, 0] > -_ROUNDING)
