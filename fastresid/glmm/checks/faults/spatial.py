"""Spatial correlation: Moran's statistic between each site's residuals and those of the nearest other sites."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from fastresid.errors import FastresidError
from fastresid.glmm.checks.faults.base import Check, Group, Scores, Test, Verdict, View
from fastresid.glmm.checks.faults.serial import correlation
from fastresid.glmm.checks.records import Records
from fastresid.kernels.likelihood.means import Pairs

NEIGHBOURS = 8
_LEAST_SITES = 4
_WEIGHTS = 1 / np.sqrt(np.arange(1.0, NEIGHBOURS + 1))  # by rank, so that no distance need be chosen


class Spatial(Check):
    name, form = "spatial", "highest"

    def __init__(self, coordinates: Sequence[str]) -> None:
        self._coordinates = coordinates

    def _points(self, records: Records) -> np.ndarray:
        for name in self._coordinates:
            if (labels := records.covariates[name].labels) is not None:
                example = labels.drop_null()[0].as_py()
                raise FastresidError(f"Column {name!r} has {example!r}, but coordinates must be numbers.")
        return np.array([records.covariates[name].numbers for name in self._coordinates]).T

    def prepare(self, records: Records) -> Pairs:
        """`get` and its weights are lists, with an array for each rank of neighbour."""
        points, groups = self._points(records), records.sample.groups
        put, put_weight = np.zeros(groups.n, np.int32), np.zeros(groups.n)
        get, get_weight = np.zeros((NEIGHBOURS, groups.n), np.int32), np.zeros((NEIGHBOURS, groups.n))
        for start, size in zip(groups.first, groups.sizes, strict=True):
            own = start + np.flatnonzero(~np.isnan(points[start : start + size]).any(axis=1))
            # Sorted, the sites break ties in distance alike whatever the order of the rows.
            sites, first, site = np.unique(points[own], return_index=True, return_inverse=True, axis=0)
            if len(sites) >= _LEAST_SITES:
                count = min(NEIGHBOURS, len(sites) // 2)
                near = KDTree(sites).query(sites, range(2, count + 2))[1].T
                put[own], put_weight[own] = own - own[first][site], 1.0
                get[:count, own] = own - own[first][near[:, site]]
                get_weight[:count, own] = _WEIGHTS[:count, None] / _WEIGHTS[:count].sum()
        return Pairs(put, put_weight, list(get), list(get_weight))

    def scores(self, view: View, inputs: Pairs) -> Scores:
        return Scores([view.total(view.pairs(None, Pairs(*map(np.asarray, inputs))))])

    def describe(self, view: View, inputs: Pairs) -> Any:
        return view.total(view.pairs(None, inputs._replace(get=inputs.put, get_weight=inputs.put_weight)))

    def hindrance(self, sums: float, group: Group) -> str | None:
        return None if sums else f"there are fewer than {_LEAST_SITES} sites"

    def verdict(self, test: Test, sums: float, group: Group) -> Verdict:
        return correlation(test, sums)
