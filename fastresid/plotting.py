"""Figures and reports."""

from typing import Any

from matplotlib.figure import Figure

from fastresid.errors import choose
from fastresid.predictions.figures import fits


def plot(table: Any, name: str, **options: Any) -> Figure:
    """A Matplotlib figure of one fit.

    residuals, observed, clusters, individuals and normalised take the result of `residuals`, or any table that
    `compare` takes. `target` picks the targets to draw; `x` is "time", "prediction" or a column.

    qq, quantiles and binned take the result of `residuals`. They, rootogram and cluster_means also take records with
    `model=`, and then `by`, `estimates` and `seed` as `check` does. `x` names covariates for quantiles.
    """
    if name in fits.DISPLAYS:
        return fits.draw_table(name, table, **options)
    from fastresid.glmm.checks import figures as checks  # these need JAX, and the others do not

    return checks.draw_table(choose("plot", name, [*fits.DISPLAYS, *checks.DISPLAYS]), table, **options)
