"""Merges parts into tables that account for every replicate in the records or the estimates."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.diagnostics.totals import failed
from fastresid.engine.batch import OK
from fastresid.engine.estimates import Estimates
from fastresid.engine.labels import comparable
from fastresid.engine.partition import Partition, flat
from fastresid.errors import FastresidError, listing
from fastresid.io.columns import Role, common_type, find_column, is_number, is_text
from fastresid.io.files import partitions
from fastresid.io.spelling import typed
from fastresid.studies.parts import Part

FIT_COLUMNS = ("converged", "n_records")
_KEPT = ("target", "check", "df_rule", "n_records", "n_missing")  # still true of a replicate that failed


class Accounts(NamedTuple):
    labels: pa.Table  # of each replicate, and of each unreadable file
    status: np.ndarray
    is_replicate: np.ndarray
    summary: pa.Table
    checks: pa.Table


def _stack(tables: list[pa.Table]) -> pa.Table:
    """Files may give one label different types: 7 in one, and 7b beside it in another."""
    columns = {}
    for name in tables[0].column_names:
        kind = pa.null()
        for table in tables:
            kind = common_type(kind, table[name].type)
        numeric = next((table[name].type for table in tables if is_number(table[name].type)), None)
        pieces = [comparable(table[name], numeric or kind) if is_text(kind) else flat(table[name]) for table in tables]
        columns[name] = pa.concat_arrays([piece.cast(kind) for piece in pieces])
    return pa.table(columns)


def _file_labels(file: Path, by: list[str]) -> pa.Table:
    """What the folders of an unreadable file say about it."""
    folders = partitions(file)
    texts = {name: folders.get(find_column(name, list(folders), file) or "") for name in by}
    return pa.table({name: typed(pa.chunked_array([[text]], pa.string()), Role.LABEL) for name, text in texts.items()})


def _first_faults(tables: list[pa.Table], count: int) -> np.ndarray:
    status = np.full(count, OK, object)
    for table in tables[::-1]:
        encoded = flat(table["status"]).dictionary_encode()
        words, codes = np.array(encoded.dictionary.to_pylist(), object), encoded.indices.to_numpy().reshape(count, -1)
        bad = np.array([failed(word) for word in words])[codes]
        rows = np.flatnonzero(bad.any(axis=1))
        status[rows] = words[codes[rows, bad[rows].argmax(axis=1)]]
    return status


def _judge_fits(status: np.ndarray, estimates: Estimates, rows: np.ndarray, summary: pa.Table) -> None:
    """The estimates' own word on each fit comes before any fault that it explains."""
    if "n_records" in estimates.numbers:
        stated, step = estimates.values("n_records", rows), len(summary) // len(rows)
        used, missing = (summary[name].to_numpy()[::step] for name in ("n_records", "n_missing"))
        differs = ~np.isnan(stated) & (stated != used) & (stated != used + missing)
        for k in np.flatnonzero(differs & [not s.startswith("duplicate") for s in status]):
            status[k] = f"count mismatch: {used[k]} usable records, but the fit had n_records = {stated[k]:.0f}"
    if "converged" in estimates.numbers:
        status[estimates.values("converged", rows) == 0] = "not converged: the estimates say so"


def refuse_unclear_fits(estimates: Estimates) -> None:
    for name in set(FIT_COLUMNS) & set(estimates.numbers):
        values, column = estimates.numbers[name], estimates.table[name]
        unclear = np.isnan(values) & ~column.is_null(nan_is_null=True).to_numpy()
        if name == "converged":
            unclear |= ~np.isnan(values) & (values != 0) & (values != 1)
        if unclear.any():
            wanted = "TRUE or FALSE" if name == "converged" else "a count"
            raise FastresidError(
                f"The estimates have {name} = {column[unclear.argmax()].as_py()!r}. It must be {wanted}."
            )


def _rows(
    table: pa.Table, found: np.ndarray, count: int, labels: pa.Table, status: np.ndarray, files: pa.Array
) -> pa.Table:
    """Each replicate's rows of `table`, which holds `count` replicates. One that failed keeps only its status."""
    width = len(table) // count
    replicate = np.arange(len(found)).repeat(width)
    index = (np.maximum(found, 0)[:, None] * width + np.arange(width)).ravel()
    analysed, absent = (status == OK)[replicate], (found < 0)[replicate]
    columns = {name: labels[name].take(replicate) for name in labels.column_names}
    for name in table.column_names[labels.num_columns :]:
        hidden = (absent if name.startswith("n_") else None) if name in _KEPT else ~analysed
        columns[name] = table[name].take(pa.array(index, mask=hidden))
    columns["status"] = pc.coalesce(columns["status"], pa.array(status, pa.string()).take(replicate))
    return pa.table(columns | {"file": files.take(replicate)})


def account(parts: Mapping[Path, Part], by: list[str], estimates: Estimates | None, complete: bool) -> Accounts:
    """If `complete`, these are all of the study's files, so estimates that match none of them lack their records."""
    filled = {file: part for file, part in parts.items() if part.summary is not None}
    unreadable = {file: f"unreadable file: {part.error}" for file, part in parts.items() if part.error}
    summary, checks = (_stack([part[k] for part in filled.values()]) for k in (0, 1))
    width = len(summary["target"].unique())
    sizes = [len(part.summary or ()) // width for part in filled.values()]
    count, labels = sum(sizes), summary.select(by).take(np.arange(0, len(summary), width))
    files, status = np.repeat(np.array(list(map(str, filled)), object), sizes), _first_faults([summary, checks], count)

    named = {file: _file_labels(file, by) for file in unreadable if file not in filled}
    planned = labels.slice(0, 0)
    if estimates is not None:
        rows = np.concatenate(
            [estimates.rows(part.summary.select(by))[::width] for part in filled.values() if part.summary]
        )
        _judge_fits(status, estimates, rows, summary)
        planned = estimates.unmatched(_stack([labels, *named.values()])) if complete else planned
    same = Partition.of(labels.columns, count)
    copies: dict[int, list[str]] = {}
    for k in np.flatnonzero(same.spread(same.sizes > 1)).tolist():
        copies.setdefault(int(same.codes[k]), []).append(files[k])
    for file in unreadable.keys() & filled.keys():
        status[files == str(file)] = unreadable.pop(file)
    for code, places in copies.items():
        status[same.first[code]] = f"duplicate: in {listing(places)}"

    lost = "missing records: none in any file" + " that could be read" * any(part.error for part in parts.values())
    lost_statuses = np.full(len(planned), lost, object)
    if estimates is not None and len(planned) and "converged" in estimates.numbers:
        lost_statuses[estimates.values("converged", estimates.rows(planned)) == 0] = "missing records: the fit failed"
    labels = _stack([labels.take(same.first), planned, *named.values()])
    status = np.array([*status[same.first], *lost_statuses, *unreadable.values()], object)
    files = np.array([*files[same.first], *[None] * len(planned), *map(str, unreadable)], object)
    found = np.concatenate([same.first, np.full(len(planned) + len(unreadable), -1)])
    order = pc.sort_indices(
        labels, [(name, "ascending") for name in by if labels[name].null_count < len(labels)] or [(by[0], "ascending")]
    ).to_numpy()
    labels, status, found, names = labels.take(order), status[order], found[order], pa.array(files[order], pa.string())
    tables = (_rows(table, found, count, labels, status, names) for table in (summary, checks))
    return Accounts(
        labels,
        status,
        np.array([True] * (same.count + len(planned)) + [len(t.drop_null()) > 0 for t in named.values()])[order],
        *tables,
    )
