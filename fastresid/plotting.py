"""`plot`, which finds a figure by its name among those of every verb."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fastresid.errors import FastresidError, choose
from fastresid.predictions.compare import Comparison, single_fit
from fastresid.predictions.figures import comparison

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(table: Any, name: str, **options: Any) -> Figure:
    """A Matplotlib figure of one fit.

    residuals, observed, clusters, individuals and normalised take the result of `residuals`, or any table that
    `compare` takes. `target` picks the targets to draw; `x` is "time", "prediction" or a column.

    qq, quantiles, binned and calibration take the result of `residuals`. They, rootogram, cluster_means and effects
    also take a fit, or records with `model=`, and then `by`, `estimates` and `seed` as `check` does. `x` names
    covariates for quantiles.
    """
    if name in comparison.DISPLAYS:
        return _draw_fits(name, table, **options)
    from fastresid.glmm.checks.plots import figures as checks  # these need JAX, and the others do not

    return checks.draw_table(choose("plot", name, [*comparison.DISPLAYS, *checks.DISPLAYS]), table, **options)


def _draw_fits(name: str, table: Any, target: str | Sequence[str] | None = None, **options: Any) -> Figure:
    """A display of a single fit, or of a finished comparison."""
    if not isinstance(table, Comparison):
        reading = ("scale", "censored", "lloq", "units", "time_units", "encoding")
        table = single_fit(table, target, **{key: options.pop(key) for key in reading if key in options})
    elif target is not None:
        raise FastresidError("A comparison is drawn with the targets that it was made for. Leave target out.")
    return table.plot(name, **options)
