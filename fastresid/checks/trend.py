"""Trend in residuals against a covariate: a cubic in a number, or a mean for each level of a factor.

The covariate is fixed by design, so for independent normal residuals the explained sum of squares is chi-squared.
"""

import math

import numpy as np
import pyarrow as pa

from fastresid.checks.evidence import Sums
from fastresid.engine.batch import Batch
from fastresid.engine.cells import as_numbers
from fastresid.engine.labels import label_text
from fastresid.engine.partition import Partition
from fastresid.errors import FastresidError
from fastresid.io.columns import is_number

DEGREE = 3
MAX_LEVELS = 200


def covariate(batch: Batch, name: str) -> np.ndarray | pa.Array:
    """The records in use: numbers with NaN where missing, or else labels."""
    column = batch.values[name]
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.int32() if column.type.bit_width == 32 else pa.int64())
    return as_numbers(pa.chunked_array([column]))[0] if is_number(column.type) else column


class Trend:
    def __init__(self, batch: Batch, name: str, values: np.ndarray | pa.Array) -> None:
        self.batch, self.name, groups = batch, name, batch.groups
        self.design: Sums = {}
        if isinstance(values, np.ndarray):
            present = ~np.isnan(values)
            values = np.where(present, values, 0.0)
            centre = groups.sum(values) / np.maximum(groups.sum(present), 1)
            values = (values - groups.spread(centre)) * present
            scale = groups.max(np.abs(values))
            values /= groups.spread(np.where(scale > 0, scale, 1.0))
            self._basis = [present.astype(np.float64)]
            for _ in range(2 * DEGREE):
                self._basis.append(self._basis[-1] * values)
            self.design["powers", name] = batch.by_group(np.stack([groups.sum(power) for power in self._basis]))
            self.design["frame", name] = batch.by_group(np.stack([centre, scale]))
            del self._basis[DEGREE + 1 :]
            return
        levels = Partition.of([values], batch.n)
        if levels.count > MAX_LEVELS:
            column = name.removeprefix("trend:")
            raise FastresidError(
                f"The covariate {column!r} has over {MAX_LEVELS} levels in all. Use numbers, or fewer."
            )
        self._basis, self._cells = [], Partition.of([values], batch.n, groups)
        self._labels = label_text(values.take(levels.first)).to_pylist()
        self._place = levels.at(self._cells.first), batch.live[groups.at(self._cells.first)]
        self.design = self._by_level("count", self._cells.sizes)

    def _by_level(self, what: str, values: np.ndarray) -> Sums:
        table = np.zeros((*values.shape[:-1], len(self._labels), len(self.batch.status)))
        table[..., *self._place] = values
        return {(what, self.name, label): table[..., k, :] for k, label in enumerate(self._labels) if label is not None}

    def sums(self, z: np.ndarray) -> Sums:
        if not self._basis:
            return self._by_level("level", self._cells.sum(z))
        return {
            ("cross", self.name): self.batch.by_group(np.stack([self.batch.groups.sum(z * x) for x in self._basis]))
        }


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
    if ("powers", name) not in design:
        levels = sorted(key[2] for key in design if key[:2] == ("count", name))
        zero = np.zeros_like(sums["squares",])
        counts = np.array([design["count", name, level] for level in levels] + [zero[0]])
        totals = np.array([sums["level", name, level] for level in levels] + [zero])
        between = (totals**2 / np.maximum(counts, 1)[:, None]).sum(axis=0)
        return between - totals.sum(axis=0) ** 2 / np.maximum(counts.sum(axis=0), 1), (counts > 0).sum(axis=0) - 1
    powers, cross = design["powers", name].T, sums["cross", name]
    k = np.arange(DEGREE + 1)
    norm = np.sqrt(np.maximum(powers[:, 2 * k], 1e-300))
    values, vectors = np.linalg.eigh(powers[:, k[:, None] + k] / (norm[:, :, None] * norm[:, None, :]))
    kept = values > 1e-10
    scores = np.einsum("gij,idg->dgj", vectors / norm[:, :, None], cross)
    total = (np.where(kept, scores, 0.0) ** 2 / np.where(kept, values, 1.0)).sum(axis=-1)
    return total - cross[0] ** 2 / np.maximum(powers[:, 0], 1), kept.sum(axis=1) - 1
