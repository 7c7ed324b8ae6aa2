"""One self-contained HTML page: facts first, then notes, tables and figures."""

from __future__ import annotations

import base64
import io
import itertools
import os
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fastresid.io.values.columns import is_number
from fastresid.io.write import atomic, check_output
from fastresid.version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_ROWS = 200  # of each table
_DPI, _SHOWN_DPI = 150, 110  # a picture is stored finer than the page shows it


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.5g}"
    return "-" if value is None else str(value)


def _table(heading: str, table: pa.Table, flagged: Iterable[bool]) -> dict[str, Any]:
    columns = [map(_cell, column.to_pylist()) for column in table.slice(0, MAX_ROWS).columns]
    kinds = ["number" if is_number(field.type) else "text" for field in table.schema]
    rows = list(zip(zip(*columns, strict=True), itertools.chain(flagged, itertools.repeat(False)), strict=False))
    return {"heading": heading, "names": table.column_names, "kinds": kinds, "rows": rows, "total": len(table)}


def _figure(caption: str, figure: Figure) -> dict[str, Any]:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=_DPI)
    data = base64.b64encode(picture.getvalue()).decode()
    return {"caption": caption, "data": data, "width": round(figure.get_figwidth() * _SHOWN_DPI)}


def write_report(
    path: str | os.PathLike[str],
    title: str,
    facts: Mapping[str, str],
    tables: Mapping[str, pa.Table],
    notes: Iterable[str] = (),
    figures: Iterable[tuple[str, Figure]] = (),
    *,
    facts_heading: str = "Held constant",
    findings: Iterable[str] = (),
    flagged: Mapping[str, Iterable[bool]] | None = None,
) -> None:
    """Write the page whole or not at all. All text is escaped, and empty tables are left out.

    figures: captions with their figures. A generator keeps only one in memory.
    flagged: by a table's heading, whether each of its rows is to be marked.
    """
    import jinja2

    path = Path(path).expanduser()
    check_output(path, table=False)
    template = resources.files("fastresid.report").joinpath("page.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        title=title,
        facts_heading=facts_heading,
        facts=facts,
        findings=list(findings),
        notes=list(notes),
        tables=[_table(name, table, (flagged or {}).get(name, ())) for name, table in tables.items() if len(table)],
        figures=[_figure(caption, figure) for caption, figure in figures],
        version=__version__,
    )
    with atomic(path) as temporary:
        temporary.write_text(page, "utf-8", "backslashreplace")
