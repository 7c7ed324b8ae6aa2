"""Serial correlation: of each residual with the one before it in its cluster."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fastresid.engine.binding.batch import Batch
from fastresid.glmm.checks.evidence import Check, Prepared, Verdict, group_sums


class _Sums(NamedTuple):
    products: np.ndarray
    product_squares: np.ndarray
    squares: np.ndarray  # the mean of a pair's two


class Serial(Check):
    name, two_sided = "serial", True

    def prepare(self, batch: Batch) -> Prepared:
        order = np.arange(batch.n) if batch.sequence is None else batch.sequence
        previous, follows = np.empty(batch.n, int), np.empty(batch.n)
        previous[order] = np.roll(order, 1)
        follows[order] = np.diff(batch.factors[0].clusters.codes[order], prepend=-1) == 0

        def sums(z: np.ndarray) -> _Sums:
            before = np.where(follows, z[:, previous], 0.0)  # the record before may be a failed group's
            product, both = z * before, z * z * follows + before * before
            return _Sums(*(group_sums(batch, x) for x in (product, product * product, both / 2)))

        return Prepared(group_sums(batch, follows), on_host=sums)

    def statistics(self, design: np.ndarray, sums: _Sums) -> list[np.ndarray]:
        return [sums.products / np.maximum(sums.squares, 1e-300)]

    def exact(self, design: np.ndarray, sums: _Sums, parameters: np.ndarray) -> Verdict:
        # Each estimate can move the sum of products by about one, as in Durbin and Watson's bounds.
        sd = np.sqrt(sums.product_squares)
        below, above = (special.ndtr((sign * sums.products + parameters) / sd) for sign in (1, -1))
        return Verdict(self.statistics(design, sums)[0], 0.0, below, above)

    def skips(self, design: np.ndarray, parameters: np.ndarray) -> Iterator[tuple[Any, str]]:
        yield design == 0, "no cluster has two records"
