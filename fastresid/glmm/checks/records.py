"""Sums over quantile residuals, and the statistics made from them."""

import numpy as np
from scipy import special

from fastresid.engine.binding.batch import Batch
from fastresid.glmm.checks import trend
from fastresid.glmm.checks.evidence import LARGEST, Sums

OUTLIER_RATE = 0.001
OUTLIER = float(-special.ndtri(OUTLIER_RATE / 2))
SMOOTH_ORDER = 4
_ZERO_CAP = 0.02


class RecordSums:
    """For one batch. `order` lists the records in sequence within their clusters."""

    def __init__(self, batch: Batch, order: np.ndarray | None, trended: bool = True) -> None:
        self.batch, groups = batch, batch.groups
        self.trends: list[trend.Cubic | trend.LevelMeans] = [trend.Cubic(batch, "trend", batch.eta)] if trended else []
        for name, covariate in batch.covariates.items():
            self.trends += trend.trends(batch, f"trend:{name}", covariate)
        several = 0 * groups.sizes if batch.data.trials is None else groups.sum(batch.data.trials > 1)
        self.design: Sums = {("n",): batch.by_group(groups.sizes * 1.0), ("several trials",): batch.by_group(several)}
        for each in self.trends:
            self.design |= each.design

        self._slopes, self._previous = {}, None
        if not batch.factors:
            return
        clusters = batch.factors[0].clusters
        for name, (x, _) in batch.covariates.items():
            if x is not None:
                present = ~np.isnan(x)
                mean = clusters.sum(np.where(present, x, 0.0)) / np.maximum(clusters.sum(present), 1)
                x = np.where(present, x - clusters.spread(mean), 0.0)
                length = np.sqrt(clusters.sum(x * x))
                varies = length > 1e-12 * np.abs(mean) * np.sqrt(clusters.sizes)
                self._slopes[name] = x * clusters.spread(varies / np.where(varies, length, 1.0))
                self.design["numbers", name] = self._total(present)
                self.design["slopes", name] = batch.sum_clusters(batch.factors[0], varies)
        if batch.job.model.order:
            order = np.arange(batch.n) if order is None else order
            self._previous, self._follows = np.empty(batch.n, int), np.empty(batch.n)
            self._previous[order] = np.roll(order, 1)
            self._follows[order] = np.diff(clusters.codes[order], prepend=-1) == 0
            self.design["pairs",] = self._total(self._follows)

    def _total(self, values: np.ndarray) -> np.ndarray:
        return self.batch.by_group(self.batch.groups.sum(values))

    def sums(self, y: np.ndarray, z: np.ndarray, zero: np.ndarray | None) -> Sums:
        """From outcomes, their quantile residuals and their chances of being zero, each (draws, records)."""
        batch, size = self.batch, np.abs(z)
        u = 2 * special.ndtr(z) - 1
        square = u * u
        sums: Sums = {
            ("squares",): self._total(z * z),
            ("powers of u",): np.stack([self._total(x) for x in (u, square, square * u, square * square)]),
            ("outliers",): self._total(size > OUTLIER),
            (LARGEST,): batch.by_group(batch.groups.max(size)),
        }
        if zero is not None:
            variance = np.maximum(zero * (1 - zero), 0)
            sums["zeros",] = np.stack([self._total(x) for x in (y == 0, zero, variance, variance * zero)])
            # The score test for zero inflation weights a zero by the inverse of its chance. Capped, it has moments.
            weight = (zero < 0.5) / (zero + _ZERO_CAP)
            cumulants = weight * ((y == 0) - zero), weight**2 * variance, weight**3 * variance * (1 - 2 * zero)
            sums["unlikely zeros",] = np.stack([self._total(x) for x in cumulants])
        for each in self.trends:
            sums |= each.sums(z)
        for name, contrast in self._slopes.items():
            sums["slope", name] = batch.sum_clusters(batch.factors[0], batch.factors[0].clusters.sum(z * contrast) ** 2)
        if self._previous is not None:
            before = np.where(self._follows, z[:, self._previous], 0.0)  # the record before may be a failed group's
            product, both = z * before, z * z * self._follows + before * before
            sums["serial",] = np.stack([self._total(x) for x in (product, product * product, both / 2)])
        return sums


def statistics(design: Sums, sums: Sums) -> Sums:
    """Each check's statistic, as (draws, groups)."""
    n = np.maximum(design["n",], 1)
    m1, m2, m3, m4 = sums["powers of u",] / n
    legendre = (m1, (3 * m2 - 1) / 2, (5 * m3 - 3 * m1) / 2, (35 * m4 - 30 * m2 + 3) / 8)
    out = {
        "dispersion": sums["squares",] / n,
        "uniformity": n * sum((2 * k + 1) * mean**2 for k, mean in enumerate(legendre, 1)),  # Neyman's smooth test
        "outliers": sums["outliers",],
        LARGEST: sums[LARGEST,],
    }
    if ("zeros",) in sums:
        out["zeros"], out["excess zeros"] = sums["zeros",][0], sums["zeros",][0] - sums["zeros",][1]
        out["unlikely zeros"] = sums["unlikely zeros",][0]
    for name in trend_names(design):
        out[name] = trend.explained(design, sums, name)[0]
    for _, name in (key for key in design if key[0] == "slopes"):
        out[f"slope:{name}"] = sums["slope", name] / np.maximum(design["slopes", name], 1)
    if ("serial",) in sums:
        out["serial"] = sums["serial",][0] / np.maximum(sums["serial",][2], 1e-300)
    return out


def trend_names(design: Sums) -> list[str]:
    return list(dict.fromkeys(key[1] for key in design if key[0] in ("powers", "count")))
