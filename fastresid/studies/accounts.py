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


def _rows(table: pa.Table, count: int, entries: "_Entries") -> pa.Table:
    """Each replicate's rows of `table`, which holds `count` replicates. One that failed keeps only its status."""
    (labels, status, files, found, _), width = entries, len(table) // count
    replicate = np.arange(len(found)).repeat(width)
    index = (np.maximum(found, 0)[:, None] * width + np.arange(width)).ravel()
    analysed, absent = (status == OK)[replicate], (found < 0)[replicate]
    columns = {name: labels[name].take(replicate) for name in labels.column_names}
    for name in table.column_names[labels.num_columns :]:
        hidden = (absent if name.startswith("n_") else None) if name in _KEPT else ~analysed
        columns[name] = table[name].take(pa.array(index, mask=hidden))
    columns["status"] = pc.coalesce(columns["status"], pa.array(status, pa.string()).take(replicate))
    return pa.table(columns | {"file": pa.array(files, pa.string()).take(replicate)})


class _Entries(NamedTuple):
    """Replicates or files to account for."""

    labels: pa.Table
    status: np.ndarray
    files: np.ndarray
    found: np.ndarray  # among the parts' replicates; -1 if in none
    is_replicate: np.ndarray

    @staticmethod
    def absent(labels: pa.Table, status: str, file: str | None, is_replicate: bool) -> "_Entries":
        n = len(labels)
        return _Entries(
            labels, np.full(n, status, object), np.full(n, file, object), np.full(n, -1), np.full(n, is_replicate)
        )

    def take(self, rows: np.ndarray) -> "_Entries":
        return _Entries(*(field.take(rows) for field in self))


def _once_each(entries: _Entries) -> _Entries:
    """A replicate that is in several files fails."""
    same = Partition.of(entries.labels.columns, len(entries.labels))
    copies: dict[int, list[str]] = {}
    for k in np.flatnonzero(same.spread(same.sizes > 1)).tolist():
        copies.setdefault(int(same.codes[k]), []).append(entries.files[k])
    entries = entries.take(same.first)
    for code, places in copies.items():
        entries.status[code] = f"duplicate: in {listing(places)}"
    return entries


def _without_records(estimates: Estimates, seen: pa.Table, unreadable: bool) -> _Entries:
    labels = estimates.unmatched(seen)
    lost = _Entries.absent(labels, "missing records: none in any file" + " that could be read" * unreadable, None, True)
    if len(labels) and "converged" in estimates.numbers:
        lost.status[estimates.values("converged", estimates.rows(labels)) == 0] = "missing records: the fit failed"
    return lost


def _in_order(lots: list[_Entries]) -> _Entries:
    labels, *others = zip(*lots, strict=True)
    entries = _Entries(_stack(list(labels)), *map(np.concatenate, others))
    names = entries.labels.column_names
    keys = [name for name in names if entries.labels[name].null_count < len(entries.labels)] or names[:1]
    return entries.take(pc.sort_indices(entries.labels, [(name, "ascending") for name in keys]).to_numpy())


def account(parts: Mapping[Path, Part], by: list[str], estimates: Estimates | None, complete: bool) -> Accounts:
    """If `complete`, these are all of the study's files, so estimates that match none of them lack their records."""
    filled = {file: part for file, part in parts.items() if part.summary is not None}
    summary, checks = (_stack([part[k] for part in filled.values()]) for k in (0, 1))
    width = len(summary["target"].unique())
    sizes = [len(part.summary or ()) // width for part in filled.values()]
    count, labels = sum(sizes), summary.select(by).take(np.arange(0, len(summary), width))
    files, status = np.repeat(np.array(list(map(str, filled)), object), sizes), _first_faults([summary, checks], count)
    if estimates is not None:
        rows = [estimates.rows(part.summary.select(by))[::width] for part in filled.values() if part.summary]
        _judge_fits(status, estimates, np.concatenate(rows), summary)

    unread = []
    errors = {file: f"unreadable file: {part.error}" for file, part in parts.items() if part.error}
    for file, reason in errors.items():
        if file in filled:
            status[files == str(file)] = reason
        else:
            named = _file_labels(file, by)
            unread.append(_Entries.absent(named, reason, str(file), len(named.drop_null()) > 0))
    lots = [_once_each(_Entries(labels, status, files, np.arange(count), np.ones(count, bool)))]
    if estimates is not None and complete:
        lots.append(_without_records(estimates, _stack([labels, *(lot.labels for lot in unread)]), bool(errors)))
    entries = _in_order(lots + unread)
    return Accounts(
        entries.labels, entries.status, entries.is_replicate, *(_rows(t, count, entries) for t in (summary, checks))
    )
