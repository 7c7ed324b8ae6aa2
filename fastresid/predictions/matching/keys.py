"""Which columns identify a record."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fastresid.errors import FastresidError
from fastresid.io.values.columns import require_column
from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition, changes
from fastresid.predictions.reading.columns import MAX_ENDPOINTS, first_of, is_residual_table
from fastresid.predictions.reading.precision import UNROUNDED, Precision
from fastresid.predictions.reading.records import Records
from fastresid.predictions.reading.rows import Kind
from fastresid.predictions.reading.values import alike, printed_digits

_WIDER = "write the table again with more digits, as FORMAT=s1PE17.10"
_FEWEST_STARTS = 3  # IDs that show a common starting time to be the design


def endpoint_columns(tables: Sequence[Records]) -> list[str | None]:
    """Each table's column that tells its endpoints apart. One that all tables have is preferred."""
    varied = [[name for name in t.endpoints if changes(t.labels(name)).any()] for t in tables]
    # CMT may number one endpoint's compartment differently in each model, so it must vary in all to count as shared.
    for name in (name for names in varied for name in names):
        shared = [first_of(t.source, name) for t in tables]
        allowed = varied if name.upper() == "CMT" else [t.endpoints for t in tables]
        if all(own in names for own, names in zip(shared, allowed, strict=True)):
            return shared
    return [names[0] if names else None for names in varied]


def refuse_many_endpoints(name: str, count: int) -> None:
    if count > MAX_ENDPOINTS:
        raise FastresidError(
            f"Column {name!r} has {count:,} values, over the limit of {MAX_ENDPOINTS} endpoints. "
            "Name the right column with --column endpoint=NAME."
        )


def describe(table: Records, columns: Sequence[str], k: int) -> str:
    """`ID=3, TIME=12.5`."""
    one = table.take(np.array([k]))
    return ", ".join(f"{name.strip()}={label_text(one.labels(name))[0].as_py()}" for name in columns)


class Key:
    """Subject, time, endpoint and occurrence, as far as all tables have them; or the columns given.

    columns: for each table, its own names for the parts of the key.
    """

    def __init__(self, tables: Sequence[Records], given: Sequence[str], endpoints: Sequence[str | None]) -> None:
        self._tables = tables
        roles = [role for role in ("subject", "time") if all(role in t.roles for t in tables)]
        if not given and all(is_residual_table(t.source) for t in tables):
            given = ["row"]
        elif not given and "subject" not in roles:
            given = [name for name in ("ROW", "NUM") if all(t.source.has(name) for t in tables)][:1]
        self.given = bool(given)
        if given:
            self.columns = [[require_column(c, t.source.names, t.source.description) for c in given] for t in tables]
        elif roles:
            shared = [[name] if name and all(endpoints) else [] for name in endpoints]
            self.columns = [[t.roles[role] for role in roles] + own for t, own in zip(tables, shared, strict=True)]
        else:
            raise FastresidError(
                "Records are matched by key, never by position, but the tables share no ID, TIME or ROW column. "
                "Name columns that identify a record with --key."
            )
        self.words = ", ".join(name.strip() for name in self.columns[0]) + ("" if given else " and occurrence")
        # One part may be a measurement, which matches to its printed precision.
        self._time = next(filter(self._is_time, range(len(self.columns[0]))), None)
        for k, table in enumerate(tables):
            self._check(k, table)

    def _is_time(self, part: int) -> bool:
        pairs = [(t, names[part]) for t, names in zip(self._tables, self.columns, strict=True)]
        if not all(t.is_numeric(name) and name != t.roles.get("subject") for t, name in pairs):
            return False
        return any(name == t.roles.get("time") or pa.types.is_floating(t.labels(name).type) for t, name in pairs)

    @functools.cached_property
    def labels(self) -> list[list[pa.Array]]:
        """For each table, the parts that must be equal."""
        # Only NONMEM takes a returning ID for a new subject. Against other tables, occurrence tells the two apart.
        whole = all(t.titled for t in self._tables) or all(len(t.subject_columns) > 1 for t in self._tables)
        parts = [
            alike(
                [
                    t.subjects() if whole and name == t.roles.get("subject") else t.labels(name)
                    for t, name in zip(self._tables, names, strict=True)
                ]
            )
            for part, names in enumerate(zip(*self.columns, strict=True))
            if part != self._time
        ]
        return [[part[k] for part in parts] for k in range(len(self._tables))]

    def time(self, k: int) -> np.ndarray:
        table = self._tables[k]
        return np.broadcast_to(0.0, table.n) if self._time is None else table.complete(self.columns[k][self._time])

    @functools.cached_property
    def precision(self) -> Precision:
        if (part := self._time) is None:
            return UNROUNDED
        each = (t.precision(names[part]) for t, names in zip(self._tables, self.columns, strict=True))
        return functools.reduce(Precision.coarser, each)

    def _check(self, k: int, table: Records) -> None:
        """Refuses a key that is missing, or that should be unique and is not."""
        refuse_rounded_subjects(table)
        names = self.columns[k]
        exact = [name for part, name in enumerate(names) if part != self._time]
        for name, labels in zip(exact, self.labels[k], strict=True):
            if labels.null_count:
                table.refuse(name, labels.is_null().to_numpy(zero_copy_only=False), "Every record needs its key")
        rounded = [name for name in exact if _may_be_rounded(table, name)]
        if not self.given:
            return
        times = [] if self._time is None else [pa.array(self.time(k))]
        parts = Partition.of([*self.labels[k], *times], table.n)
        if parts.count < table.n:
            shown = describe(table, names, int(np.argmax(parts.spread(parts.first) != np.arange(table.n))))
            remedy = "Add a column to --key that tells its records apart."
            if rounded:
                remedy = f"NONMEM rounded {rounded[0]}: {_WIDER}."
            raise FastresidError(
                f"The key {shown} is ambiguous in {table.name}, where it names several records. {remedy}"
            )


def refuse_rounded_subjects(table: Records) -> None:
    """An ID with more digits than were printed may stand for several subjects."""
    if not (name := table.roles.get("subject")) or not table.is_nonmem or "merged" in table.candidate.columns:
        return
    if _may_be_rounded(table, name) and not _each_starts_once(table.at(None), name):
        remedy = (
            f"That is ambiguous, since NONMEM rounds neighbouring IDs of this length into one: {_WIDER}, "
            "or add --column merged=none if each ID is one subject"
        )
        table.refuse(name, _is_large(table, name), remedy)


def _each_starts_once(whole: Records, name: str) -> bool:
    """Where all subjects start at one time, a second subject under an ID would show as a second start."""
    if "time" not in whole.roles:
        return False
    ids, time = whole.numbers(name), whole.numbers(whole.roles["time"])
    new = np.diff(ids, prepend=np.nan) != 0
    opening = ids[(time == time[0]) & (whole.kinds <= Kind.CENSORED.value)]
    return bool(
        np.count_nonzero(new) == len(np.unique(ids)) >= _FEWEST_STARTS
        and np.all(time[new] == time[0])
        and np.all(new[1:] | (np.diff(time) >= 0))
        and len(np.unique(opening)) == len(opening)
    )


def _is_large(table: Records, name: str) -> np.ndarray:
    return np.abs(table.numbers(name)) >= 10.0 ** (printed_digits(table.source, name, pa.float64()) or 308)


def _may_be_rounded(table: Records, name: str) -> bool:
    return bool(printed_digits(table.source, name, pa.float64()) and _is_large(table, name).any())
