"""The report of a simulation study."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from fastresid.errors import listing
from fastresid.glmm.checks.faults.base import LEVEL
from fastresid.io.values.labels import describe
from fastresid.report.page import write_report
from fastresid.report.style import BLUE, GREY, INK, grid, short, styled
from fastresid.studies.overview import measures_of, split_overview

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SCENARIOS, _MEASURES = 30, 12  # in one figure


def _bars(overview: pa.Table, name: str) -> np.ndarray:
    """How far each scenario's interval reaches below and above its value; NaN where that is unknown."""
    value, error, n = (overview[column].to_numpy() for column in (name, f"{name}_mcse", f"{name}_n"))
    if not name.endswith("_rejection"):
        return np.stack([2 * error, 2 * error])
    # Wilson's interval at two standard errors, which keeps its width when no replicate was rejected.
    centre, half = (n * value + 2) / (n + 4), 2 * np.sqrt(n * value * (1 - value) + 1) / (n + 4)
    return np.maximum([value - centre + half, centre + half - value], 0)


@styled
def intervals(overview: pa.Table, measures: list[str], title: str, reference: float | None = None) -> Figure:
    """A panel for each measure: each scenario's value with its interval, or words where it has none."""
    labels = overview.select(range(overview.column_names.index("n_planned")))
    scenarios = [short(describe(labels, row) or "all replicates", 40) for row in range(len(overview))]
    columns = min(len(measures), 3)
    size = (2.9, 0.9 + 0.18 * len(scenarios))
    figure, axes = grid(-(-len(measures) // columns), columns, title, size, sharex=reference is not None)
    for panel, name in zip(axes.flat, measures, strict=False):
        value, bars = overview[name].to_numpy(), _bars(overview, name)
        panel.errorbar(value, np.arange(len(value)), xerr=bars, fmt="o", ms=4, color=BLUE, gid="records")
        for row in np.flatnonzero(np.isnan(bars[0])):
            words = "not computed" if np.isnan(value[row]) else "one replicate"
            panel.text(0.98, row, words, color=GREY, ha="right", va="center", transform=panel.get_yaxis_transform())
        panel.set(title=short(name.removesuffix("_rejection")), ylim=(len(value) - 0.5, -0.5))
        panel.set_yticks(range(len(value)), scenarios)
        panel.tick_params(labelbottom=True)
        panel.locator_params("x", nbins=4)
        if reference is not None:
            panel.axvline(reference, color=INK, linewidth=0.8, linestyle="--")
    for panel in axes.flat[len(measures) :]:
        panel.set_visible(False)
    return figure


def _facts(overview: pa.Table) -> dict[str, str]:
    def total(name: str) -> int:
        return sum(n or 0 for n in overview[f"n_{name}"].to_pylist())

    scenarios = np.count_nonzero(overview["n_planned"].to_numpy())
    empty = scenarios - np.count_nonzero(overview["n_analysed"].to_numpy())
    replicates = f"{total('planned'):,} planned, {total('analysed'):,} analysed"
    if total("failed") or not overview["n_failed"].null_count:
        replicates += f", {total('failed'):,} failed"
    if total("unreadable"):
        replicates += "; some files could not be read, so there may be more"
    return {
        "Scenarios": f"{scenarios:,}, of which {empty:,} had no replicate analysed" if empty else f"{scenarios:,}",
        "Replicates": replicates,
    }


def write_study_report(path: str | os.PathLike[str], overview: pa.Table) -> None:
    counts, means = split_overview(overview)
    absent = [name for name in measures_of(overview) if overview[name].null_count == len(overview)]
    measures = [name for name in measures_of(overview) if name not in absent]
    rates = [name for name in measures if name.endswith("_rejection")]
    others = [name for name in measures if name not in rates]
    sets = [
        (f"Share of replicates rejected at {LEVEL:.0%}", "Wilson's interval of two standard errors", rates, LEVEL),
        ("Means over replicates", "two Monte Carlo standard errors either side", others, None),
    ]
    figures = (
        (
            f"{title}, with {bars}.",
            intervals(overview.slice(row, _SCENARIOS), names[k : k + _MEASURES], title, reference),
        )
        for title, bars, names, reference in sets
        for k in range(0, len(names), _MEASURES)
        for row in range(0, len(overview), _SCENARIOS)
    )
    notes = [
        "Each mean or rate is over the n_replicates analysed replicates that have it, singular fits included. "
        "A dash marks what was not computed.",
        "Unless its parameters were declared known, each replicate was judged at its maximum-likelihood fit.",
    ]
    if absent:
        notes.insert(0, f"Not computed for any replicate: {listing(absent, 50)}.")
    tables = {"Replicates": counts, "Means and rejection rates": means}
    write_report(path, "Simulation study", _facts(overview), tables, notes, figures, facts_heading="What was analysed")
