"""Figures and reports."""

import functools
from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure

from fastresid.errors import choose
from fastresid.plots import fits

# Each draws a figure from a table, and from options of its own.
PLOTS: dict[str, Callable[..., Figure]] = {name: functools.partial(fits.draw_table, name) for name in fits.DISPLAYS}


def plot(table: Any, name: str, **options: Any) -> Figure:
    """A Matplotlib figure of one fit, from the result of `residuals` or any table that `compare` takes.

    name: residuals, observed, clusters, individuals or normalised.
    target: the targets to draw, a row each; by default all that the table has.
    x: for residuals and normalised: "time", "prediction" or a column.
    """
    return PLOTS[choose("plot", name, PLOTS)](table, **options)
