"""Displays of one fit or several: a column for each candidate, a row for each target, and one pair of limits."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastresid.errors import FastresidError, choose, suggest
from fastresid.io.values.partition import Partition
from fastresid.predictions.block import Block
from fastresid.predictions.compare import Comparison, single_fit
from fastresid.predictions.figures.individuals import individuals
from fastresid.predictions.normalised import normalised
from fastresid.predictions.reading.records import holder_of
from fastresid.report.panels import MOST_TICKS, by_level, cloud, explain_density, residual_panel
from fastresid.report.style import INK, Limits, grid, limits, short, styled

Pair = tuple[str, str]  # a target and a model


def residual_limits(block: Block) -> Limits:
    return limits([block.largest_residuals], symmetric=True)


def value_limits(block: Block) -> Limits:
    return limits([block.observed, *block.predicted.values()])


def _panels(block: Block, axes: np.ndarray) -> Iterator[tuple[Axes, Pair]]:
    for panel, (target, model) in zip(axes.flat, block.predicted, strict=True):
        panel.set_title(f"{short(model, 26)}: {target}")
        yield panel, (target, model)


def _label(axes: np.ndarray, x: str, y: str) -> None:
    for panel in axes[-1]:
        panel.set_xlabel(x)
    for panel in axes[:, 0]:
        panel.set_ylabel(y)


class _Axis:
    """What residuals are drawn against: time, the prediction or a column."""

    def __init__(self, block: Block, x: str | None) -> None:
        self._block, self._values, self.levels = block, None, None
        self.name = x = x or ("time" if block.time_table else "prediction")
        self.label = block.label("Prediction")
        if x == "time" and block.time_table:
            self._values, self.label = block.time, block.time_label
        elif x != "prediction":
            table, self.label = holder_of(x, block.tables), short(x)
            if table.is_numeric(x):
                self._values = table.numbers(x)
                if lacking := np.count_nonzero(~np.isfinite(self._values)):
                    self.label += f" ({lacking:,} records have none)"
            else:
                self._categories(table.labels(x), Partition.of([table.labels(x)], block.n))
        self.limits = limits(block.predicted.values() if self._values is None else [self._values])

    def _categories(self, labels: pa.Array, parts: Partition) -> None:
        self._values, self.levels = parts.codes + 1.0, labels.take(parts.first)

    def draw(self, panel: Axes, pair: Pair, y: np.ndarray, ylim: Limits) -> None:
        x = self._block.predicted[pair] if self._values is None else self._values
        if self.levels is None:
            residual_panel(panel, x, y, self.limits, ylim)
        else:
            by_level(panel, x, y, self.levels, ylim)


@styled
def residuals(block: Block, x: str | None = None) -> Figure:
    axis, ylim = _Axis(block, x), residual_limits(block)
    figure, axes = grid(len(block.targets), len(block.names), block.title(f"Residuals against {short(axis.name)}"))
    for panel, pair in _panels(block, axes):
        axis.draw(panel, pair, block.residual(*pair), ylim)
    _label(axes, axis.label, block.label("Observed - predicted"))
    explain_density(figure)
    return figure


@styled
def observed(block: Block) -> Figure:
    ends = value_limits(block)
    figure, axes = grid(len(block.targets), len(block.names), block.title("Observed against predicted"), (3.2, 3.1))
    for panel, pair in _panels(block, axes):
        cloud(panel, block.predicted[pair], block.observed, ends, ends)
        panel.plot(ends, ends, color=INK, linewidth=0.8, gid="identity")
        panel.set_aspect("equal")
    _label(axes, block.label("Predicted"), block.label("Observed"))
    explain_density(figure)
    return figure


@styled
def clusters(block: Block) -> Figure:
    word, ylim = block.cluster_word, residual_limits(block)
    column = ":".join(block.require_subjects().subject_columns)
    levels, x = block.subject_labels.take(block.subjects.first), block.subjects.codes + 1.0
    figure, axes = grid(len(block.targets), len(block.names), block.title(f"Residuals by {word}"), (4.2, 2.7))
    for panel, pair in _panels(block, axes):
        by_level(panel, x, block.residual(*pair), levels, ylim)
    numbered = ", in order of appearance" if len(levels) > MOST_TICKS else ""
    _label(axes, f"{word.capitalize()} ({short(column.strip(), 16)}){numbered}", block.label("Observed - predicted"))
    explain_density(figure)
    return figure


@styled
def raw_and_normalised(block: Block, x: str | None = None) -> Figure:
    own = {(target, table.name): normalised(table, target) for target in block.targets for table in block.tables}
    targets = [target for target in block.targets if any(own[target, model] for model in block.names)]
    if not targets:
        raise FastresidError("No candidate has normalised residuals. Declare an error model, or add IWRES or CWRES.")
    axis, raw_ylim = _Axis(block, x), residual_limits(block)
    ylim = limits((found.values for found in own.values() if found), symmetric=True)
    title = block.title("Raw residuals, and each model's own normalised ones (not for ranking)")
    figure, axes = grid(2 * len(targets), len(block.names), title, (3.5, 2.3), sharey="row")
    for target, upper, lower in zip(targets, axes[::2], axes[1::2], strict=True):
        for model, raw, panel in zip(block.names, upper, lower, strict=True):
            raw.set_title(f"{short(model, 26)}: {target}")
            axis.draw(raw, (target, model), block.residual(target, model), raw_ylim)
            found = own[target, model]
            panel.set_title(found.definition if found else "none declared or imported", fontsize=8.5, style="italic")
            if found:
                if lacking := np.count_nonzero(np.isnan(found.values)):
                    panel.title.set_text(f"{found.definition} ({lacking:,} records have none)")
                axis.draw(panel, (target, model), found.values, ylim)
    _label(axes, axis.label, block.label("Observed - predicted"))
    for panel in axes[1::2, 0]:
        panel.set_ylabel("Normalised residual")
    explain_density(figure)
    return figure


DISPLAYS: dict[str, Callable[..., Figure]] = {
    "residuals": residuals,
    "observed": observed,
    "clusters": clusters,
    "individuals": individuals,
    "normalised": raw_and_normalised,
}


def draw(block: Block, name: str, **options: Any) -> Figure:
    display = DISPLAYS[choose("plot", name, DISPLAYS)]
    known = list(inspect.signature(display).parameters)[1:]
    for option in options.keys() - known:
        raise FastresidError(f"The {name} plot has no option {option!r}. {suggest(option, [*known, 'endpoint'])}")
    return display(block, **options)


def draw_table(name: str, table: Any, target: str | Sequence[str] | None = None, **options: Any) -> Figure:
    """A display of a single fit, or of a finished comparison."""
    if not isinstance(table, Comparison):
        reading = ("scale", "censored", "lloq", "units", "time_units", "encoding")
        table = single_fit(table, target, **{key: options.pop(key) for key in reading if key in options})
    elif target is not None:
        raise FastresidError("A comparison is drawn with the targets that it was made for. Leave target out.")
    return table.plot(name, **options)
