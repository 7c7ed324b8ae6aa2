"""The report of a simulation study."""

import os

import numpy as np
import pyarrow as pa
from matplotlib.figure import Figure

from fastresid.checks.reading import CAUTIONS, LEVEL
from fastresid.engine.labels import describe
from fastresid.plots.report import write_report
from fastresid.plots.style import BLUE, INK, grid, short, styled
from fastresid.studies.overview import split_overview

_SCENARIOS, _MEASURES = 30, 12  # in one figure


@styled
def intervals(overview: pa.Table, measures: list[str], title: str, reference: float | None = None) -> Figure:
    """A panel for each measure: each scenario's value, with two Monte Carlo standard errors either side."""
    labels = overview.select(range(overview.column_names.index("n_planned")))
    scenarios = [short(describe(labels, row) or "all replicates", 40) for row in range(len(overview))]
    columns = min(len(measures), 3)
    size = (2.9, 0.9 + 0.18 * len(scenarios))
    figure, axes = grid(-(-len(measures) // columns), columns, title, size, sharex=reference is not None)
    for panel, name in zip(axes.flat, measures, strict=False):
        value, error = (overview[column].to_numpy() for column in (name, f"{name}_mcse"))
        panel.errorbar(
            value, np.arange(len(value)), xerr=2 * np.nan_to_num(error), fmt="o", ms=4, color=BLUE, gid="records"
        )
        panel.set(title=short(name.removesuffix("_rejection")), ylim=(len(value) - 0.5, -0.5))
        panel.set_yticks(range(len(value)), scenarios)
        panel.tick_params(labelbottom=True)
        panel.locator_params("x", nbins=4)
        if reference is not None:
            panel.axvline(reference, color=INK, linewidth=0.8, linestyle="--")
    for panel in axes.flat[len(measures) :]:
        panel.set_visible(False)
    return figure


def write_study_report(path: str | os.PathLike[str], overview: pa.Table) -> None:
    counts, means = split_overview(overview)
    measures = means["measure"].unique().to_pylist()
    rates = [name for name in measures if name.endswith("_rejection")]
    others = [name for name in measures if name not in rates]
    sets = [(f"Share of replicates rejected at {LEVEL:.0%}", rates, LEVEL), ("Means over replicates", others, None)]
    figures = (
        (
            f"{title}, with two Monte Carlo standard errors either side.",
            intervals(overview.slice(row, _SCENARIOS), names[k : k + _MEASURES], title, reference),
        )
        for title, names, reference in sets
        for k in range(0, len(names), _MEASURES)
        for row in range(0, len(overview), _SCENARIOS)
    )
    total = {name: f"{counts[f'n_{name}'].to_numpy().sum():,}" for name in ("planned", "analysed", "failed")}
    facts = {"Scenarios": f"{len(overview):,}", "Replicates": ", ".join(f"{n} {name}" for name, n in total.items())}
    notes = ["Means and rates are over the analysed replicates, singular fits included.", CAUTIONS[0]]
    tables = {"Replicates": counts, "Means and rejection rates": means}
    write_report(path, "Simulation study", facts, tables, notes, figures, facts_heading="What was analysed")
