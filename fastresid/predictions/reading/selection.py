"""A selection of a table's rows, whose columns are read when they are needed."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.errors import FastresidError, FastresidWarning, names
from fastresid.io.nonmem import TABLE, NonmemSource, open_table
from fastresid.io.values.columns import Role, decoded, is_number, require_column
from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition, flat, stable_order
from fastresid.predictions.reading.candidate import Candidate
from fastresid.predictions.reading.columns import (
    CENSORING,
    ENDPOINTS,
    TARGETS,
    all_of,
    find_roles,
    has_one_endpoint,
    prediction_column,
)
from fastresid.predictions.reading.precision import Precision
from fastresid.predictions.reading.rows import Markers
from fastresid.predictions.reading.values import (
    LARGEST,
    as_labels,
    printed_digits,
    require_numbers,
    span,
)

MAX_ROWS = 1 << 28  # of one table: positions must fit beside the keys in one 64-bit word


def censoring_flag(censored: str | None) -> tuple[str | None, str | None]:
    """The column, and the value that marks a censored record if only one does, from `BQL` or `TYPE=2`."""
    column, equals, level = (censored or "").partition("=")
    return column or None, level if equals else None


class Selection:
    """Some rows of one candidate's table, at first all of them. `Records` narrows them to the observations.

    targets: the predictions that a record must have.
    censored: a column that marks censored records, besides CENS, BLQ, BQL and censored; or COLUMN=VALUE.
    lloq: outcomes below this number, or below this column, are censored.
    """

    def __init__(
        self,
        name: str,
        candidate: Candidate,
        targets: Sequence[str],
        *,
        censored: str | None = None,
        lloq: float | str | None = None,
        encoding: str | None = None,
    ) -> None:
        self.name, self.candidate = name, candidate
        self.source = source = open_table(candidate.data, f"the table {name!r}", candidate.labels, encoding)
        self.roles = find_roles(source, candidate.columns)
        self.is_nonmem = isinstance(source, NonmemSource)
        self.titled = isinstance(source, NonmemSource) and source.titled
        self.endpoints = [self.roles["endpoint"]] if "endpoint" in self.roles else all_of(source, *ENDPOINTS)
        if has_one_endpoint(source, candidate.columns):
            self.endpoints = []
        flag, level = censoring_flag(censored)
        self.lloq, self.marks_censoring = lloq, False
        self.flags = dict.fromkeys(all_of(source, *CENSORING)) | dict.fromkeys(all_of(source, *names(flag)), level)
        self.notes: list[str] = []
        self.rows: np.ndarray | None = None  # None is all of them
        self._numbers: dict[str, np.ndarray] = {}
        self._predictions = [prediction_column(source, self.roles, target) for target in targets]
        self.markers = markers = Markers(source)
        self.no_doses = "dose" in candidate.columns
        self.has_mdv = bool(markers.mdv) or self.no_doses  # dose=none stands for an MDV of 0 in every row
        limit = all_of(source, lloq) if isinstance(lloq, str) else []
        numeric = [self.roles.get(role) for role in ("observed", "trials", "typical" if markers.columns else "")]
        wanted = dict.fromkeys(filter(None, (*numeric, *self._predictions, *markers.columns, *limit)), Role.NUMBER)
        wanted |= dict.fromkeys(filter(None, (self.roles.get("time"), *self.flags)), Role.VALUE)
        wanted |= dict.fromkeys(filter(None, (self.roles.get("subject"), *self.endpoints)), Role.LABEL)
        table = source.read(wanted | ({TABLE: Role.NUMBER} if self.titled else {}))
        self.n = self.n_rows = len(table)
        self._columns = dict(zip(table.column_names, table.columns, strict=True))
        self._check_size()
        self._visits = self._find_visits()
        self.subject_columns = names(self.roles.get("subject"))  # a residual table's are chosen from its records

    def _check_size(self) -> None:
        where = self.source.description
        if self.n > MAX_ROWS:
            raise FastresidError(f"{where} has {self.n:,} rows, over the limit of {MAX_ROWS:,}. Divide it.")
        if self.titled and self.n and (numbers := self._columns[TABLE])[0] != numbers[-1]:
            raise FastresidError(
                f"{where} holds {len(numbers.unique()):,} tables, as a simulation does. "
                "Give one table here; simulations are the second argument of npde and vpc."
            )

    def _find_visits(self) -> np.ndarray | None:
        """How often each row's ID has come and gone before; None if none returns. To NONMEM that is a new subject."""
        if not self.titled or "subject" not in self.roles:
            return None
        ids = self.numbers(self.roles["subject"])
        starts = np.flatnonzero(np.diff(ids, prepend=np.nan) != 0)
        subjects = Partition.of([pa.array(ids[starts])], len(starts))
        if subjects.count == len(starts):
            return None
        visits = np.empty(len(starts), np.int64)
        earlier = np.repeat(np.cumsum(subjects.sizes) - subjects.sizes, subjects.sizes)
        visits[stable_order(subjects.codes)] = np.arange(len(starts)) - earlier
        first = ids[starts[np.argmax(visits > 0)]]
        self.notes.append(
            f"In {self.name}, an ID returns after another ID {np.count_nonzero(visits):,} time(s). As in NONMEM, "
            f"each return is a new subject, labelled like '{first:g} (2)'."
        )
        return np.repeat(visits, np.diff(starts, append=self.n))

    def warn(self, words: str) -> None:
        self.notes.append(f"{self.name} {words}")
        warnings.warn(self.notes[-1], FastresidWarning, stacklevel=2)

    def refuse(self, name: str, bad: np.ndarray, remedy: str) -> None:
        if bad.any():
            k = int(np.argmax(bad))
            value = self.column(name)[k].as_py()
            shown = "no value" if value is None or value != value else f"the value {value!r}"
            raise FastresidError(f"Column {name!r} of {self.name} has {shown} in {self.locate(k)}. {remedy}.")

    def locate(self, k: int) -> str:
        return self.source.locate(k if self.rows is None else int(self.rows[k]))

    def at(self, rows: np.ndarray | None) -> Self:
        """Any rows of the whole table."""
        other = copy.copy(self)
        other.rows, other.n, other._numbers = rows, self.n_rows if rows is None else len(rows), {}
        return other

    def take(self, index: np.ndarray | None) -> Self:
        """Some of these records; None is all of them."""
        return self if index is None else self.at(index if self.rows is None else self.rows[index])

    def own(self, values: Any) -> Any:
        """These records' entries of a value per row."""
        return values if self.rows is None else values.take(self.rows)

    def _whole(self, name: str, role: Role) -> pa.Array:
        if name not in self._columns:
            name = require_column(name, self.source.names, self.source.description)
        if name not in self._columns:
            self._columns[name] = self.source.read({name: role})[name]
        self._columns[name] = flat(self._columns[name])
        return self._columns[name]

    def column(self, name: str) -> pa.Array:
        return self.own(self._whole(name, Role.LABEL))

    def labels(self, name: str) -> pa.Array:
        return as_labels(name, self.column(name))

    def numbers(self, name: str) -> np.ndarray:
        if name not in self._numbers:
            self._numbers[name] = self.own(require_numbers(name, self._whole(name, Role.NUMBER), self.source))
        return self._numbers[name]

    def complete(self, name: str) -> np.ndarray:
        """Numbers that no record may lack."""
        if not span(values := self.numbers(name)) <= LARGEST:
            self.refuse(name, ~(np.abs(values) <= LARGEST), "Every record needs a finite one")
        return values

    def is_numeric(self, name: str) -> bool:
        return is_number(decoded(self._whole(name, Role.VALUE)[:0]).type)

    def precision(self, name: str) -> Precision:
        if digits := printed_digits(self.source, name, self._whole(name, Role.NUMBER).type):
            return Precision(digits)
        return Precision.of(self.numbers(name))

    def subjects(self) -> pa.Array:
        """Each record's subject, with a returning ID told apart."""
        if len(self.subject_columns) > 1:
            return pc.binary_join_element_wise(*(label_text(self.labels(c)) for c in self.subject_columns), ":")
        labels = self.labels(self.roles["subject"])
        if self._visits is None:
            return labels
        visits, text = self.own(self._visits), label_text(labels)
        later = pc.binary_join_element_wise(text, " (", pa.array(visits + 1).cast(pa.string()), ")", "")
        return pc.if_else(visits > 0, later, text)

    def outcome(self) -> np.ndarray:
        """On the table's own scale, and as a proportion where there are trials."""
        values = self.numbers(self.roles["observed"])
        return values / self.numbers(self.roles["trials"]) if "trials" in self.roles else values

    def prediction(self, target: str) -> np.ndarray:
        return self.numbers(self.roles[TARGETS[target]])
