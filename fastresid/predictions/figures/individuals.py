"""Individual fits: the same subjects, in the same order, for every candidate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.errors import FastresidError, listing
from fastresid.io.values.labels import label_text
from fastresid.predictions.endpoints import EndpointFits
from fastresid.predictions.figures.profiles import Profiles
from fastresid.predictions.scores import sums_by
from fastresid.report.panels import MAX_POINTS
from fastresid.report.style import COLOURS, INK, MAX_PANELS, grid, limits, short, styled
from fastresid.resources import whole_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ACROSS = 6
_SAMPLED, _WORST = 1000, 50  # records that are drawn of a subject with too many
_LINES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))


def _choose(fits: EndpointFits, subjects: int | Sequence[Any]) -> tuple[np.ndarray, str]:
    """The subjects' numbers, and how they were chosen. No candidate has more say in it than another."""
    parts, word = fits.subjects, fits.cluster_word
    if not isinstance(subjects, int | np.integer):
        wanted = [subjects] if isinstance(subjects, str) else list(subjects)
        text = pa.array([label_text(pa.array([label]))[0].as_py() for label in wanted], pa.string())
        known = label_text(fits.subject_labels.take(parts.first))
        found = pc.index_in(text, known)
        if found.null_count or not wanted:
            unknown = listing(text.filter(found.is_null()).to_pylist())
            raise FastresidError(
                f"No {word} {unknown} has records here. Choose from: {listing(known[:13].to_pylist())}."
            )
        return found.to_numpy(), f"{word.capitalize()}s as named by the user"
    count = whole_number("subjects", subjects, 1, MAX_PANELS)
    if parts.count <= count:
        return np.arange(parts.count), f"All {parts.count} {word}s, in order of appearance"
    errors = np.sum([totals.squared for totals in sums_by(fits, parts).values()], axis=0) / parts.sizes
    chosen = np.argsort(errors, kind="stable")[np.linspace(parts.count - 1, 0, count).round().astype(int)[::-1]]
    pooled = ", pooled over the candidates" if len(fits.names) > 1 else ""
    return chosen, f"{count} of {parts.count:,} {word}s, evenly spaced from the best RMSE to the worst{pooled}"


def _thinned(fits: EndpointFits, rows: np.ndarray) -> np.ndarray:
    """Which of a subject's records to draw: all, or of very many an even sample and every fit's worst."""
    if len(rows) <= MAX_POINTS:
        return np.arange(len(rows))
    errors = (np.abs(fits.observed[rows] - predicted[rows]) for predicted in fits.predicted.values())
    worst = [np.argpartition(error, -_WORST)[-_WORST:] for error in errors]
    return np.unique(np.concatenate([np.linspace(0, len(rows) - 1, _SAMPLED).astype(int), *worst]))


@styled
def individuals(fits: EndpointFits, subjects: int | Sequence[Any] = _ACROSS, *, free_y: bool = False) -> Figure:
    fits.require_subjects()
    chosen, how = _choose(fits, subjects)
    labels = label_text(fits.subject_labels.take(fits.subjects.first[chosen]))
    across, models = min(len(chosen), _ACROSS), len(fits.names)
    title = fits.title("Individual fits") + (" (vertical ranges differ: panels are not comparable)" if free_y else "")
    figure, axes = grid(-(-len(chosen) // across) * models, across, title, (1.65, 1.8), sharey=not free_y)
    profiles = {table.name: Profiles(fits, table, fits.subjects.first[chosen]) for table in fits.tables}
    for k, (code, label) in enumerate(zip(chosen, labels.to_pylist(), strict=True)):
        rows = np.flatnonzero(fits.subjects.codes == code)
        x = fits.time[rows] if fits.time_table else np.arange(1.0, len(rows) + 1)
        shown = _thinned(fits, rows)
        heading = f"{fits.cluster_word} {short(label, 14)}"
        heading += f"\n{len(shown):,} of {len(rows):,} records" if len(shown) < len(rows) else ""
        rows, x = rows[shown], x[shown]
        for m, model in enumerate(fits.names):
            panel = axes[k // across * models + m, k % across]
            panel.set_title(f"{short(model, 20)}\n{heading}", fontsize=8.5)
            size = 3 if len(rows) < 200 else 1
            panel.plot(x, fits.observed[rows], "o", color=INK, ms=size, label="observed", gid="records", zorder=3)
            for target, colour, line in zip(fits.targets, COLOURS * 2, _LINES * 2, strict=False):
                times, values = profiles[model].curve(target, rows, x)
                # A piece of one point has no line to show it.
                known = np.pad(~np.isnan(values), 1)
                single = np.flatnonzero(known[1:-1] & ~known[:-2] & ~known[2:]).tolist()
                marks = {"marker": "_", "markevery": single} if single else {}
                panel.plot(times, values, color=colour, linestyle=line, label=target, gid=target, **marks)
    used = [panel for panel in axes.flat if panel.lines]
    xlim, ylim = (limits(line.get_xydata()[:, k] for panel in used for line in panel.lines) for k in (0, 1))
    for panel in axes.flat:
        panel.set_visible(bool(panel.lines))
        panel.set(xlim=xlim, **({} if free_y else {"ylim": ylim}))
    for panel in axes[:, 0]:
        panel.set_ylabel(fits.label("Outcome"))
    for column in axes.T:
        last = [panel for panel in column if panel.lines][-1]
        last.set_xlabel(fits.time_label if fits.time_table else "Position")
        last.tick_params(labelbottom=True)
    figure.legend(handles=list(used[0].lines), loc="outside lower center", ncols=6, title=how, title_fontsize=8.5)
    return figure
