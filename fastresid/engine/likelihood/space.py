"""A model's free parameters as one vector: the coefficients, the entries of the roots, and the family's parameters."""

from typing import NamedTuple

import numpy as np

from fastresid.engine.binding.job import Job
from fastresid.engine.likelihood.sample import Values
from fastresid.kernels.likelihood.clusters import Free, Likelihood
from fastresid.model.covariance import covariance_root
from fastresid.model.glmm import RandomEffect


def triangular(roots: np.ndarray) -> np.ndarray:
    """Lower triangular roots of the same covariances, with no negative entry on the diagonal."""
    lower = np.linalg.qr(roots.transpose(0, 2, 1)).R.transpose(0, 2, 1)
    return lower * np.where(lower.diagonal(0, 1, 2) < 0, -1.0, 1.0)[:, None]


class Root(NamedTuple):
    """The lower triangular root of one random effect's covariance. Without correlations it is diagonal."""

    effect: RandomEffect
    factor: int
    terms: slice  # among the factor's
    rows: np.ndarray  # of its free entries, column by column
    columns: np.ndarray
    places: np.ndarray  # of those in the vector

    def matrices(self, theta: np.ndarray) -> np.ndarray:
        size = len(self.effect.terms)
        out = np.zeros((len(theta), size, size), theta.dtype)
        out[:, self.rows, self.columns] = theta[:, self.places]
        return out


class Space:
    """A family's positive parameter enters as its logarithm. One that a column of the records gives is not free."""

    def __init__(self, job: Job) -> None:
        model, entries = job.model, list[tuple[int, int, int]]()
        self.p, self.roots, self._sizes = len(model.fixed), list[Root](), list[int]()
        for factor, effects in enumerate(model.factors):
            first = 0
            for effect in effects:
                q = len(effect.terms)
                columns, rows = np.triu_indices(q) if effect.correlation else (np.arange(q),) * 2
                places = self.p + len(entries) + np.arange(len(rows))
                self.roots.append(Root(effect, factor, slice(first, first + q), rows, columns, places))
                entries += [
                    (factor, first + j, first + k) for j, k in zip(rows.tolist(), columns.tolist(), strict=True)
                ]
                first += q
            self._sizes.append(first)
        keys = tuple(key for key, value in model.distribution_parameters.items() if not isinstance(value, str))
        self.free, self.domains = Free(tuple(entries), keys), [job.family.parameters[key] for key in keys]
        self.size = self.p + len(entries) + len(keys)
        self.own = slice(self.size - len(keys), self.size)
        self._logged = np.zeros(self.size, bool)
        self._logged[self.own] = [domain.limits[0] >= 0 for domain in self.domains]

    def encoded(self, own: np.ndarray) -> np.ndarray:
        """From the family's parameters, on the last axis."""
        return np.where(self._logged[self.own], np.log(own), own)

    def vector(self, values: Values) -> np.ndarray:
        """Undoes `values`, for roots of any shape."""
        theta = np.empty((len(values.coefficients), self.size))
        theta[:, : self.p] = values.coefficients
        for root in self.roots:
            lower = triangular(np.nan_to_num(values.roots[root.factor][:, root.terms, root.terms], posinf=0, neginf=0))
            theta[:, root.places] = lower[:, root.rows, root.columns]
        own = [values.parameters[key] for key in self.free.keys]
        theta[:, self.own] = self.encoded(np.reshape(own, (len(own), len(theta))).T)
        return theta

    def unreported(self, reported: np.ndarray) -> np.ndarray:
        """Undoes `reported`. A random effect of which any number is NaN is NaN throughout."""
        theta = reported.copy()
        theta[:, self.own] = self.encoded(reported[:, self.own])
        for root in self.roots:
            own, q = reported[:, root.places], len(root.effect.terms)
            if root.effect.correlation:
                lower = triangular(covariance_root(*np.split(np.nan_to_num(own), [q], axis=1))[0])
                own = np.where(np.isnan(own).any(axis=1, keepdims=True), np.nan, lower[:, root.rows, root.columns])
            theta[:, root.places] = own
        return theta

    def values(self, theta: np.ndarray) -> Values:
        roots = [np.zeros((len(theta), size, size)) for size in self._sizes]
        for root in self.roots:
            roots[root.factor][:, root.terms, root.terms] = root.matrices(theta)
        own = np.where(self._logged, np.exp(theta), theta)[:, self.own]
        return Values(theta[:, : self.p], roots, dict(zip(self.free.keys, own.T, strict=True)))

    def chained(self, theta: np.ndarray, found: Likelihood) -> Likelihood:
        """With derivatives in the vector, from those in the parameters themselves."""
        slope = np.where(self._logged, np.exp(theta), 1.0)
        score = found.score * slope
        if found.information is None:
            return Likelihood(found.value, score)
        bend = (score * self._logged)[:, None] * np.eye(self.size)
        return Likelihood(found.value, score, found.information * slope[:, None] * slope[:, :, None] - bend)

    def reported(self, theta: np.ndarray) -> np.ndarray:
        """Each root as its sds and then its correlations, and each logarithm undone. `theta` may be complex."""
        out = np.where(self._logged, np.exp(theta), theta)
        for root in self.roots:
            matrices = root.matrices(theta)
            covariance, q = matrices @ matrices.transpose(0, 2, 1), matrices.shape[1]
            sd, (rows, columns) = np.sqrt(covariance.diagonal(0, 1, 2)), np.tril_indices(q, -1)
            out[:, root.places[:q]] = sd
            if root.effect.correlation:
                out[:, root.places[q:]] = covariance[:, rows, columns] / (sd[:, rows] * sd[:, columns])
        return out
