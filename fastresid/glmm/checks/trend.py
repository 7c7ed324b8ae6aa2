"""Trend in residuals against a covariate: a cubic in a number, or a mean for each level of a factor.

The covariate is fixed by design, so for independent normal residuals the explained sum of squares is chi-squared.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastresid.engine.binding.batch import Batch
from fastresid.engine.binding.covariates import MAX_LEVELS, Covariate
from fastresid.engine.stream import CannotCut
from fastresid.glmm.checks.evidence import Check, Evidence, Prepared, Residuals, Verdict, chi_squared, group_sums
from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition

DEGREE = 3


class _Cubic(NamedTuple):
    """Of x, which is the covariate less `centre`, over `scale`."""

    powers: np.ndarray  # sums of x to the 0, 1, ... 2 DEGREE
    centre: np.ndarray
    scale: np.ndarray


class _Design(NamedTuple):
    cubic: _Cubic
    counts: np.ndarray  # (levels, groups)
    labels: list[str]  # of the levels, where a batch holds a part of one group


class _Sums(NamedTuple):
    cross: list[Any]  # of z with each power of x
    levels: Any = None  # of z, as (levels, draws, groups)


def _cubic(batch: Batch, values: np.ndarray) -> tuple[_Cubic, tuple[np.ndarray, np.ndarray]]:
    """With it, whether each record has a value, and x."""
    groups, present = batch.groups, ~np.isnan(values)
    x = np.where(present, values, 0.0)
    centre = groups.sum(x) / np.maximum(groups.sum(present), 1)
    x = (x - groups.spread(centre)) * present
    scale = groups.max(np.abs(x))
    x /= groups.spread(np.where(scale > 0, scale, 1.0))
    power = present.astype(np.float64)
    powers = [group_sums(batch, power), *(group_sums(batch, np.multiply(power, x, power)) for _ in range(2 * DEGREE))]
    return _Cubic(np.stack(powers), batch.by_group(centre), batch.by_group(scale)), (present.astype(np.float64), x)


class _Levels:
    """Groups number their own levels. Only the batches of a single group must agree on them, and go by label."""

    def __init__(self, batch: Batch, labels: pa.Array) -> None:
        self._groups, self.cells = len(batch.status), Partition.of([labels], batch.n, batch.groups)
        heads = labels.take(self.cells.first)
        self._named = np.flatnonzero(heads.is_valid())
        group = batch.live[batch.groups.at(self.cells.first[self._named])]
        self._place = Partition.of([pa.array(group)], len(group)).ranks(), group
        self.labels = label_text(heads.drop_null()).to_pylist() if batch.partial else []

    def table(self, values: np.ndarray) -> np.ndarray:
        """From a value for each cell, (levels, ..., groups)."""
        table = np.zeros((*values.shape[:-1], self._place[0].max(initial=-1) + 1, self._groups))
        table[..., *self._place] = values[..., self._named]
        return np.moveaxis(table, -2, 0)


class Trend(Check):
    def __init__(self, covariate: str | None) -> None:
        """Without a covariate, against the fixed predictor."""
        self.name, self._covariate = "trend" if covariate is None else f"trend:{covariate}", covariate

    def prepare(self, batch: Batch) -> Prepared:
        numbers, labels = Covariate(batch.eta, None) if self._covariate is None else batch.covariates[self._covariate]
        cubic, inputs = _cubic(batch, np.full(batch.n, np.nan) if numbers is None else numbers)
        if labels is None:
            return Prepared(_Design(cubic, np.zeros((0, len(batch.status))), []), inputs)
        levels = _Levels(batch, labels)

        def sums(z: np.ndarray) -> _Sums:
            totals = levels.table(levels.cells.sum(z))
            if numbers is None:
                return _Sums([np.zeros(totals.shape[1:])] * (DEGREE + 1), totals)
            return _Sums([group_sums(batch, term) for term in self.terms(Residuals(None, z), inputs).cross], totals)

        return Prepared(_Design(cubic, levels.table(levels.cells.sizes), levels.labels), on_host=sums)

    @staticmethod
    def terms(residuals: Residuals, inputs: Any) -> _Sums:
        present, x = inputs
        return _Sums([residuals.z * present, *(residuals.z * x**k for k in range(1, DEGREE + 1))])

    def joined(self, first: Evidence, second: Evidence) -> Evidence:
        sides = first, second
        labels = sorted({*first.design.labels, *second.design.labels})
        if len(labels) > MAX_LEVELS:
            raise CannotCut  # the whole group is then refused, as a smaller one would be
        counts, totals = np.zeros((len(labels), 1)), np.zeros((len(labels), *first.sums.cross[0].shape))
        for design, sums in (side for side in sides if side.design.labels):
            places = [labels.index(label) for label in design.labels]
            counts[places] += design.counts
            totals[places] += sums.levels
        cubic, cross = _in_one_frame([(design.cubic, sums.cross) for design, sums in sides])
        return Evidence(_Design(cubic, counts, labels), _Sums(list(cross), totals))

    def statistics(self, design: _Design, sums: _Sums) -> list[np.ndarray]:
        """The sum of squares that the trend explains beyond the mean."""
        vectors, values = _basis(design.cubic)
        scores = np.einsum("gij,i...g->...gj", vectors, np.stack(sums.cross))
        total = (np.where(values > 0, scores, 0.0) ** 2 / np.where(values > 0, values, 1.0)).sum(axis=-1)
        by_cubic = total - sums.cross[0] ** 2 / np.maximum(design.cubic.powers[0], 1)
        if not len(design.counts):
            return [by_cubic]
        between = np.einsum("l...g,lg->...g", sums.levels**2, 1 / np.maximum(design.counts, 1))
        n = design.counts.sum(axis=0)
        return [np.where(n > 0, between - sums.levels.sum(axis=0) ** 2 / np.maximum(n, 1), by_cubic)]

    def exact(self, design: _Design, sums: _Sums, parameters: np.ndarray) -> Verdict:
        return chi_squared(self.statistics(design, sums)[0], _df(design))

    def skips(self, design: _Design, parameters: np.ndarray) -> Iterator[tuple[Any, str]]:
        yield _df(design) < 1, f"the {'fixed predictor' if self._covariate is None else 'covariate'} does not vary"


def _in_one_frame(sides: list[tuple[_Cubic, list[np.ndarray]]]) -> tuple[_Cubic, np.ndarray]:
    """The polynomial sums of one group's batches, added about one centre and scale."""
    frames = [(cubic.centre[0], cubic.scale[0]) for cubic, _ in sides if cubic.powers[0, 0]] or [(0.0, 0.0)]
    low, high = min(c - s for c, s in frames), max(c + s for c, s in frames)
    centre, scale, k = (low + high) / 2, (high - low) / 2, range(2 * DEGREE + 1)
    powers, cross = [], []
    for cubic, own in sides:
        shift, stretch = (cubic.centre[0] - centre) / (scale or 1), cubic.scale[0] / (scale or 1)
        change = np.array([[math.comb(i, j) * shift ** max(i - j, 0) * stretch**j for j in k] for i in k])
        powers.append(change @ cubic.powers)
        cross.append(np.tensordot(change[: DEGREE + 1, : DEGREE + 1], np.stack(own), 1))
    return _Cubic(np.sum(powers, axis=0), np.array([centre]), np.array([scale])), np.sum(cross, axis=0)


def _basis(cubic: _Cubic) -> tuple[np.ndarray, np.ndarray]:
    """Each group's orthogonal polynomials, and their sums of squares: 0 for those that its values cannot tell apart."""
    powers = np.nan_to_num(cubic.powers.T, posinf=0, neginf=0)  # one group's overflow would stop all
    k = np.arange(DEGREE + 1)
    norm = np.sqrt(np.maximum(powers[:, 2 * k], 1e-300))
    values, vectors = np.linalg.eigh(powers[:, k[:, None] + k] / (norm[:, :, None] * norm[:, None, :]))
    return vectors / norm[:, :, None], np.where(values > 1e-10, values, 0.0)


def _df(design: _Design) -> np.ndarray:
    levels = (design.counts > 0).sum(axis=0)
    return np.where(levels > 0, levels, (_basis(design.cubic)[1] > 0).sum(axis=1)) - 1
