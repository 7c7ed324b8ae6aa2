"""A table's observations, and why each of its other rows is none."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fastresid.errors import FastresidError, names, suggest
from fastresid.io.values.partition import Partition, changes
from fastresid.predictions.reading.candidate import Candidate, finite
from fastresid.predictions.reading.columns import (
    cluster_columns,
    subject_columns,
)
from fastresid.predictions.reading.rows import WORDS, Kind, is_set
from fastresid.predictions.reading.selection import Selection, censoring_flag
from fastresid.predictions.reading.values import (
    LARGEST,
    labels_differ,
    span,
)
from fastresid.predictions.reading.zeros import NO_DOUBT, judge_zeros


class Records(Selection):
    """The rows of a table that are observations, the censored ones included. The arguments are `Selection`'s.

    kinds: the `Kind` of every row of the whole table.
    doubts: what `judge_zeros` could not settle, for `refuse_doubts`.
    """

    def __init__(
        self,
        name: str,
        candidate: Candidate,
        targets: Sequence[str] = (),
        *,
        censored: str | None = None,
        lloq: float | str | None = None,
        encoding: str | None = None,
    ) -> None:
        super().__init__(name, candidate, targets, censored=censored, lloq=lloq, encoding=encoding)
        self.kinds, self.doubts = self._classify()
        if self.kinds.max(initial=0) > Kind.CENSORED:
            self.rows, self._numbers = np.flatnonzero(self.kinds <= Kind.CENSORED), {}
            self.n = len(self.rows)
        if not self.n:
            why = "".join(f" {count:,} rows: {words}." for words, count in self.left_out().items())
            raise FastresidError(f"There are no observations in {self.source.description}.{why} Check the table.")
        self.subject_columns = self._subject_columns()

    def _subject_columns(self) -> list[str]:
        if "subject" in self.candidate.columns:
            return subject_columns(self.source, self.candidate.columns["subject"])
        known = cluster_columns(self.source, self.roles["observed"])
        if len(known) < 2:
            return names(self.roles.get("subject"))
        # Cluster labels restart in each by group. Crossed factors, taken together, leave most records alone.
        chosen, count = known[:1], 1
        for name in known:
            more = [*chosen, name] if count > 1 else [name]
            parts = Partition.of([self.labels(column) for column in more], self.n).count
            if parts > count and (count == 1 or 2 * parts <= self.n):
                chosen, count = more, parts
        self.roles["subject"] = chosen[-1]
        self.notes.append(
            f"The clusters of {self.name} are taken to be {':'.join(chosen)}, of its columns {', '.join(known)}. "
            "Name others with --column subject=A or subject=A:B."
        )
        return chosen

    def _mark_missing(self, name: str, kinds: np.ndarray, kind: Kind) -> None:
        if not span(values := self.numbers(name)) <= LARGEST:
            kinds[np.isnan(values) & (kinds == Kind.OBSERVATION.value)] = kind
            self.refuse(
                name,
                (np.abs(values) > LARGEST) & (kinds == Kind.OBSERVATION.value),
                f"Values must lie within ±{LARGEST}",
            )

    def _classify(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Each row's kind, and the doubts of `judge_zeros`."""
        kinds = self.markers.kinds(self.numbers, self.n)
        # A censored record stays one where the fit ignored it, or gave it no outcome.
        for flag, level in self.flags.items():
            if level is None:
                marked = is_set(self.numbers(flag))
            else:
                marked = ~labels_differ(self.labels(flag), pa.repeat(level, self.n))
                if not marked.any():
                    self.warn(f"has no row whose {flag.strip()} is {level!r}, so that marks nothing as censored.")
            kinds[marked & (kinds != Kind.DOSE)] = Kind.CENSORED
            self.marks_censoring |= level is None or bool(marked.any())
        outcome = self.roles["observed"]
        self._mark_missing(outcome, kinds, Kind.MISSING_OUTCOME)
        limit = self.limit(self.lloq)
        doubts = judge_zeros(self, kinds, limit) if self.markers.scores else None
        if limit is not None:
            kinds[(self.numbers(outcome) < limit) & (kinds == Kind.OBSERVATION.value)] = Kind.CENSORED
        for name in self._predictions:
            self._mark_missing(name, kinds, Kind.NO_PREDICTION)
        if trials := self.roles.get("trials"):
            self.refuse(
                trials, ~(self.numbers(trials) > 0) & (kinds == Kind.OBSERVATION.value), "Trials must be positive"
            )
        return kinds, doubts

    def limit(self, lloq: float | str | None) -> np.ndarray | float | None:
        """The limit of quantification on the table's own scale; None if there is none, or its column is elsewhere."""
        if lloq is None or (isinstance(lloq, str) and not self.source.has(lloq)):
            return None
        if isinstance(lloq, str):
            return self.numbers(lloq)
        limit = finite("lloq", lloq)
        if self.candidate.scale == "log" and limit <= 0:
            raise FastresidError(f"lloq is {limit:g}, which has no logarithm. Give it on the linear scale.")
        if self.candidate.scale == "linear":
            return limit
        # The logarithm of a value at the limit may have been rounded down.
        logarithm = np.log([limit])
        return float((logarithm - self.precision(self.roles["observed"]).slack(logarithm))[0])

    def is_censored(self) -> np.ndarray:
        return self.own(self.kinds) == Kind.CENSORED

    def left_out(self) -> dict[str, int]:
        """How many rows are not observations, by reason."""
        counts = {kind: int(np.count_nonzero(self.kinds == kind.value)) for kind in WORDS if kind != Kind.CENSORED}
        return {WORDS[kind]: count for kind, count in counts.items() if count}


def refuse_doubts(table: Records, dropped: Records | None = None) -> None:
    """Refuses records in doubt, unless a row that shares their doubt was left out as censored and so explains them."""
    if table.doubts is None:
        return
    rest = table.doubts.copy()
    for part in (table, dropped) if dropped else (table,):
        rest[slice(None) if part.rows is None else part.rows] = NO_DOUBT
    own = table.own(table.doubts)
    if (left := (own > NO_DOUBT) & ~np.isin(own, rest)).any():
        raise FastresidError(
            f"{table.name} has {left.sum():,} observations with residuals of 0 in place of real ones, the first in "
            f"{table.locate(int(np.argmax(left)))}. NONMEM writes those for a censored (M3) record and its subject. "
            "Mark the censored records with --censored or --lloq."
        )


def holder_of(name: str, tables: Sequence[Records]) -> Records:
    """The first candidate that has this column."""
    for table in tables:
        if table.source.has(name):
            return table
    raise FastresidError(
        f"No table has a column {name!r}. {suggest(name, [c for t in tables for c in t.source.names])}"
    )


def check_censoring(tables: Sequence[Records], censored: str | None, lloq: float | str | None) -> None:
    """Refuses a column that no table has, and one limit for several endpoints."""
    for name in (name for name in (censoring_flag(censored)[0], lloq) if isinstance(name, str)):
        holder_of(name, tables)
    if lloq is not None and not isinstance(lloq, str):
        for table, name in ((t, name) for t in tables for name in t.endpoints if changes(t.labels(name)).any()):
            raise FastresidError(
                f"{table.name} has several endpoints (column {name!r}), which one limit of {lloq:g} cannot suit. "
                "Give --lloq the name of a column of limits."
            )
