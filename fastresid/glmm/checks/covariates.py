"""Covariates as the checks take them: numbers standardised and levels numbered, alike in all parts of a group."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastresid.engine.binding.covariates import MAX_LEVELS, Covariate
from fastresid.engine.likelihood.sample import Sample
from fastresid.engine.stream import CannotCut
from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition

_CONSTANT = 1e-12  # of its mean: a covariate that varies less does so by rounding


class Glance(NamedTuple):
    """Of one part. Arrays have a value for each of its groups."""

    rows: np.ndarray
    numbers: np.ndarray  # how many
    mean: np.ndarray
    squares: np.ndarray  # about that mean
    levels: list[tuple[int, str, int]]  # a group's row, a label and its records


class Standard(NamedTuple):
    """By record. A part is None if no group has the covariate in that form."""

    present: np.ndarray  # 1 or 0
    x: Any  # 0 where it is missing or constant
    level: Any  # from 1, with 0 where it is missing


def _cells(sample: Sample, covariate: Covariate) -> tuple[Partition, list[tuple[int, str]]]:
    """The records by group and label, with each cell's row and label."""
    assert covariate.labels is not None
    cells = Partition.of([covariate.labels], sample.n, sample.groups)
    labels = label_text(covariate.labels.take(cells.first)).to_pylist()
    return cells, list(zip(sample.rows_of(cells).tolist(), labels, strict=True))


def glance(sample: Sample, covariate: Covariate) -> Glance:
    groups, levels = sample.groups, []
    count = mean = squares = np.zeros(groups.count)
    if covariate.numbers is not None:
        present = ~np.isnan(covariate.numbers)
        x, count = np.where(present, covariate.numbers, 0.0), groups.sum(present)
        mean = groups.sum(x) / np.maximum(count, 1)
        squares = groups.sum(((x - groups.spread(mean)) * present) ** 2)
    if covariate.labels is not None:
        cells, keys = _cells(sample, covariate)
        levels = [(*key, size) for key, size in zip(keys, cells.sizes.tolist(), strict=True) if key[1] is not None]
    return Glance(sample.index, count, mean, squares, levels)


class Scale:
    """A covariate in each of `count` groups, from a glance at each part of them."""

    def __init__(self, glances: Sequence[Glance], count: int) -> None:
        rows, sizes, means, squares = (np.concatenate(x) for x in list(zip(*glances, strict=True))[:4])
        self.count = np.bincount(rows, sizes, count)
        self.mean = np.bincount(rows, sizes * means, count) / np.maximum(self.count, 1)
        squares = np.bincount(rows, squares + sizes * (means - self.mean[rows]) ** 2, count)
        sd = np.sqrt(squares / np.maximum(self.count, 1))
        self.sd = np.where(sd > _CONSTANT * np.abs(self.mean), sd, 0.0)
        found = [collections.Counter[str]() for _ in range(count)]
        for row, label, size in (level for own in glances for level in own.levels):
            found[row][label] += size
        self.labels = [sorted(own) for own in found]
        self.most_levels = max(map(len, found))
        if self.most_levels > MAX_LEVELS and len(glances) > 1:
            raise CannotCut  # the whole group is then refused, as a smaller one would be
        self.sizes = np.zeros((count, self.most_levels + 1))  # of each level, numbered from 1
        for sizes, own, labels in zip(self.sizes, found, self.labels, strict=True):
            sizes[1 : len(own) + 1] = [own[label] for label in labels]

    def varies(self, row: int) -> bool:
        return bool(self.sd[row] > 0 or len(self.labels[row]) > 1)

    def standard(self, sample: Sample, covariate: Covariate) -> Standard:
        present, x, level = np.zeros(sample.n, bool), None, None
        if self.count.any():
            numbers = np.full(sample.n, np.nan) if covariate.numbers is None else covariate.numbers
            # If the variance overflows, x is NaN, and its checks say so.
            present, per_sd = ~np.isnan(numbers), np.where(self.sd > 0, self.sd / self.sd**2, 0.0)
            x = (numbers - sample.spread(self.mean)) * sample.spread(per_sd)
            x[~present] = 0.0
        if self.most_levels:
            level = np.zeros(sample.n, np.int32)
        if self.most_levels and covariate.labels is not None:
            cells, keys = _cells(sample, covariate)
            numbered = [{label: k for k, label in enumerate(own, 1)} for own in self.labels]
            level = cells.spread(np.array([numbered[row].get(label, 0) for row, label in keys], np.int32))
            present |= level > 0
        return Standard(present * 1.0, x, level)

    def leverage(self, sample: Sample, own: Standard) -> Any:
        """Of each record, as a multiple of the usual."""
        leverage = 0.0 if own.x is None else (square := own.x * own.x) * square / (3 + square / 4)
        if own.level is not None:
            usual = self.sizes.sum(axis=1, keepdims=True) / np.maximum((self.sizes > 0).sum(axis=1, keepdims=True), 1)
            rarity = np.where(self.sizes > 0, usual / self.sizes, 0.0)
            leverage = leverage + rarity[sample.index[sample.groups.codes], own.level]
        return leverage
