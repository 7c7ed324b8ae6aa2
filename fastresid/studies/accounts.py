"""Merges parts into tables that account for every replicate in the records or the estimates."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.engine.binding.batch import OK
from fastresid.engine.binding.estimates import Estimates
from fastresid.errors import FastresidError, listing
from fastresid.glmm.totals import failed
from fastresid.io.files import partitions
from fastresid.io.values.columns import Role, common_type, find_column, is_number, is_text
from fastresid.io.values.labels import comparable
from fastresid.io.values.partition import Partition, flat
from fastresid.io.values.spelling import typed
from fastresid.studies.levels import joined, judge_references
from fastresid.studies.parts import Part

FIT_COLUMNS = ("converged", "n_records")
# The columns that are still true of a replicate that failed.
_HEADINGS, _RECORD_COUNTS = ("target", "check", "df_rule"), ("n_records", "n_missing")


class Accounts(NamedTuple):
    """An entry for each replicate, and for each unreadable file whose replicates cannot be named."""

    labels: pa.Table
    status: np.ndarray  # OK, or why the entry was not analysed
    is_replicate: np.ndarray
    sought: dict[str, np.ndarray]  # for each fault that only the estimates reveal, whether they could have
    summary: pa.Table  # the same number of rows for each entry, in order
    checks: pa.Table  # likewise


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
    """Fail the replicates whose estimates say so. That replaces an earlier status, of which it is the likely cause."""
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
    labels, status, files, found = entries.labels, entries.status, entries.files, entries.found
    width = len(table) // count
    replicate = np.arange(len(found)).repeat(width)
    index = (np.maximum(found, 0)[:, None] * width + np.arange(width)).ravel()
    analysed, absent = (status == OK)[replicate], (found < 0)[replicate]
    columns = {name: labels[name].take(replicate) for name in labels.column_names}
    for name in table.column_names[labels.num_columns :]:
        hidden = None if name in _HEADINGS else absent if name in _RECORD_COUNTS else ~analysed
        columns[name] = table[name].take(pa.array(index, mask=hidden))
    columns["status"] = pc.coalesce(columns["status"], pa.array(status, pa.string()).take(replicate))
    return pa.table(columns | {"file": pa.array(files, pa.string()).take(replicate)})


class _Entries(NamedTuple):
    """Replicates or files to account for."""

    labels: pa.Table
    status: np.ndarray
    files: np.ndarray  # None for a replicate that is in no file
    found: np.ndarray  # among the parts' replicates; -1 if in none
    is_replicate: np.ndarray

    @staticmethod
    def absent(labels: pa.Table, status: str, file: str | None, *, is_replicate: bool) -> "_Entries":
        n = len(labels)
        return _Entries(
            labels, np.full(n, status, object), np.full(n, file, object), np.full(n, -1), np.full(n, is_replicate)
        )

    def take(self, rows: np.ndarray) -> "_Entries":
        return _Entries(*(field.take(rows) for field in self))


def _once_each(entries: _Entries) -> _Entries:
    """A replicate that is in several files fails. Entries that lack a label cannot be told to be the same."""
    count = len(entries.labels)
    unnamed = np.logical_or.reduce([column.is_null().to_numpy() for column in entries.labels.columns])
    same = Partition.of([*entries.labels.columns, pa.array(np.where(unnamed, np.arange(count), -1))], count)
    copies: dict[int, list[str]] = {}
    for k in np.flatnonzero(same.spread(same.sizes > 1)).tolist():
        copies.setdefault(int(same.codes[k]), []).append(entries.files[k])
    entries = entries.take(same.first)
    for code, places in copies.items():
        entries.status[code] = f"duplicate: in {listing(places)}"
    return entries


def _without_records(estimates: Estimates, seen: pa.Table, *, unreadable: bool) -> _Entries:
    labels = estimates.unmatched(seen)
    where = "any file that could be read" if unreadable else "any file"
    lost = _Entries.absent(labels, f"missing records: none in {where}", file=None, is_replicate=True)
    if len(labels) and "converged" in estimates.numbers:
        lost.status[estimates.values("converged", estimates.rows(labels)) == 0] = "missing records: the fit failed"
    return lost


def _together(lots: list[_Entries]) -> _Entries:
    labels, *others = zip(*lots, strict=True)
    return _Entries(_stack(list(labels)), *map(np.concatenate, others))


def _in_order(entries: _Entries) -> _Entries:
    names = entries.labels.column_names
    keys = [name for name in names if entries.labels[name].null_count < len(entries.labels)] or names[:1]
    return entries.take(pc.sort_indices(entries.labels, [(name, "ascending") for name in keys]).to_numpy())


def _sought(
    entries: _Entries, estimates: Estimates | None, rows: np.ndarray, *, complete: bool
) -> dict[str, np.ndarray]:
    """`rows` are the estimates' rows for the parts' replicates."""

    def stated(column: str) -> np.ndarray:
        if estimates is None or column not in estimates.numbers:
            return np.zeros(len(entries.found), bool)
        return (entries.found >= 0) & ~np.isnan(estimates.values(column, rows[entries.found]))

    return {
        "missing records": np.full(len(entries.found), estimates is not None and complete),
        "not converged": stated("converged"),
        "count mismatch": stated("n_records"),
    }


def account(parts: Mapping[Path, Part], by: list[str], estimates: Estimates | None, *, complete: bool) -> Accounts:
    """If `complete`, these are all of the study's files, so estimates that match none of them lack their records."""
    filled = {file: part for file, part in parts.items() if part.summary is not None}
    summaries: list[pa.Table] = [part.summary for part in filled.values()]
    summary, checks = _stack(summaries), _stack([part.checks for part in filled.values()])
    width = len(summary["target"].unique())
    sizes = [len(table) // width for table in summaries]
    count, labels = sum(sizes), summary.select(by).take(np.arange(0, len(summary), width))
    files, status = np.repeat(np.array(list(map(str, filled)), object), sizes), _first_faults([summary, checks], count)
    rows = np.empty(0, int)
    if estimates is not None:
        rows = np.concatenate([estimates.rows(table.select(by))[::width] for table in summaries])
        _judge_fits(status, estimates, rows, summary)
    judge_references(status, joined([part.references for part in filled.values()]))

    lots = [_Entries(labels, status, files, found=np.arange(count), is_replicate=np.ones(count, bool))]
    errors = {file: f"unreadable file: {part.error}" for file, part in parts.items() if part.error}
    for file, reason in errors.items():
        if file in filled:
            status[files == str(file)] = reason
        else:
            named = _file_labels(file, by)
            lots.append(_Entries.absent(named, reason, str(file), is_replicate=len(named.drop_null()) > 0))
    entries = _once_each(_together(lots))
    if estimates is not None and complete:
        entries = _together([entries, _without_records(estimates, entries.labels, unreadable=bool(errors))])
    entries = _in_order(entries)
    return Accounts(
        labels=entries.labels,
        status=entries.status,
        is_replicate=entries.is_replicate,
        sought=_sought(entries, estimates, rows, complete=complete),
        summary=_rows(summary, count, entries),
        checks=_rows(checks, count, entries),
    )
