"""Serial correlation: the score for a link between each record and those just before it in its cluster."""

from typing import Any

import numpy as np
import pyarrow as pa

from fastresid.glmm.checks.faults.base import Check, Group, Scores, Test, Verdict, View, tested
from fastresid.glmm.checks.records import Records, heads
from fastresid.io.values.partition import Partition, stable_order
from fastresid.kernels.likelihood.means import Pairs


def correlation(test: Test, squares: float) -> Verdict:
    """`squares` is what the score would be if each record's neighbours had its own residual."""
    value = float(np.clip(test.excess[0] / squares, -1, 1))
    return tested(test, value, 0.0, value)


class Serial(Check):
    name, form = "serial", "both sides"

    def prepare(self, records: Records) -> Pairs:
        """Records at one time are a cell, so that ties need no order."""
        clusters, times = records.sample.factors[0].clusters, records.times
        assert times is not None
        cells = Partition.of([pa.array(times)], clusters.n, clusters)
        owner, order = clusters.at(cells.first), np.argsort(times[cells.first], kind="stable")
        order = order[stable_order(owner[order])]
        before, follows = np.empty(cells.count, int), np.empty(cells.count, bool)
        follows[order] = np.diff(owner[order], prepend=-1) == 0
        before[order] = np.where(follows[order], np.roll(order, 1), order)
        back, weight = np.arange(cells.n) - cells.spread(cells.first[before]), cells.sizes**-0.5
        return Pairs(heads(cells), cells.spread(weight), back.astype(np.int32), cells.spread(weight * follows))

    def scores(self, view: View, inputs: Pairs) -> Scores:
        return Scores([view.total(view.pairs(0, inputs))])

    def describe(self, view: View, inputs: Pairs) -> tuple[Any, Any]:
        return view.total(inputs.get_weight > 0), view.total(view.square * inputs.get_weight**2)

    def hindrance(self, sums: Any, group: Group) -> str | None:
        return None if sums[0] else "no cluster has two records at different times"

    def verdict(self, test: Test, sums: Any, group: Group) -> Verdict:
        return correlation(test, sums[1])
