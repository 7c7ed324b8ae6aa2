"""The figures and the report of `npde`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

from fastresid.errors import FastresidError, choose
from fastresid.predictions.endpoints import with_endpoint
from fastresid.report.page import write_report
from fastresid.report.panels import TREND_CAPTION, cloud, explain_density, residual_panel, say_absent
from fastresid.report.style import BLUE, GREY, INK, grid, limits, styled, with_units

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class NpdeValues(NamedTuple):
    """All that the figures are drawn from."""

    table: pa.Table  # a row for each observation, with npd, npde and simulated_mean
    time: np.ndarray | None  # of each observation, if it is numeric
    rows: Mapping[str | None, np.ndarray | None]  # of each endpoint; None stands for all
    units: str | None
    time_units: str | None


@styled
def draw(result: NpdeValues, name: str, endpoint: str | None, *, kind: str = "npde") -> Figure:
    choose("plot", name, ("time", "prediction", "distribution"))
    rows = result.rows[endpoint]
    own = slice(None) if rows is None else rows
    y, word = result.table[choose("kind", kind, ("npde", "npd"))].to_numpy()[own], kind.upper()
    lacking = np.count_nonzero(np.isnan(y))
    without = f" ({lacking:,} of {len(y):,} records have none)" if lacking else ""
    ylim = limits([y, np.array([2.5])], symmetric=True)
    if name == "distribution":
        y = np.sort(y[~np.isnan(y)])
        x = ndtri((np.arange(len(y)) + 0.5) / len(y))
        figure, ((left, right),) = grid(
            1, 2, with_endpoint(f"Distribution of {word}{without}", endpoint), (3.6, 3), sharey=False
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
    figure, ((panel,),) = grid(1, 1, with_endpoint(f"{word} against {name}{without}", endpoint), (6, 3))
    residual_panel(panel, x, y, limits([x]), ylim)
    for z in ndtri([0.025, 0.975]):
        panel.axhline(z, color=GREY, linewidth=0.8, linestyle="--")
    label = with_units("Time", result.time_units) if name == "time" else with_units("Simulated mean", result.units)
    panel.set(xlabel=label, ylabel=word)
    explain_density(figure)
    return figure


def write_page(
    path: str | os.PathLike[str], result: NpdeValues, *, facts: Mapping[str, str], tests: pa.Table, notes: Sequence[str]
) -> None:
    captions = {
        "time": f"NPDE against time, with lines at 0 and ±1.96. {TREND_CAPTION}",
        "prediction": f"NPDE against the mean of the simulations. {TREND_CAPTION}",
        "distribution": "NPDE against the standard normal distribution, which they follow under a correct model.",
    }
    figures = (
        (caption, draw(result, name, endpoint))
        for endpoint in result.rows
        for name, caption in captions.items()
        if name != "time" or result.time is not None
    )
    title = "Normalised prediction distribution errors"
    write_report(path, title, facts, {"Tests": tests}, notes, figures, facts_heading="What was checked")
