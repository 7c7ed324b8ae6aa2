"""Displays of NPDE and of visual predictive checks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from fastresid.errors import FastresidError, choose
from fastresid.report.panels import MAX_POINTS, cloud, explain_density, residual_panel, say_absent
from fastresid.report.style import BLUE, GREY, INK, ORANGE, VERMILION, grid, limits, short, styled

if TYPE_CHECKING:
    from fastresid.predictions.npde import Npde
    from fastresid.predictions.vpc import Vpc

_STRATA_PER_FIGURE = 4


def _with_units(words: str, units: str | None) -> str:
    return f"{short(words)} ({units})" if units else short(words)


def _title(words: str, endpoint: str | None) -> str:
    return words if endpoint is None else f"{words}, endpoint {endpoint}"


@styled
def npde(result: "Npde", name: str, endpoint: str | None, rows: np.ndarray | None, kind: str) -> Figure:
    choose("plot", name, ("time", "prediction", "distribution"))
    own = slice(None) if rows is None else rows
    y, word = result.table[choose("kind", kind, ("npde", "npd"))].to_numpy()[own], kind.upper()
    lacking = np.count_nonzero(np.isnan(y))
    without = f" ({lacking:,} of {len(y):,} records have none)" if lacking else ""
    ylim = limits([y, np.array([2.5])], symmetric=True)
    if name == "distribution":
        y = np.sort(y[~np.isnan(y)])
        x = ndtri((np.arange(len(y)) + 0.5) / len(y))
        figure, ((left, right),) = grid(
            1, 2, _title(f"Distribution of {word}{without}", endpoint), (3.6, 3), sharey=False
        )
        ends = limits([x, np.array(ylim)], symmetric=True)
        cloud(left, x, y, ends, ends)
        left.plot(ends, ends, color=INK, linewidth=0.8, gid="identity")
        left.set(xlabel="Standard normal quantile", ylabel=word)
        counts, edges = np.histogram(y, int(np.clip(np.sqrt(len(y)), 8, 30)), ylim)
        right.stairs(counts / max(len(y), 1) / np.diff(edges), edges, fill=True, color=BLUE, alpha=0.5)
        if not len(y):
            say_absent(right, "No values to draw")
        z = np.linspace(*ends, 200)
        right.plot(z, np.exp(-z * z / 2) / np.sqrt(2 * np.pi), color=INK, linewidth=1)
        right.set(xlabel=word, ylabel="Density")
        return figure
    if name == "time" and result.time is None:
        raise FastresidError("The observed table has no numeric time. Name its column with --column time=NAME.")
    x = (result.time if name == "time" and result.time is not None else result.table["simulated_mean"].to_numpy())[own]
    figure, ((panel,),) = grid(1, 1, _title(f"{word} against {name}{without}", endpoint), (6, 3))
    residual_panel(panel, x, y, limits([x]), ylim)
    for z in ndtri([0.025, 0.975]):
        panel.axhline(z, color=GREY, linewidth=0.8, linestyle="--")
    label = _with_units("Time", result.time_units) if name == "time" else _with_units("Simulated mean", result.units)
    panel.set(xlabel=label, ylabel=word)
    explain_density(figure)
    return figure


def pages_of_strata(result: "Vpc", endpoint: str | None) -> list[list[int]]:
    strata = result.cells.strata_of(endpoint)
    return [strata[k : k + _STRATA_PER_FIGURE] for k in range(0, len(strata), _STRATA_PER_FIGURE)]


def _bands(panel: Axes, result: "Vpc", model: str, cells: np.ndarray, statistics: Sequence[int]) -> None:
    x, (observed, low, median, high) = result.cells.middle[cells], result.numbers[model][:, :, cells]
    left, right = result.cells.edges[result.cells.bin[cells]], result.cells.edges[result.cells.bin[cells] + 1]
    if np.isnan(observed[list(statistics)]).all():
        say_absent(panel, "Every observed percentile is below the limit")
    outer = ", ".join(result.statistics[k] for k in statistics if result.statistics[k] != "p50")
    for k in statistics:
        name = result.statistics[k]
        central = name in ("p50", "below_lloq")
        colour, line = (ORANGE, "-") if central else (BLUE, "--")
        which = "share" if name == "below_lloq" else "median" if central else outer
        label = f"simulated {which}: {result.interval:.0%} band"
        shown = panel.bar(
            left, high[k] - low[k], right - left, low[k], align="edge", color=colour, alpha=0.3, label=label
        )
        for bar in shown:
            bar.set(gid=f"band {name}", linewidth=0)
        panel.hlines(median[k], left, right, color=colour, linewidth=0.8)
        panel.plot(
            x, observed[k], line, marker="o", ms=3, color=INK, linewidth=1.2, label=f"observed {which}", gid=name
        )
        outside = (observed[k] < low[k]) | (observed[k] > high[k])
        panel.plot(
            x[outside], observed[k][outside], "D", ms=5, color=VERMILION, label="outside its band", gid="outside"
        )


@styled
def vpc(
    result: "Vpc", name: str, endpoint: str | None, strata: Sequence[int] | None = None, log_y: bool = False
) -> Figure:
    share = choose("plot", name, ("percentiles", "below_lloq")) == "below_lloq"
    if share and result.limits is None:
        raise FastresidError("There is no limit of quantification to draw. Give lloq.")
    cells, models = result.cells, list(result.numbers)
    statistics = [k for k, statistic in enumerate(result.statistics) if (statistic == "below_lloq") == share]
    everything = np.isin(cells.stratum, cells.strata_of(endpoint))
    records = np.flatnonzero(everything[cells.of_record])
    points = not share and len(records) <= MAX_POINTS
    # Limits cover all of the endpoint's strata, so that figures of different strata can be compared too.
    drawn = [numbers[:, statistics][:, :, everything].ravel() for numbers in result.numbers.values()]
    drawn += [values[records] for values in result.observed.values()] if points else []
    drawn += [result.limits[everything]] if result.limits is not None and not share else []
    ylim = (-0.03, 1.03) if share else limits(drawn)
    if log_y:
        if share or any(np.any(values[np.isfinite(values)] <= 0) for values in drawn):
            raise FastresidError("Some values are not positive, so they have no place on a log axis. Leave log_y out.")
        low, high = np.exp(limits(map(np.log, drawn)))
        ylim = (low, high)
    strata = cells.strata_of(endpoint) if strata is None else strata
    title = (
        "Share below the limit"
        if share
        else "Prediction-corrected VPC"
        if result.corrected
        else "Visual predictive check"
    )
    figure, axes = grid(len(strata), len(models), _title(title, endpoint), (4.4 if len(models) > 1 else 6.5, 3.1))
    for stratum, row in zip(strata, axes, strict=True):
        own, inside = (
            np.flatnonzero(cells.stratum == stratum),
            records[cells.stratum[cells.of_record[records]] == stratum],
        )
        for model, panel in zip(models, row, strict=True):
            panel.set_title(": ".join(filter(None, (short(model, 24), short(cells.describe(stratum))))))
            if points:
                panel.scatter(
                    cells.x[inside],
                    result.observed[model][inside],
                    s=5,
                    color=GREY,
                    alpha=0.5,
                    linewidths=0,
                    gid="records",
                )
            _bands(panel, result, model, own, statistics)
            if result.limits is not None and not share:
                panel.axhline(
                    result.limits[own[0]], color=GREY, linestyle=":", linewidth=1, label="limit of quantification"
                )
            if log_y:
                panel.set_yscale("log")
                panel.yaxis.set_major_formatter("{x:g}")
                panel.yaxis.set_minor_formatter("{x:g}" if ylim[1] < 10 * ylim[0] else "")
            panel.set(xlim=limits([cells.edges]), ylim=ylim)
        outcome = "Corrected outcome" if result.corrected else "Outcome"
        row[0].set_ylabel("Share below the limit" if share else _with_units(outcome, result.units))
    for panel in axes[-1]:
        panel.set_xlabel(_with_units(result.x_name, result.time_units))
    entries = dict(sorted(zip(*axes[0, 0].get_legend_handles_labels()[::-1], strict=True), key=lambda entry: entry[0]))
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=3, fontsize=8)
    return figure
