"""Prints tables to stdout and messages to stderr. Users' text is never read as markup or control codes."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa

MAX_ROWS = 60
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def say(message: str) -> None:
    print(_printable(message), file=sys.stderr, flush=True)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(_printable(note))


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"
    return "-" if value is None else _printable(str(value))


def print_table(table: "pa.Table", total: int | None = None, rest: str = "Write them all with -o.") -> None:
    """The first rows of a table that has `total` in all. No cell is cut short, however narrow the terminal."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from fastresid.io.values.columns import is_number

    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for field in table.schema:
        shown.add_column(
            Text(_printable(field.name)), justify="right" if is_number(field.type) else "left", no_wrap=True
        )
    for row in zip(*(column.to_pylist() for column in table.slice(0, MAX_ROWS).columns), strict=True):
        shown.add_row(*(Text(_cell(value)) for value in row))
    console = Console(width=10_000)
    with console.capture() as captured:
        console.print(shown)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    if (total := total or len(table)) > MAX_ROWS:
        print(f"The first {MAX_ROWS} of {total:,} rows. {rest}")


def deliver(table: "pa.Table", output: Path | None, notes: Iterable[str] = ()) -> None:
    """Write the table, or print it with its notes."""
    from fastresid.io.write import write_tables

    if output is None:
        print_table(table)
        print()
        print_notes(notes)
    else:
        write_tables(output, [table])
