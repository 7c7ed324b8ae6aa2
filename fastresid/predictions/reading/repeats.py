"""Finds endpoints under an unusual column name, by the times that they repeat within a subject."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fastresid.errors import FastresidError
from fastresid.io.values.columns import Role
from fastresid.io.values.partition import Partition, changes, flat
from fastresid.predictions.reading.columns import MAX_ENDPOINTS, OCCASIONS, all_of, is_residual_table
from fastresid.predictions.reading.records import Records
from fastresid.predictions.reading.rows import Kind
from fastresid.predictions.reading.values import as_labels, labels_differ

_SEARCHED = 200_000  # records, about, that are sorted in search of repeats far apart
_NO_ENDPOINT = re.compile(r"(?i)[cein]{0,2}(pred?|w?res?)i?|npde?|row|tad|amt|mdv|evid")
_FITTED = re.compile(r"(?i)pred|ipre|wre|npd|_resid|_mean")  # but PREDNISOLONE is not, so the values decide


def _distant_repeats(subjects: Partition, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of records with one subject and time, among all subjects or an even sample of very many."""
    sampled = np.arange(subjects.count) % (subjects.n // _SEARCHED + 1) == 0
    rows = np.flatnonzero(subjects.spread(sampled))[: 2 * _SEARCHED]
    codes = subjects.codes[rows]
    order = np.lexsort((time[rows], codes))
    rows, codes = rows[order], codes[order]
    same = (codes[1:] == codes[:-1]) & (time[rows[1:]] == time[rows[:-1]])
    return rows[:-1][same], rows[1:][same]


def _repeats(table: Records) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of records with one subject and time, and no dose between them."""
    subjects, time = table.subjects(), table.numbers(table.roles["time"])
    within = ~changes(subjects)
    first = np.flatnonzero(within & (time[1:] == time[:-1]))
    second = first + 1
    parts = Partition.of([subjects], table.n)
    if not parts.grouped or np.any(within & (time[1:] < time[:-1])):
        earlier, later = _distant_repeats(parts, time)
        far = later > earlier + 1
        first, second = np.append(first, earlier[far]), np.append(second, later[far])
    if len(first) and table.rows is not None:
        doses, runs = np.flatnonzero(table.kinds == Kind.DOSE), np.flatnonzero(~within)
        dosed = np.searchsorted(doses, table.rows[first]) != np.searchsorted(doses, table.rows[second])
        kept = ~dosed | (np.searchsorted(runs, first) != np.searchsorted(runs, second))
        first, second = first[kept], second[kept]
    return first, second


def _are_codes(table: Records, name: str, labels: pa.Array, count: int) -> bool:
    """Fractions are codes only if subjects share them, as they do not share a clearance that varies by occasion."""
    if not pa.types.is_floating(labels.type):
        return True
    subjects = table.subjects()
    sharing = min(2, Partition.of([subjects], table.n).count)
    return not _FITTED.search(name) and Partition.of([subjects, labels], table.n).count >= sharing * count


def _groups_records(table: Records, name: str) -> bool:
    """A column that numbers the records tells any two apart, so it explains nothing."""
    return 2 * Partition.of([table.labels(name)], table.n).count <= max(table.n, 4)


def _telling_column(table: Records, others: list[str], explained: Sequence[str], key: Sequence[str]) -> str | None:
    """The column of few labels that tells apart most of the repeats which nothing else explains."""
    first, second = _repeats(table)
    if not len(first):
        return None
    for name in [*explained, *(name for name in key if _groups_records(table, name))]:
        kept = ~labels_differ(table.labels(name).take(first), table.labels(name).take(second))
        first, second = first[kept], second[kept]
    if len(first) and (predicted := table.roles.get("typical", table.roles.get("conditional"))):
        kept = table.numbers(predicted)[first] != table.numbers(predicted)[second]  # else assays of one sample
        first, second = first[kept], second[kept]
    if not len(first):
        return None
    columns, found = table.source.read(dict.fromkeys(others, Role.LABEL)), []
    for name in (name for name in others if not pa.types.is_nested(columns[name].type)):
        labels = as_labels(name, table.own(flat(columns[name])))
        told = np.count_nonzero(labels_differ(labels.take(first), labels.take(second)))
        if 2 * told >= len(first):
            count = Partition.of([labels], table.n).count
            if count <= min(MAX_ENDPOINTS, max(table.n // 2, 2)) and _are_codes(table, name, labels, count):
                found.append((-told, count, name))
    if not found:
        return None
    _, _, name = min(found)  # the most repeats told apart, then the fewest labels
    return name


def refuse_hidden_endpoints(
    tables: Sequence[Records], endpoints: Sequence[str | None], strata: Sequence[str] = (), key: Sequence[str] = ()
) -> None:
    """strata: columns whose values are kept apart anyway. key: those that the user says identify a record."""
    if any("endpoint" in table.candidate.columns for table in tables):
        return
    for table, endpoint in zip(tables, endpoints, strict=True):
        timed = {"subject", "time"} <= table.roles.keys() and table.is_numeric(table.roles["time"])
        if not timed or is_residual_table(table.source) or (any(endpoints) and not endpoint):
            continue
        explained = [*table.endpoints, *all_of(table.source, *OCCASIONS, *strata)]
        known = {*table.roles.values(), *table.flags, *explained}
        others = [c for c in table.source.names if c not in known and not _NO_ENDPOINT.fullmatch(c.strip())]
        if others and (name := _telling_column(table, others, explained, all_of(table.source, *key))):
            raise FastresidError(
                f"{table.name} repeats times within a subject, and column {name!r} tells those records apart. "
                f"Endpoints are never pooled: add --column endpoint={name.strip()}, or endpoint=none if there is one."
            )
