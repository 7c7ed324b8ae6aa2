"""A missing random slope: do the residuals' slopes in a covariate vary between clusters?"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fastresid.engine.binding.batch import Batch
from fastresid.glmm.checks.evidence import Check, Prepared, Verdict, group_sums


class _Design(NamedTuple):
    numbers: np.ndarray  # records that have one
    slopes: np.ndarray  # clusters in which it varies


class Slope(Check):
    def __init__(self, covariate: str) -> None:
        self.name, self._covariate = f"slope:{covariate}", covariate

    def prepare(self, batch: Batch) -> Prepared:
        factor, x = batch.factors[0], batch.covariates[self._covariate].numbers
        clusters, x = factor.clusters, np.full(batch.n, np.nan) if x is None else x
        present = ~np.isnan(x)
        mean = clusters.sum(np.where(present, x, 0.0)) / np.maximum(clusters.sum(present), 1)
        x = np.where(present, x - clusters.spread(mean), 0.0)
        length = np.sqrt(clusters.sum(x * x))
        varies = length > 1e-12 * np.abs(mean) * np.sqrt(clusters.sizes)
        contrast = x * clusters.spread(varies / np.where(varies, length, 1.0))
        design = _Design(group_sums(batch, present), batch.sum_clusters(factor, varies))
        return Prepared(design, on_host=lambda z: batch.sum_clusters(factor, clusters.sum(z * contrast) ** 2))

    def statistics(self, design: _Design, sums: np.ndarray) -> list[np.ndarray]:
        return [sums / np.maximum(design.slopes, 1)]

    def exact(self, design: _Design, sums: np.ndarray, parameters: np.ndarray) -> Verdict:
        return Verdict(self.statistics(design, sums)[0], 1.0, None, special.chdtrc(design.slopes, sums))

    def skips(self, design: _Design, parameters: np.ndarray) -> Iterator[tuple[Any, str]]:
        yield design.numbers == 0, "the covariate has no numbers"
        yield design.slopes == 0, "the covariate does not vary within clusters"
