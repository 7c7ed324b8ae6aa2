"""What goes into one pair of axes: records as points or as a density, and their trend."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.io.values.columns import decoded
from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition
from fastresid.report.style import BLUE, INK, VERMILION, Limits, short
from fastresid.threads import in_chunks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_POINTS = 5000  # more are drawn as a density
MOST_TICKS = 60
_MOST_LETTERS_ACROSS = 40  # in the names of all levels; more are turned upright
_FEW_POINTS = 500  # are drawn larger
TREND_CAPTION = "The orange line joins the means of bins with about equally many records."
_WIDE, _HIGH = 160, 120  # the squares of a density, across and up
_SPARSE = 3  # a cell with at most this many records shows them as points
_SHADES = ["#cfe3f1", BLUE, "#001a2b"]


def _cell(values: np.ndarray, ends: Limits, count: int) -> np.ndarray:
    return ((values - ends[0]) * (count / (ends[1] - ends[0]))).astype(np.int32)


def _present(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if np.isfinite(x.sum() + y.sum()):
        return x, y
    known = np.isfinite(x) & np.isfinite(y)
    return x[known], y[known]


def say_absent(axes: Axes, words: str) -> None:
    """An empty panel must not pass for one with nothing amiss."""
    axes.text(0.5, 0.9, words, color=VERMILION, ha="center", va="center", transform=axes.transAxes, gid="absent")


def cloud(axes: Axes, x: np.ndarray, y: np.ndarray, xlim: Limits, ylim: Limits) -> None:
    """The records, within limits from `style.limits`. In a density, isolated records remain points."""
    from matplotlib.colors import LinearSegmentedColormap, LogNorm

    axes.set(xlim=xlim, ylim=ylim)
    x, y = _present(x, y)
    if not len(x):
        say_absent(axes, "No values to draw")
    if len(x) <= MAX_POINTS:
        few = len(x) <= _FEW_POINTS
        axes.scatter(x, y, s=14 if few else 6, color=BLUE, alpha=0.65 if few else 0.45, linewidths=0, gid="records")
        return
    cells = np.empty(len(x), np.int32)

    def count(rows: slice) -> np.ndarray:
        cells[rows] = _cell(y[rows], ylim, _HIGH) * _WIDE + _cell(x[rows], xlim, _WIDE)
        return np.bincount(cells[rows], minlength=_HIGH * _WIDE)

    counts = sum(in_chunks(count, len(x)), np.zeros(_HIGH * _WIDE, int))
    sparse = counts <= _SPARSE
    image = np.ma.array(counts, mask=sparse).reshape(_HIGH, _WIDE)
    # The shades depend on the number of records alone, so that they mean the same in every candidate's panel.
    shades, norm = LinearSegmentedColormap.from_list("density", _SHADES), LogNorm(1, len(x))
    axes.imshow(image, shades, norm, aspect="auto", interpolation="nearest", origin="lower", extent=(*xlim, *ylim))
    alone = np.concatenate(list(in_chunks(lambda rows: rows.start + np.flatnonzero(sparse.take(cells[rows])), len(x))))
    axes.scatter(x[alone], y[alone], s=4, color=BLUE, alpha=0.7, linewidths=0, gid="records")


def _slices(axes: Axes, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The count, and the sums of x and y, in each of many thin slices of the axis."""
    slices, ends = 4093, axes.get_xlim()  # a prime, so that no cut falls on a round value with its ties

    def add(rows: slice) -> np.ndarray:
        cells = _cell(x[rows], ends, slices).astype(np.intp)
        return np.stack([np.bincount(cells, weights, slices) for weights in (None, x[rows], y[rows])])

    return sum(in_chunks(add, len(x)), np.zeros((3, slices)))


def trend(axes: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """A line through the means of bins of x that hold about equally many records."""
    x, y = _present(x, y)
    if not len(x):
        return
    sums = _slices(axes, x, y)
    bins = int(np.clip(np.sqrt(len(x)) / 1.5, 2, 30))
    merged = ((np.cumsum(sums[0]) - sums[0] / 2) * bins / len(x)).astype(int)
    n, *totals = (np.bincount(merged, row) for row in sums)
    axes.plot(*(total[n > 0] / n[n > 0] for total in totals), color=VERMILION, gid="trend")


def smooth(axes: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """A local linear curve, with a pointwise 95% band that takes the records as independent."""
    x, y = _present(x, y)
    slices = _slices(axes, x, y)
    n, *sums = slices[:, slices[0] > 0]
    if len(n) < 3:
        return
    places, means, shares = sums[0] / n, sums[1] / n, (np.cumsum(n) - n / 2) / len(x)
    at = np.linspace(shares[0], shares[-1], 60)
    span = max(np.clip(2 * len(x) ** -0.25, 0.08, 0.7), 2 * np.diff(shares).max())  # as a share of the records
    weights = n * np.maximum(1 - (np.abs(shares - at[:, None]) / span) ** 3, 0) ** 3
    weights /= weights.sum(axis=1, keepdims=True)
    at, centres = np.interp(at, shares, places), weights @ places
    apart = places - centres[:, None]
    weights *= 1 + apart * ((at - centres) / np.maximum((weights * apart * apart).sum(axis=1), 1e-300))[:, None]
    curve, half = weights @ means, 1.96 * y.std() * np.sqrt((weights * weights) @ (1 / n))
    axes.fill_between(at, curve - half, curve + half, color=VERMILION, alpha=0.25, linewidth=0, zorder=3, gid="band")
    axes.plot(at, curve, color=VERMILION, zorder=4, gid="trend")


def residual_panel(axes: Axes, x: np.ndarray, y: np.ndarray, xlim: Limits, ylim: Limits) -> None:
    """Records, a zero line and a trend."""
    cloud(axes, x, y, xlim, ylim)
    axes.axhline(0, color=INK, linewidth=0.8, gid="zero")
    trend(axes, x, y)


def by_level(panel: Axes, x: np.ndarray, y: np.ndarray, levels: pa.Array, ylim: Limits) -> None:
    """Levels count from 1 along x. If they are few, they are named and their means are marked."""
    count = len(levels)
    cloud(panel, x, y, (0.4 - count / 50, count + 0.6 + count / 50), ylim)
    panel.axhline(0, color=INK, linewidth=0.8, gid="zero")
    if count <= MOST_TICKS:
        known = ~np.isnan(y)
        sizes, sums = (np.bincount(x[known].astype(int), weights, count + 1) for weights in (None, y[known]))
        seen = np.flatnonzero(sizes)
        panel.plot(
            seen, sums[seen] / sizes[seen], "_", color=VERMILION, markersize=min(14, 200 / count), mew=2, gid="trend"
        )
        _name_levels(panel, label_text(levels).to_pylist())


def _name_levels(panel: Axes, labels: list[str | None]) -> None:
    names = [short("missing" if name is None else name, 14) for name in labels]
    upright = sum(len(name) + 1 for name in names) > _MOST_LETTERS_ACROSS
    step = 2 if len(names) > MOST_TICKS // 2 else 1
    ticks = range(1, len(names) + 1, step)
    panel.set_xticks(ticks, names[::step], rotation=90 if upright else 0, fontsize=7 if upright else 9)


def boxes(panel: Axes, labels: pa.Array, y: np.ndarray, ylim: Limits) -> None:
    """The records of each level in a jittered strip, under a box from the lower quartile to the upper."""
    levels = Partition.of([labels], len(y))
    heads = decoded(labels.take(levels.first))
    order, count = pc.array_sort_indices(heads).to_numpy(), levels.count
    place = np.argsort(order) + 1
    jitter = np.arange(len(y)) * 0.6180339887 % 1 - 0.5  # even, and the same each time
    cloud(panel, levels.spread(place) + 0.5 * jitter, y, (0.4, count + 0.6), ylim)
    if count > MOST_TICKS:
        return
    strips = np.split(y if levels.order is None else y[levels.order], np.cumsum(levels.sizes)[:-1])
    for x, own in zip(place, strips, strict=True):
        if len(own := own[np.isfinite(own)]):
            low, median, high = np.quantile(own, [0.25, 0.5, 0.75])
            panel.bar(x, high - low, 0.7, low, fill=False, edgecolor=VERMILION, zorder=3, gid="box")
            panel.hlines(median, x - 0.35, x + 0.35, VERMILION, linewidth=2, zorder=3, gid="trend")
    heads = heads.take(order)
    is_float = pa.types.is_floating(heads.type)
    _name_levels(
        panel,
        [None if x is None else f"{x:.4g}" for x in heads.to_pylist()] if is_float else label_text(heads).to_pylist(),
    )


def explain_density(figure: Figure) -> None:
    """Adds the key to the shades, if any panel has them."""
    from matplotlib.ticker import EngFormatter, NullFormatter

    if images := [image for axes in figure.axes for image in axes.images]:
        bar = figure.colorbar(images[0], ax=figure.axes, shrink=0.8, aspect=30, format=EngFormatter())
        bar.ax.yaxis.set_minor_formatter(NullFormatter())
        bar.set_label("Records per cell (isolated ones are points)")
