"""Plots of a checked GLMM, and the report of `check`."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from fastresid.engine.binding.job import Job
from fastresid.errors import FastresidError, names
from fastresid.glmm.checks import displays, reading
from fastresid.glmm.checks.check import Checked, Checker
from fastresid.glmm.checks.displays import COUNT_EDGES, Displays, order_statistics
from fastresid.glmm.requests import TARGETS
from fastresid.io.exports import find_export
from fastresid.io.values.columns import is_number
from fastresid.io.values.labels import clean_labels
from fastresid.io.values.numbers import as_numbers
from fastresid.io.values.partition import Partition
from fastresid.model.fit import Fit
from fastresid.report.page import write_report
from fastresid.report.panels import by_level, explain_density, residual_panel
from fastresid.report.style import BLUE, INK, ORANGE, VERMILION, grid, limits, short, styled

_TIE = 2e-5  # twice the relative accuracy of a held-out mean


def _ranks(n: int) -> np.ndarray:
    """All of few records; of many, every one in the far tails and a thinning selection between."""
    low = np.r_[0:100, n * special.ndtr(np.linspace(-7, 0, 700))].astype(int) if n > 2000 else np.arange(n)
    return np.unique(np.concatenate([low, n - 1 - low]))


def _band_label(words: str, target: str) -> str:
    return words if target == "sequential" else f"{words}, were they independent (they are not)"


def _against_band(axes: Axes, x: np.ndarray, y: np.ndarray, band: Any, label: str) -> None:
    axes.fill_between(x, *band, color=ORANGE, alpha=0.35, linewidth=0, label=label, gid="band")
    axes.scatter(x, y, s=12 if len(x) < 500 else 6, color=BLUE, linewidths=0, zorder=3, gid="records")
    axes.legend(loc="upper left")


@styled
def qq(found: Displays) -> Figure:
    z = np.sort(found.numbers("quantile")[0])
    n, k = len(z), _ranks(len(z))
    x = special.ndtri((k + 0.5) / n)
    if "quantile" in found.tallies:
        simulated = order_statistics(found.tallies["quantile"], k)
        band, label = (simulated.min(axis=0), simulated.max(axis=0)), "95% of simulations, pointwise"
    else:
        low = special.ndtri(special.betaincinv(k + 1, n - k, 0.025))
        band = low, special.ndtri(special.betaincinv(k + 1, n - k, 0.975))
        label = _band_label("95% envelope, pointwise", found.target)
    figure, ((axes,),) = grid(1, 1, f"Normal QQ plot of {found.target} quantile residuals", (5, 4))
    axes.axline((0, 0), slope=1, color=INK, linewidth=0.8, gid="identity")
    _against_band(axes, x, z[k], band, label)
    axes.set(xlabel="Standard normal quantile", ylabel="Quantile residual")
    return figure


@styled
def quantiles(found: Displays) -> Figure:
    found.numbers(
        *(["quantile"] if found.covariates else ["quantile", "fitted"])
    )  # refuses if there is nothing to draw
    z = as_numbers(found.columns["quantile"])[0]
    fitted = {f"{found.fitted_target.capitalize()} mean": found.columns["fitted"]} if "fitted" in found.columns else {}
    against, ylim = fitted | found.covariates, limits([z], symmetric=True)
    columns = min(len(against), 3)
    title = f"{found.target.capitalize()} quantile residuals"
    figure, axes = grid(-(-len(against) // columns), columns, title, (3.8, 3), sharex=False)
    for panel, (name, column) in zip(axes.flat, against.items(), strict=False):
        if is_number(column.type):
            x = as_numbers(column)[0]
            residual_panel(panel, x, z, limits([x]), ylim)
        else:
            labels = clean_labels(name, column)
            levels = Partition.of([labels], len(z))
            by_level(panel, levels.codes + 1.0, z, labels.take(levels.first), ylim)
        panel.set_xlabel(short(name))
    for panel in axes.flat[len(against) :]:
        panel.set_visible(False)
    for panel in axes[:, 0]:
        panel.set_ylabel("Quantile residual")
    explain_density(figure)
    return figure


def _bin_edges(means: np.ndarray, bins: int) -> np.ndarray:
    """Quantiles, each raised a little to where fewest means lie near it.

    Tied means must share a bin, even if they differ by the quadrature's error, because that error follows the outcome.
    """
    means = np.sort(means)
    edges = means[np.arange(1, bins) * len(means) // bins, None]
    slack = _TIE * np.abs(edges)
    places = edges + 2 * slack * np.arange(1, 9)
    crowding = np.searchsorted(means, places + slack) - np.searchsorted(means, places - slack)
    return np.sort(places[np.arange(bins - 1), crowding.argmin(axis=1)])


@styled
def binned(found: Displays) -> Figure:
    mean, response, pearson = found.numbers("mean", "response", "pearson")
    bins = int(np.clip(np.sqrt(len(mean)) / 1.5, 2, 50))
    which = np.searchsorted(_bin_edges(mean, bins), mean)
    variance = np.divide(response, pearson, out=np.zeros_like(response), where=pearson != 0) ** 2
    n = np.bincount(which)
    x, y, spread = (np.bincount(which, values)[n > 0] / n[n > 0] for values in (mean, response, variance))
    half = 1.96 * np.sqrt(spread / n[n > 0])
    figure, ((axes,),) = grid(1, 1, f"Binned {found.mean_target} residuals", (5.5, 3.4))
    axes.axhline(0, color=INK, linewidth=0.8, gid="zero")
    _against_band(axes, x, y, (-half, half), _band_label("95% of bins", found.mean_target))
    axes.set(xlabel=f"{found.mean_target.capitalize()} mean", ylabel="Mean of observed - predicted")
    return figure


@styled
def rootogram(found: Displays) -> Figure:
    if "counts" not in found.tallies:
        raise FastresidError("A rootogram needs counts and their model. Give the records, and model=.")
    counts = found.tallies["counts"]
    seen = np.flatnonzero((counts[0] > 0) | (counts[1:].mean(axis=0) >= 0.5))
    x = np.arange(seen[0], seen[-1] + 1)
    observed, simulated = np.sqrt(counts[0, x]), np.sqrt(counts[1:, x])
    expected = np.sqrt(counts[1:, x].mean(axis=0))
    figure, ((axes,),) = grid(1, 1, "Hanging rootogram, against new clusters (marginal)", (6.5, 3.4))
    axes.bar(x, observed, 0.6, expected - observed, color=BLUE, zorder=2, label="Observed", gid="records")
    band = expected - simulated.max(axis=0), expected - simulated.min(axis=0)
    edges, steps = np.append(x, x[-1] + 1) - 0.5, [np.append(side, side[-1]) for side in band]
    label = "Where 95% of bars end"
    axes.fill_between(edges, *steps, step="post", color=ORANGE, alpha=0.35, linewidth=0, label=label, gid="band")
    axes.plot(x, expected, color=VERMILION, label="Expected", gid="expected")
    axes.axhline(0, color=INK, linewidth=0.8, gid="zero")
    ticks = x[:: max(len(x) // 10, 1)]
    axes.set_xticks(ticks, [f"{edge:.4g}" for edge in COUNT_EDGES[ticks]])
    axes.set(xlabel="Count (from 40, in bins 20% wide)" if x[-1] >= 40 else "Count", ylabel="Square root of frequency")
    axes.legend()
    return figure


@styled
def cluster_means(found: Displays) -> Figure:
    factors = {key[1]: tally for key, tally in found.tallies.items() if key[0] == "clusters"}
    if not factors:
        raise FastresidError("Cluster means need a model with random effects. Give the records, and model=.")
    figure, (panels,) = grid(
        1, len(factors), "Cluster means, against new clusters (marginal)", (4.6, 3.6), sharex=False
    )
    for axes, (name, tally) in zip(panels, factors.items(), strict=True):
        n = int(tally[0].sum())
        values, x = order_statistics(tally, _ranks(n)), special.ndtri((_ranks(n) + 0.5) / n)
        _against_band(
            axes, x, values[0], (values[1:].min(axis=0), values[1:].max(axis=0)), "95% of simulations, pointwise"
        )
        axes.set_xlabel(f"Normal score of the rank among {n:,} clusters ({short(name, 20)})")
    panels[0].set_ylabel(f"Observed against typical mean ({found.cluster_scale})")
    return figure


DISPLAYS: dict[str, Callable[[Displays], Figure]] = {
    draw.__name__: draw for draw in (qq, quantiles, binned, rootogram, cluster_means)
}


def draw_table(
    name: str, table: Any, model: Any = None, target: str | None = None, x: Any = None, **options: Any
) -> Figure:
    """From the result of `residuals`, or from a fit, or records with `model`; `options` are then those of `check`."""
    if model is None and not (isinstance(table, Fit) or find_export(table)):
        for option in options:
            raise FastresidError(f"Without a model, the {name} plot has no option {option!r}.")
        return DISPLAYS[name](
            displays.from_table(table, target, names(x), "response" if name == "binned" else "quantile")
        )
    if target is not None:
        raise FastresidError("With a model, the plot takes the target that `check` does. Leave target out.")
    job = Job.from_keywords(table, model, options)
    found = displays.from_model(Checker(job, x, draws=0))
    if not len(found.columns.get("quantile", ())):
        raise FastresidError("No group has results to plot. `check` says why.")
    if name == "binned" and "response" not in found.columns:
        raise FastresidError("With a model, the binned plot is for binary outcomes. Give it the result of `residuals`.")
    return DISPLAYS[name](found)


def _figures(found: Displays) -> Iterator[tuple[str, Figure]]:
    if not len(found.columns.get("quantile", ())):
        return
    yield "Under the model the points follow the band. It is pointwise, so a few may leave it by chance.", qq(found)
    yield "Under the model there is no pattern. The orange marks are means of bins or levels.", quantiles(found)
    if "response" in found.columns:
        yield "Residuals averaged in bins of the predicted probability.", binned(found)
    if "counts" in found.tallies:
        yield "Bars hang from the expected curve: one that ends below zero is a count seen too often.", rootogram(found)
    if any(key[0] == "clusters" for key in found.tallies):
        yield "Sorted cluster means, and where those of simulated clusters fall.", cluster_means(found)


def write_check_report(path: str | os.PathLike[str], checker: Checker, checked: Checked) -> None:
    job, (table, outliers) = checker.job, checked
    random = ", ".join(f"{block.cluster} ({', '.join(block.terms)})" for block in job.model.random) or "none"
    facts = {"Model": f"{job.family} outcome {job.model.outcome}, {job.link} link", "Random effects": random}
    if job.by:
        groups, empty = len(table) // len(checker.checks), len(reading.untested(table, job.by))
        facts["Groups"] = f"{groups:,} by {', '.join(job.by)}, of which {groups - empty:,} have results"
        facts["Groups"] += "; the figures pool them"
    facts |= {f"Target {name}": TARGETS[name] for name in table["target"].unique().to_pylist()}
    facts["Random numbers"] = f"seed {job.seed}; {checker.draws:,} draws where there is no exact reference"
    notes = [*reading.leads(table), *reading.CAUTIONS, reading.outlier_note(table, 0)]
    tables = {"Checks": table, "The most extreme records": outliers}
    figures = _figures(displays.from_model(checker))
    write_report(path, "Checks of a fitted model", facts, tables, notes, figures, facts_heading="What was checked")
