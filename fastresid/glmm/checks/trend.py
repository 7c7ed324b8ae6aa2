"""Trend in residuals against a covariate: a cubic in a number, or a mean for each level of a factor.

The covariate is fixed by design, so for independent normal residuals the explained sum of squares is chi-squared.
"""

import math

import numpy as np
import pyarrow as pa

from fastresid.engine.binding.batch import Batch
from fastresid.engine.binding.covariates import Covariate
from fastresid.glmm.checks.evidence import Sums
from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition

DEGREE = 3


class Cubic:
    def __init__(self, batch: Batch, name: str, values: np.ndarray) -> None:
        self.batch, self.name, groups = batch, name, batch.groups
        present = ~np.isnan(values)
        values = np.where(present, values, 0.0)
        centre = groups.sum(values) / np.maximum(groups.sum(present), 1)
        values = (values - groups.spread(centre)) * present
        scale = groups.max(np.abs(values))
        values /= groups.spread(np.where(scale > 0, scale, 1.0))
        powers = [present.astype(np.float64)]
        for _ in range(2 * DEGREE):
            powers.append(powers[-1] * values)
        self._basis = powers[: DEGREE + 1]
        self.design: Sums = {
            ("powers", name): batch.by_group(np.stack([groups.sum(power) for power in powers])),
            ("frame", name): batch.by_group(np.stack([centre, scale])),
        }

    def sums(self, z: np.ndarray) -> Sums:
        cross = np.stack([self.batch.groups.sum(z * power) for power in self._basis])
        return {("cross", self.name): self.batch.by_group(cross)}


class LevelMeans:
    def __init__(self, batch: Batch, name: str, labels: pa.Array) -> None:
        self.batch, self.name = batch, name
        self._cells = Partition.of([labels], batch.n, batch.groups)
        heads = labels.take(self._cells.first)
        self._named = np.flatnonzero(heads.is_valid())
        group = batch.live[batch.groups.at(self._cells.first[self._named])]
        self._place = Partition.of([pa.array(group)], len(group)).ranks(), group
        # Groups number their own levels. Only the batches of a single group must agree on them, and go by label.
        numbers = range(self._place[0].max(initial=0) + 1)
        self._levels = label_text(heads.drop_null()).to_pylist() if batch.partial else numbers
        self.design = self._by_level("count", self._cells.sizes)

    def _by_level(self, what: str, values: np.ndarray) -> Sums:
        table = np.zeros((*values.shape[:-1], len(self._levels), len(self.batch.status)))
        table[..., *self._place] = values[..., self._named]
        return {(what, self.name, level): table[..., k, :] for k, level in enumerate(self._levels)}

    def sums(self, z: np.ndarray) -> Sums:
        return self._by_level("level", self._cells.sum(z))


def trends(batch: Batch, name: str, covariate: Covariate) -> list[Cubic | LevelMeans]:
    """One for each form that the covariate takes among the batch's groups."""
    found: list[Cubic | LevelMeans] = [] if covariate.numbers is None else [Cubic(batch, name, covariate.numbers)]
    return found if covariate.labels is None else [*found, LevelMeans(batch, name, covariate.labels)]


def align(design: Sums, sums: Sums, other_design: Sums, other_sums: Sums) -> None:
    """Re-express two batches' polynomial sums, of one group, about one centre and scale, so that they can be added."""
    for _, name in [key for key in design.keys() & other_design.keys() if key[0] == "frame"]:
        sides = [(design, sums), (other_design, other_sums)]
        frames = [d["frame", name][:, 0] for d, _ in sides if d["powers", name][0, 0]] or [np.zeros(2)]
        low, high = min(c - s for c, s in frames), max(c + s for c, s in frames)
        centre, scale = (low + high) / 2, (high - low) / 2
        for d, s in sides:
            shift, stretch = (d["frame", name][:, 0] - [centre, 0]) / (scale or 1)
            k = range(2 * DEGREE + 1)
            change = np.array([[math.comb(i, j) * shift ** max(i - j, 0) * stretch**j for j in k] for i in k])
            d["powers", name] = change @ d["powers", name]
            s["cross", name] = np.tensordot(change[: DEGREE + 1, : DEGREE + 1], s["cross", name], 1)
        design["frame", name], other_design["frame", name] = np.array([[centre], [scale]]), np.zeros((2, 1))


def explained(design: Sums, sums: Sums, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The sum of squares that the trend explains beyond the mean, and its degrees of freedom."""
    levels = sorted(key[2] for key in design if key[:2] == ("count", name))
    zero = np.zeros_like(sums["squares",])
    counts = np.array([design["count", name, level] for level in levels] + [zero[0]])
    totals = np.array([sums["level", name, level] for level in levels] + [zero])
    between = (totals**2 / np.maximum(counts, 1)[:, None]).sum(axis=0)
    squares, df = between - totals.sum(axis=0) ** 2 / np.maximum(counts.sum(axis=0), 1), (counts > 0).sum(axis=0) - 1
    if ("powers", name) not in design:
        return squares, df
    cubic, cubic_df = _explained_by_cubic(design["powers", name].T, sums["cross", name])
    return np.where(df < 0, cubic, squares), np.where(df < 0, cubic_df, df)


def _explained_by_cubic(powers: np.ndarray, cross: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    powers = np.nan_to_num(powers, posinf=0, neginf=0)  # one group's overflow would stop the decomposition of all
    k = np.arange(DEGREE + 1)
    norm = np.sqrt(np.maximum(powers[:, 2 * k], 1e-300))
    values, vectors = np.linalg.eigh(powers[:, k[:, None] + k] / (norm[:, :, None] * norm[:, None, :]))
    kept = values > 1e-10
    scores = np.einsum("gij,idg->dgj", vectors / norm[:, :, None], cross)
    total = (np.where(kept, scores, 0.0) ** 2 / np.where(kept, values, 1.0)).sum(axis=-1)
    return total - cross[0] ** 2 / np.maximum(powers[:, 0], 1), kept.sum(axis=1) - 1
