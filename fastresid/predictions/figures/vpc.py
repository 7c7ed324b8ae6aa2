"""The figures and the report of `vpc`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from fastresid.errors import FastresidError, choose
from fastresid.predictions.bins import StratumBins
from fastresid.predictions.endpoints import with_endpoint
from fastresid.report.page import write_report
from fastresid.report.panels import MAX_POINTS, say_absent
from fastresid.report.style import BLUE, GREY, INK, ORANGE, VERMILION, grid, limits, short, styled, with_units

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_STRATA_PER_FIGURE = 4


class VpcValues(NamedTuple):
    """All that the figures are drawn from."""

    binned: StratumBins
    statistics: list[str]  # such as p5, p50 and below_lloq
    numbers: dict[str, np.ndarray]  # for each candidate: observed, low, middle and high, each by statistic and bin
    observed: dict[str, np.ndarray]  # for each candidate, the outcomes of the records in the bins
    limits: np.ndarray | None  # of quantification, in each bin
    interval: float  # the share of the replicates that a band covers
    corrected: bool  # whether outcomes are prediction-corrected
    x_name: str
    units: str | None
    time_units: str | None


def _pages_of_strata(result: VpcValues, endpoint: str | None) -> list[list[int]]:
    strata = result.binned.strata_of(endpoint)
    return [strata[k : k + _STRATA_PER_FIGURE] for k in range(0, len(strata), _STRATA_PER_FIGURE)]


def _bands(panel: Axes, result: VpcValues, model: str, places: np.ndarray, statistics: Sequence[int]) -> None:
    x, (observed, low, median, high) = result.binned.middle[places], result.numbers[model][:, :, places]
    left, right = result.binned.edges[result.binned.bin[places]], result.binned.edges[result.binned.bin[places] + 1]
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
def draw(
    result: VpcValues, name: str, endpoint: str | None, strata: Sequence[int] | None = None, *, log_y: bool = False
) -> Figure:
    share = choose("plot", name, ("percentiles", "below_lloq")) == "below_lloq"
    if share and result.limits is None:
        raise FastresidError("There is no limit of quantification to draw. Give lloq.")
    binned, models = result.binned, list(result.numbers)
    statistics = [k for k, statistic in enumerate(result.statistics) if (statistic == "below_lloq") == share]
    everything = np.isin(binned.stratum, binned.strata_of(endpoint))
    records = np.flatnonzero(everything[binned.of_record])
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
    strata = binned.strata_of(endpoint) if strata is None else strata
    title = (
        "Share below the limit"
        if share
        else "Prediction-corrected VPC"
        if result.corrected
        else "Visual predictive check"
    )
    figure, axes = grid(
        len(strata), len(models), with_endpoint(title, endpoint), (4.4 if len(models) > 1 else 6.5, 3.1)
    )
    for stratum, row in zip(strata, axes, strict=True):
        own, inside = (
            np.flatnonzero(binned.stratum == stratum),
            records[binned.stratum[binned.of_record[records]] == stratum],
        )
        for model, panel in zip(models, row, strict=True):
            panel.set_title(": ".join(filter(None, (short(model, 24), short(binned.describe(stratum))))))
            if points:
                panel.scatter(
                    binned.x[inside],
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
            panel.set(xlim=limits([binned.edges]), ylim=ylim)
        outcome = "Corrected outcome" if result.corrected else "Outcome"
        row[0].set_ylabel("Share below the limit" if share else with_units(outcome, result.units))
    for panel in axes[-1]:
        panel.set_xlabel(with_units(result.x_name, result.time_units))
    entries = dict(sorted(zip(*axes[0, 0].get_legend_handles_labels()[::-1], strict=True), key=lambda entry: entry[0]))
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=3, fontsize=8)
    return figure


def write_page(
    path: str | os.PathLike[str], result: VpcValues, *, facts: Mapping[str, str], table: pa.Table, notes: Sequence[str]
) -> None:
    captions = {"percentiles": "Observed percentiles against the bands of the simulated ones. Each box spans a bin."}
    if result.limits is not None:
        captions["below_lloq"] = "The share of records below the limit of quantification."
    figures = (
        (caption, draw(result, name, endpoint, strata))
        for endpoint in dict.fromkeys(result.binned.endpoints)
        for strata in _pages_of_strata(result, endpoint)
        for name, caption in captions.items()
    )
    write_report(path, "Visual predictive check", facts, {"Statistics by bin": table}, notes, figures)
