"""Puts a simulation whose rows are in another order into that of its replicates and of the observed rows."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastresid.errors import FastresidError
from fastresid.io.sources import Source
from fastresid.io.values.columns import is_number
from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition, flat, stable_order
from fastresid.predictions.matching.join import SortKeys, partners
from fastresid.predictions.matching.keys import describe
from fastresid.predictions.reading.precision import UNROUNDED, Precision
from fastresid.predictions.reading.records import Records
from fastresid.predictions.reading.rows import Kind
from fastresid.predictions.reading.selection import MAX_ROWS
from fastresid.predictions.reading.values import alike, as_labels, printed_digits, require_numbers
from fastresid.resources import memory_limit

_PIECE_ROWS = 1 << 18  # rows, or one replicate if that has more


class Misaligned(FastresidError):
    """Simulated rows that do not repeat the observed ones. Without a message, it confirms an earlier one."""


class SimulatedTable(NamedTuple):
    name: str
    source: Source
    keys: Mapping[str, str]  # the columns that align the rows: from the observed table's name to this table's


def _held(name: str, pieces: Iterator[pa.Table], mark: str) -> pa.Table:
    held, size, count, most = [], 0, 0, memory_limit() / 6
    for piece in pieces:
        held.append(piece)
        size, count = size + piece.nbytes, count + len(piece)
        if size > most or count > MAX_ROWS:
            raise FastresidError(
                f"{name} does not repeat the observed rows in order, and is too large to rearrange in memory. "
                f"Sort it by {mark}, and within that as the observed table."
            )
    return pa.concat_tables(held).combine_chunks()


def _places(simulations: SimulatedTable, table: pa.Table, rows: Records) -> tuple[np.ndarray, bool]:
    """Where a table of whole replicates has each observed row of each, or -1; and whether the keys are unique."""
    n = len(table)
    replicate, row = np.divmod(np.arange(n), rows.n)
    labels, times, precision = [pa.array(np.tile(replicate, 2))], [np.zeros(n)] * 2, UNROUNDED
    for own, ours in simulations.keys.items():
        column = flat(table[ours])
        if own == rows.roles.get("time") and rows.is_numeric(own) and is_number(column.type):
            times = [rows.numbers(own)[row], require_numbers(ours, column, simulations.source)]
            digits = printed_digits(simulations.source, ours, column.type)
            precision = rows.precision(own).coarser(Precision(digits) if digits else Precision.of(times[1]))
        else:
            labels.append(pa.concat_arrays(alike([rows.labels(own).take(row), as_labels(ours, column)])))
    # A missing time pairs with another missing one.
    labels.append(pa.array(np.concatenate([~np.isfinite(time) for time in times]).view(np.uint8)))
    groups = np.split(Partition.of(labels, 2 * n).codes, 2)
    wanted, found = (SortKeys(g, np.where(np.isfinite(t), t, 0.0)) for g, t in zip(groups, times, strict=True))
    used = np.flatnonzero(rows.own(rows.kinds) <= Kind.CENSORED.value)
    unique = Partition.of([pa.array(part[used]) for part in wanted], len(used)).count == len(used)
    return partners(wanted, found, precision), unique


def regrouped(
    simulations: SimulatedTable, pieces: Iterator[pa.Table], mark: str, layouts: Mapping[int, Records]
) -> Iterator[pa.Table]:
    """Whole replicates, as told apart by the column `mark`. layouts: the rows that one may hold, by their number."""
    name, table = simulations.name, _held(simulations.name, pieces, mark)
    parts = Partition.of([table[mark]], len(table))

    def refusal(replicate: int, words: str) -> Misaligned:
        if parts.grouped:  # the first difference in order says more
            return Misaligned()
        label = label_text(as_labels(mark, table[mark].slice(parts.first[replicate], 1)))[0].as_py()
        return Misaligned(f"{mark}={label} of {name} {words}. Each replicate must hold the observed rows once.")

    size = int(parts.sizes[0]) if parts.sizes[0] in layouts else min(layouts)
    if (odd := parts.sizes != size).any():
        raise refusal(int(np.argmax(odd)), f"has {parts.sizes[np.argmax(odd)]:,} rows in place of {size:,}")
    rows, order, step = layouts[size], stable_order(parts.codes), max(_PIECE_ROWS // size, 1) * size
    for start in range(0, len(table), step):
        piece = table.take(order[start : start + step])
        places, unique = _places(simulations, piece, rows)
        if places.min() < 0:
            replicate, k = divmod(start + int(np.argmin(places)), size)
            raise refusal(replicate, f"lacks {describe(rows, list(simulations.keys), k)}")
        if not unique and np.any(np.diff(places) != 1):
            raise FastresidError(
                f"{name} is not in the order of {rows.name}, and {', '.join(simulations.keys)} cannot tell all records "
                "apart. Sort it as the observed table, or name columns that identify a record with --key."
            )
        yield piece.take(places)
