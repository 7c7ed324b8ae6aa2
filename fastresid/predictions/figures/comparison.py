"""Displays of one fit or several: a column for each candidate, a row for each target, and one pair of limits."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fastresid.errors import FastresidError, choose, listing, suggest
from fastresid.io.values.partition import Partition
from fastresid.predictions.endpoints import EndpointFits
from fastresid.predictions.figures.individuals import individuals
from fastresid.predictions.normalised import normalised
from fastresid.predictions.reading.records import holder_of
from fastresid.report.page import write_report
from fastresid.report.panels import MOST_TICKS, TREND_CAPTION, by_level, cloud, explain_density, residual_panel
from fastresid.report.style import INK, Limits, grid, limits, short, styled

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Pair = tuple[str, str]  # a target and a model


def residual_limits(fits: EndpointFits) -> Limits:
    return limits([fits.largest_residuals], symmetric=True)


def value_limits(fits: EndpointFits) -> Limits:
    return limits([fits.observed, *fits.predicted.values()])


def _panels(fits: EndpointFits, axes: np.ndarray) -> Iterator[tuple[Axes, Pair]]:
    for panel, (target, model) in zip(axes.flat, fits.predicted, strict=True):
        panel.set_title(f"{short(model, 26)}: {target}")
        yield panel, (target, model)


def _label(axes: np.ndarray, x: str, y: str) -> None:
    for panel in axes[-1]:
        panel.set_xlabel(x)
    for panel in axes[:, 0]:
        panel.set_ylabel(y)


class _Axis:
    """What residuals are drawn against: time, the prediction or a column."""

    def __init__(self, fits: EndpointFits, x: str | None) -> None:
        self._fits, self._values, self.levels = fits, None, None
        self.name = x = x or ("time" if fits.time_table else "prediction")
        self.label = fits.label("Prediction")
        if x == "time" and fits.time_table:
            self._values, self.label = fits.time, fits.time_label
        elif x != "prediction":
            table, self.label = holder_of(x, fits.tables), short(x)
            if table.is_numeric(x):
                self._values = table.numbers(x)
                if lacking := np.count_nonzero(~np.isfinite(self._values)):
                    self.label += f" ({lacking:,} records have none)"
            else:
                self._categories(table.labels(x), Partition.of([table.labels(x)], fits.n))
        self.limits = limits(fits.predicted.values() if self._values is None else [self._values])

    def _categories(self, labels: pa.Array, parts: Partition) -> None:
        self._values, self.levels = parts.codes + 1.0, labels.take(parts.first)

    def draw(self, panel: Axes, pair: Pair, y: np.ndarray, ylim: Limits) -> None:
        x = self._fits.predicted[pair] if self._values is None else self._values
        if self.levels is None:
            residual_panel(panel, x, y, self.limits, ylim)
        else:
            by_level(panel, x, y, self.levels, ylim)


@styled
def residuals(fits: EndpointFits, x: str | None = None) -> Figure:
    axis, ylim = _Axis(fits, x), residual_limits(fits)
    figure, axes = grid(len(fits.targets), len(fits.names), fits.title(f"Residuals against {short(axis.name)}"))
    for panel, pair in _panels(fits, axes):
        axis.draw(panel, pair, fits.residual(*pair), ylim)
    _label(axes, axis.label, fits.label("Observed - predicted"))
    explain_density(figure)
    return figure


@styled
def observed(fits: EndpointFits) -> Figure:
    ends = value_limits(fits)
    figure, axes = grid(len(fits.targets), len(fits.names), fits.title("Observed against predicted"), (3.2, 3.1))
    for panel, pair in _panels(fits, axes):
        cloud(panel, fits.predicted[pair], fits.observed, ends, ends)
        panel.plot(ends, ends, color=INK, linewidth=0.8, gid="identity")
        panel.set_aspect("equal")
    _label(axes, fits.label("Predicted"), fits.label("Observed"))
    explain_density(figure)
    return figure


@styled
def clusters(fits: EndpointFits) -> Figure:
    word, ylim = fits.cluster_word, residual_limits(fits)
    column = ":".join(fits.require_subjects().subject_columns)
    levels, x = fits.subject_labels.take(fits.subjects.first), fits.subjects.codes + 1.0
    figure, axes = grid(len(fits.targets), len(fits.names), fits.title(f"Residuals by {word}"), (4.2, 2.7))
    for panel, pair in _panels(fits, axes):
        by_level(panel, x, fits.residual(*pair), levels, ylim)
    numbered = ", in order of appearance" if len(levels) > MOST_TICKS else ""
    _label(axes, f"{word.capitalize()} ({short(column.strip(), 16)}){numbered}", fits.label("Observed - predicted"))
    explain_density(figure)
    return figure


@styled
def raw_and_normalised(fits: EndpointFits, x: str | None = None) -> Figure:
    own = {(target, table.name): normalised(table, target) for target in fits.targets for table in fits.tables}
    targets = [target for target in fits.targets if any(own[target, model] for model in fits.names)]
    if not targets:
        raise FastresidError("No candidate has normalised residuals. Declare an error model, or add IWRES or CWRES.")
    axis, raw_ylim = _Axis(fits, x), residual_limits(fits)
    ylim = limits((found.values for found in own.values() if found), symmetric=True)
    title = fits.title("Raw residuals, and each model's own normalised ones (not for ranking)")
    figure, axes = grid(2 * len(targets), len(fits.names), title, (3.5, 2.3), sharey="row")
    for target, upper, lower in zip(targets, axes[::2], axes[1::2], strict=True):
        for model, raw, panel in zip(fits.names, upper, lower, strict=True):
            raw.set_title(f"{short(model, 26)}: {target}")
            axis.draw(raw, (target, model), fits.residual(target, model), raw_ylim)
            found = own[target, model]
            panel.set_title(found.definition if found else "none declared or imported", fontsize=8.5, style="italic")
            if found:
                if lacking := np.count_nonzero(np.isnan(found.values)):
                    panel.title.set_text(f"{found.definition} ({lacking:,} records have none)")
                axis.draw(panel, (target, model), found.values, ylim)
    _label(axes, axis.label, fits.label("Observed - predicted"))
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


def draw(fits: EndpointFits, name: str, **options: Any) -> Figure:
    display = DISPLAYS[choose("plot", name, DISPLAYS)]
    known = list(inspect.signature(display).parameters)[1:]
    for option in options.keys() - known:
        raise FastresidError(f"The {name} plot has no option {option!r}. {suggest(option, [*known, 'endpoint'])}")
    return display(fits, **options)


def _figures(fits: EndpointFits, covariates: Sequence[str], options: dict[str, Any]) -> Iterator[tuple[str, Figure]]:
    for x in (*(["time"] if fits.time_table else []), "prediction", *covariates):
        yield f"{fits.title(f'Residuals against {x}')}. {TREND_CAPTION}", residuals(fits, x)
    yield f"{fits.title('Observed against predicted')}, on equal axes with the identity line.", observed(fits)
    if fits.subject_table:
        yield (
            f"{fits.title(f'Residuals by {fits.cluster_word}')}, in one order. Dashes mark the means.",
            clusters(fits),
        )
        caption = f"{fits.title('Individual fits')}, with the same {fits.cluster_word}s for every candidate."
        yield caption, draw(fits, "individuals", **options)
    if any(normalised(table, target) for target in fits.targets for table in fits.tables):
        caption = "Each model divides by its own yardstick, so a narrower cloud does not mean a better fit."
        yield f"{fits.title('Normalised residuals under raw ones')}. {caption}", raw_and_normalised(fits)


def _limits(fits: EndpointFits) -> str:
    low, high = value_limits(fits)
    return fits.title(f"residuals ±{residual_limits(fits)[1]:.4g}, outcomes {low:.4g} to {high:.4g}")


def write_page(
    path: str | os.PathLike[str],
    endpoints: Sequence[EndpointFits],
    *,
    facts: Mapping[str, str],
    tables: Mapping[str, pa.Table],
    notes: Sequence[str],
    covariates: Sequence[str],
    options: dict[str, Any],
) -> None:
    """The report of a comparison. `options` go to the individual fits."""
    first = endpoints[0]
    for name in covariates:
        holder_of(name, first.tables)  # refuses an unknown column before anything is drawn
    facts = {**facts, "Limits": "shared by all candidates and targets: " + "; ".join(map(_limits, endpoints))}
    figures = (figure for fits in endpoints for figure in _figures(fits, covariates, options))
    write_report(path, f"Comparison of {listing(first.names, 6)}", facts, tables, notes, figures)
