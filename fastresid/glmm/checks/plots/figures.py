"""Plots of a checked GLMM."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from fastresid.engine.binding.job import Job
from fastresid.errors import FastresidError, names
from fastresid.glmm.checks.check import Checker
from fastresid.glmm.checks.plots import displays
from fastresid.glmm.checks.plots.displays import COUNT_EDGES, Displays, order_statistics
from fastresid.io.exports import find_export
from fastresid.io.values.columns import is_number
from fastresid.io.values.labels import clean_labels
from fastresid.io.values.numbers import as_numbers
from fastresid.model.fit import Fit
from fastresid.report.panels import boxes, cloud, explain_density, smooth
from fastresid.report.style import BLUE, INK, ORANGE, VERMILION, grid, limits, short, styled

_FEW_VALUES = 8  # a number with no more is drawn as a factor is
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
    found.numbers("quantile", *["fitted"] * (not found.covariates))  # refuses if there is nothing to draw
    z = as_numbers(found.columns["quantile"])[0]
    fitted = {f"{found.fitted_target.capitalize()} mean": found.columns["fitted"]} if "fitted" in found.columns else {}
    against, ylim = fitted | found.covariates, limits([z], symmetric=True)
    columns = min(len(against), 3)
    title = f"{found.target.capitalize()} quantile residuals"
    figure, axes = grid(-(-len(against) // columns), columns, title, (3.8, 3), sharex=False)
    for panel, (name, column) in zip(axes.flat, against.items(), strict=False):
        panel.axhline(0, color=INK, linewidth=0.8, gid="zero")
        if is_number(column.type) and len(column.unique()) > _FEW_VALUES:
            x = as_numbers(column)[0]
            cloud(panel, x, z, limits([x]), ylim)
            smooth(panel, x, z)
        else:
            boxes(panel, clean_labels(name, column), z, ylim)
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


def _bins(found: Displays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each bin of the mean: that mean, the mean residual, and half the width of its band."""
    mean, response, pearson = found.numbers("mean", "response", "pearson")
    bins = int(np.clip(np.sqrt(len(mean)) / 1.5, 2, 50))
    which = np.searchsorted(_bin_edges(mean, bins), mean)
    variance = np.divide(response, pearson, out=np.zeros_like(response), where=pearson != 0) ** 2
    n = np.bincount(which)
    x, y, spread = (np.bincount(which, values)[n > 0] / n[n > 0] for values in (mean, response, variance))
    return x, y, 1.96 * np.sqrt(spread / n[n > 0])


@styled
def calibration(found: Displays) -> Figure:
    x, y, half = _bins(found)
    figure, ((axes,),) = grid(1, 1, f"Calibration of {found.mean_target} predictions", (5, 4))
    axes.axline((0, 0), slope=1, color=INK, linewidth=0.8, gid="identity")
    _against_band(axes, x, x + y, (x - half, x + half), _band_label("95% of bins", found.mean_target))
    axes.set(xlabel=f"Predicted, in {len(x)} bins", ylabel="Observed")
    return figure


@styled
def binned(found: Displays) -> Figure:
    x, y, half = _bins(found)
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


def _sorted_clusters(found: Displays, kind: str, title: str, words: str) -> Figure:
    """A panel for each tally of that kind."""
    tallies = {key[1]: tally for key, tally in found.tallies.items() if key[0] == kind}
    if not tallies:
        raise FastresidError("This plot needs a model with random effects that vary. Give the records, and model=.")
    columns = min(len(tallies), 3)
    figure, axes = grid(-(-len(tallies) // columns), columns, title, (4.2, 3.4), sharex=False)
    for panel, (name, tally) in zip(axes.flat, tallies.items(), strict=False):
        n = int(tally[0].sum())
        values, x = order_statistics(tally, _ranks(n)), special.ndtri((_ranks(n) + 0.5) / n)
        band = values[1:].min(axis=0), values[1:].max(axis=0)
        _against_band(panel, x, values[0], band, "95% of simulations, pointwise")
        panel.set(title=short(name), xlabel=f"Normal score of the rank among {n:,} clusters")
    for panel in axes.flat[len(tallies) :]:
        panel.set_visible(False)
    for panel in axes[:, 0]:
        panel.set_ylabel(words)
    return figure


@styled
def cluster_means(found: Displays) -> Figure:
    title = "Cluster means, against new clusters (marginal)"
    return _sorted_clusters(found, "clusters", title, f"Observed against typical mean ({found.cluster_scale})")


@styled
def effects(found: Displays) -> Figure:
    return _sorted_clusters(found, "effects", "Normal QQ plot of the random effects", "Conditional mode, in sds")


DISPLAYS: dict[str, Callable[[Displays], Figure]] = {
    draw.__name__: draw for draw in (qq, quantiles, binned, calibration, rootogram, cluster_means, effects)
}
_OF_BINS = ("binned", "calibration")


def draw_table(
    name: str, table: Any, model: Any = None, target: str | None = None, x: Any = None, **options: Any
) -> Figure:
    """From the result of `residuals`, or from a fit, or records with `model`; `options` are then those of `check`."""
    if model is None and not (isinstance(table, Fit) or find_export(table)):
        for option in options:
            raise FastresidError(f"Without a model, the {name} plot has no option {option!r}.")
        return DISPLAYS[name](
            displays.from_table(table, target, names(x), "response" if name in _OF_BINS else "quantile")
        )
    if target is not None:
        raise FastresidError("With a model, the plot chooses its own target. Leave target out.")
    job = Checker(Job.from_keywords(table, model, options), x, draws=0, known=True).job
    found = displays.Gatherer(job, names(x)).read()
    if not len(found.columns.get("quantile", ())):
        raise FastresidError("No group has results to plot. `check` says why.")
    if name in _OF_BINS and "response" not in found.columns:
        raise FastresidError(
            f"With a model, the {name} plot is for binary outcomes. Give it the result of `residuals`."
        )
    return DISPLAYS[name](found)
