"""The look that all figures share. It leaves Matplotlib's global state alone, and needs no display."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np

from fastresid.errors import FastresidError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

P = ParamSpec("P")
Limits = tuple[float, float]
MAX_PANELS = 96
_TITLE_LETTERS_PER_INCH = 11.5
# Okabe and Ito's palette, whose colours stay distinct under the common kinds of colour blindness.
BLUE, VERMILION, GREEN, PURPLE, ORANGE = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00"
COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE)
INK, GREY = "#222222", "#777777"
_SETTINGS = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "figure.titlesize": 10.5,
    "figure.labelsize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "text.parse_math": False,
}


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def styled(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Draws in the shared style, and keeps users' text from being read as mathematics or control codes."""

    @functools.wraps(draw)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Figure:
        import matplotlib.style
        from matplotlib.text import Text

        with matplotlib.style.context(["default", _SETTINGS]):
            figure = draw(*args, **kwargs)
            for text in figure.findobj(Text):
                text.set_text(_printable(text.get_text()))
        return figure

    return wrapped


def short(label: object, most: int = 36) -> str:
    """A label that leaves room for the plot. Both ends are kept, since names often differ only at one."""
    text = _printable(str(label))
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def with_units(words: str, units: str | None) -> str:
    return f"{short(words)} ({units})" if units else short(words)


def grid(rows: int, columns: int, title: str, size: Limits = (3.5, 2.7), **sharing: Any) -> tuple[Figure, np.ndarray]:
    """A figure and its rows of axes, each of `size` inches. They share both scales unless told otherwise."""
    from fastresid.report.canvas import PlainTextFigure

    if rows * columns > MAX_PANELS:
        raise FastresidError(f"This figure would have {rows * columns:,} panels, over {MAX_PANELS}. Draw fewer.")
    figure = PlainTextFigure(figsize=(max(columns * size[0] + 0.5, 6), rows * size[1] + 0.7), layout="constrained")
    # Matplotlib's own wrapping reads text between dollar signs as mathematics, whatever the settings.
    width = int(figure.get_figwidth() * _TITLE_LETTERS_PER_INCH)
    figure.suptitle("\n".join(textwrap.fill(line, width) for line in title.split("\n")), fontweight="bold")
    sharing = {"sharex": True, "sharey": True, **sharing}
    return figure, figure.subplots(rows, columns, squeeze=False, **sharing)


def _ends(values: np.ndarray) -> np.ndarray:
    ends = np.array([values.min(), values.max()] if len(values) else [], float)
    return ends if np.isfinite(ends).all() else _ends(values[np.isfinite(values)])


def limits(arrays: Iterable[np.ndarray], *, symmetric: bool = False) -> Limits:
    """A range that holds every finite value of every array, with a margin."""
    ends = np.concatenate([[], *map(_ends, arrays)])
    low, high = (float(ends.min()), float(ends.max())) if len(ends) else (0.0, 0.0)
    if symmetric:
        low, high = min(low, -high), max(high, -low)
    margin = max(0.05 * (high - low), 1e-9 * abs(high)) if high > low else 0.05 * abs(high) or 1.0
    return low - margin, high + margin
