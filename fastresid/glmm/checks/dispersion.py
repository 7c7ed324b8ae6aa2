"""Dispersion: is the mean square of the quantile residuals 1?"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fastresid.engine.binding.batch import Batch
from fastresid.glmm.checks.evidence import Check, Prepared, Residuals, Verdict, not_binary, record_counts


class _Design(NamedTuple):
    n: np.ndarray
    not_binary: np.ndarray


class Dispersion(Check):
    name, two_sided = "dispersion", True

    def __init__(self, fitted: str | None) -> None:
        self._fitted = fitted  # the family's own dispersion parameter, if it was estimated

    def prepare(self, batch: Batch) -> Prepared:
        return Prepared(_Design(record_counts(batch), not_binary(batch)))

    @staticmethod
    def terms(residuals: Residuals, inputs: None) -> Any:
        return residuals.z * residuals.z

    def statistics(self, design: _Design, sums: np.ndarray) -> list[np.ndarray]:
        return [sums / np.maximum(design.n, 1)]

    def allowance(self, design: _Design, parameters: np.ndarray) -> np.ndarray:
        return parameters / np.maximum(design.n, 1)

    def exact(self, design: _Design, sums: np.ndarray, parameters: np.ndarray) -> Verdict:
        # The sum of squares is chi-squared on n at the true parameters, and on no less than n - p at estimates.
        df = np.maximum(design.n - parameters, 1)
        return Verdict(sums / df, 1.0, special.chdtr(df, sums), special.chdtrc(design.n, sums))

    def skips(self, design: _Design, parameters: np.ndarray) -> Iterator[tuple[Any, str]]:
        yield design.not_binary == 0, "the mean of a binary outcome fixes its variance"
        if self._fitted:
            yield True, f"{self._fitted} was fitted to these records; if it was not, declare the parameters known"
        yield design.n <= parameters, "no more records than parameters"
