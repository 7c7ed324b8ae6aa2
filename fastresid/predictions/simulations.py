"""Reads a simulation table in pieces of whole replicates, each checked against the observed rows."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.errors import FastresidError
from fastresid.io.nonmem import TABLE, NonmemSource, open_table
from fastresid.io.values.columns import Reread, Role, is_number, require_column
from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition, changes, flat
from fastresid.predictions.endpoints import rescaled
from fastresid.predictions.matching.keys import describe
from fastresid.predictions.reading.candidate import Candidate
from fastresid.predictions.reading.columns import CENSORING, ENDPOINTS, all_of, find_roles, first_of
from fastresid.predictions.reading.precision import Precision
from fastresid.predictions.reading.records import Records
from fastresid.predictions.reading.rows import Kind, Markers, is_set
from fastresid.predictions.reading.values import (
    LARGEST,
    as_labels,
    labels_differ,
    printed_digits,
    require_numbers,
    span,
)
from fastresid.predictions.regroup import Misaligned, SimulatedTable, regrouped
from fastresid.threads import in_threads

R = TypeVar("R")
MAX_REPLICATES = 1_000_000
_PIECE_ROWS = 1 << 18  # or one replicate if that has more


class Replicates(NamedTuple):
    """Whole replicates, a row each, with a column for each observation."""

    outcome: np.ndarray
    prediction: np.ndarray | None


class _Consecutive(NamedTuple):
    """Simulated rows that should be whole replicates, and have yet to be checked."""

    table: pa.Table
    rows: Records  # the observed rows that each replicate repeats
    before: int  # how many replicates came earlier


class Simulations:
    """Each replicate holds the observed rows, with or without the rows that are no observations.

    A table in the order of replicates and observed rows is read as a stream. Any other is held and rearranged.
    """

    def __init__(
        self, name: str, candidate: Candidate, observed: Records, key: Sequence[str], encoding: str | None
    ) -> None:
        self.name, self._scale, self._observed = name, candidate.scale, observed
        self.source = source = open_table(candidate.data, f"the table {name!r}", candidate.labels, encoding)
        self.roles = roles = find_roles(source, candidate.columns, simulates=observed.roles["observed"])
        self._markers = Markers(source, simulated=True)
        titled = isinstance(source, NonmemSource) and source.titled
        self._mark = roles.get("replicate", TABLE if titled else None)
        self.keys = self._shared_keys(key)  # the observed table's name for each, and ours
        # Endpoints that only the simulations tell apart would be pooled, so their columns are read in order to refuse
        # that. CMT is not among them: a model may use several compartments for one endpoint.
        told = any(changes(observed.labels(name)).any() for name in observed.endpoints)
        told |= "endpoint" in observed.candidate.columns
        self._endpoints = [] if told else all_of(source, *(name for name in ENDPOINTS if name != "CMT"))
        self.count = 0
        self._in_order = True

    def _shared_keys(self, given: Sequence[str]) -> dict[str, str]:
        observed, source = self._observed, self.source
        if given:
            names = ([require_column(c, s.names, s.description) for c in given] for s in (observed.source, source))
            return dict(zip(*names, strict=True))
        keys = {
            observed.roles[r]: self.roles[r] for r in ("subject", "time") if r in observed.roles and r in self.roles
        }
        others = [*observed.endpoints, *(all_of(observed.source, "ROW", "NUM")[:1] if not keys else [])]
        if keys and observed.roles.get("time") not in keys:  # whatever else shows the order within a subject
            others += all_of(observed.source, "TAD", "NTIME")
        # A compartment's number belongs to a model, and says nothing about a record unless it varies.
        others = [name for name in others if changes(observed.labels(name)).any()]
        keys |= {name: ours for name in others if (ours := first_of(source, name))}
        if not keys:
            raise FastresidError(
                f"{observed.name} and {self.name} share no ID, TIME or ROW column, so their rows cannot be aligned. "
                "Name columns that both have with --key."
            )
        return keys

    def _pieces(self, *, predictions: bool) -> Iterator[pa.Table]:
        """The rows that the table itself does not mark as doses or as missing."""
        numeric = [self.roles["observed"], *self._markers.columns, self.roles["typical"] if predictions else None]
        wanted = dict.fromkeys(filter(None, numeric), Role.NUMBER)
        wanted |= {c: Role.VALUE if c == self.roles.get("time") else Role.LABEL for c in self.keys.values()}
        wanted |= dict.fromkeys(self._endpoints, Role.LABEL)
        flags = all_of(self.source, *CENSORING)
        wanted |= dict.fromkeys(flags, Role.NUMBER)
        start = 0
        for table in self.source.tables(wanted | ({self._mark: Role.LABEL} if self._mark else {})):
            for flag in flags:
                self._refuse_censored(table, flag)
            for offset in range(0, len(table), _PIECE_ROWS) if self._markers.columns else ():
                piece = table.slice(offset, _PIECE_ROWS)
                numbers = {c: require_numbers(c, piece[c], self.source, start + offset) for c in self._markers.columns}
                kinds = self._markers.kinds(numbers.__getitem__, len(piece))
                yield piece.filter(kinds == Kind.OBSERVATION.value) if kinds.any() else piece
            if not self._markers.columns:
                yield table
            start += len(table)

    def _refuse_censored(self, table: pa.Table, flag: str) -> None:
        """A flag copied from the observed data is harmless. One whose rows all hold one value marks censored draws."""
        if is_number(table[flag].type):
            marked = table[self.roles["observed"]].filter(pc.greater(pc.abs(table[flag]), 0)).drop_null()
            if len(marked) > 2 and len(marked.unique()) == 1 and marked[0].as_py() != 0:
                raise FastresidError(
                    f"The rows of {self.name} with {flag} set all hold {marked[0]}, so they look censored. "
                    "Give the uncensored simulated values, and the limit with --lloq."
                )

    def _first_difference(self, table: pa.Table, rows: Records) -> int | None:
        """The first position where the table, which starts a replicate, stops repeating `rows`."""
        n, found = len(table), []
        whole = n - n % rows.n
        for own, ours in self.keys.items():
            column = flat(table[ours])
            if rows.is_numeric(own) and is_number(column.type):
                expected, values = rows.numbers(own), column.to_numpy(zero_copy_only=False)
                if pa.types.is_integer(column.type) and (labels := rows.labels(own)).type == pa.int64():
                    expected = labels.to_numpy(zero_copy_only=False)
                if whole == n and (values.reshape(-1, rows.n) == expected).all():
                    continue
                expected = np.resize(expected, n)
                differ = (values != expected) & ((values == values) | (expected == expected))
                if pa.types.is_floating(as_labels(ours, column).type) or own == rows.roles.get("time"):
                    digits = printed_digits(self.source, ours, column.type)
                    precision = Precision(digits) if digits else Precision.of(values[: rows.n].astype(float))
                    differ &= precision.coarser(rows.precision(own)).differ(values, expected)
            else:
                differ = labels_differ(as_labels(ours, column), rows.labels(own).take(np.arange(n) % rows.n))
            found += [int(np.argmax(differ))] if differ.any() else []
        if self._mark:  # a new label must not begin inside a replicate
            starts = np.flatnonzero(changes(table[self._mark])) + 1
            found += starts[starts % rows.n != 0][:1].tolist()
        return min(found, default=None)

    def _layouts(self) -> dict[int, Records]:
        """The sets of observed rows that a replicate may hold, by their size."""
        observed, kinds = self._observed, self._observed.kinds
        choices = {observed.n: observed}
        for last in (Kind.NO_RESIDUAL, Kind.UNSCORED, Kind.FLAGGED, Kind.DOSE):
            if (n := int(np.count_nonzero(kinds <= last.value))) not in choices:
                choices[n] = observed.at(np.flatnonzero(kinds <= last.value))
        return choices

    def _layout(self, head: pa.Table) -> Records:
        """The observed rows that each replicate repeats: whichever choice the start of the table follows furthest."""
        choices = self._layouts()
        if len(choices) == 1:
            return self._observed

        def reach(rows: Records) -> tuple[int, bool]:
            difference = self._first_difference(head, rows)
            return (len(head), len(head) % rows.n == 0) if difference is None else (difference, False)

        return max(choices.values(), key=reach)

    def _misaligned(self, table: pa.Table, rows: Records, at: int, before: int) -> FastresidError:
        replicate, k = divmod(at, rows.n)
        found = "the end of the table"
        if at < len(table):
            one = table.slice(at, 1)
            found = ", ".join(f"{c}={label_text(as_labels(c, one[c]))[0].as_py()}" for c in self.keys.values())
            if self._mark and k and changes(table[self._mark][at - 1 : at + 1]).any():
                found = f"the start of another replicate ({found})"
        return Misaligned(
            f"The rows of {self.name} do not align with those of {rows.name}: at record {k + 1:,} of replicate "
            f"{before + replicate + 1:,}, expected {describe(rows, list(self.keys), k)} but found {found}. "
            "Each replicate must hold the observed rows, in order or numbered by REP, with doses marked by EVID or MDV."
        )

    def _matrix(self, table: pa.Table, name: str, rows: Records, before: int) -> np.ndarray:
        values = require_numbers(name, table[name], self.source, before * rows.n).reshape(-1, rows.n)
        if rows.n > self._observed.n:
            values = values.take(np.flatnonzero(rows.own(rows.kinds) <= Kind.CENSORED.value), axis=1)
        converted = rescaled(values, self._scale, rows.candidate.scale)
        if not span(converted) <= LARGEST:
            replicate, k = np.argwhere(~(np.abs(converted) <= LARGEST))[0]
            raise FastresidError(
                f"Column {name!r} of {self.name} has {values[replicate, k]:g} in replicate {before + replicate + 1:,} "
                f"at {describe(self._observed, list(self.keys), k)}. Every observation needs a finite simulated value."
            )
        return converted

    def _whole_replicates(self, *, predictions: bool) -> Iterator[_Consecutive]:
        held: list[pa.Table] = []
        rows, size, before = None, 0, 0
        pieces = self._pieces(predictions=predictions)
        if self._mark and not self._in_order:
            pieces = regrouped(SimulatedTable(self.name, self.source, self.keys), pieces, self._mark, self._layouts())
        while True:
            piece = next(pieces, None)
            held, size = (held, size) if piece is None else ([*held, piece], size + len(piece))
            if piece is not None and size < (max(_PIECE_ROWS, rows.n) if rows else 2 * self._observed.n_rows):
                continue
            if not size and not before:
                raise FastresidError(f"There are no simulated observations in {self.source.description}. Check it.")
            table = pa.concat_tables(held)
            rows = rows or self._layout(table.slice(0, 2 * self._observed.n_rows))
            step, whole = max(_PIECE_ROWS // rows.n, 1) * rows.n, size - size % rows.n
            for start in range(0, whole, step):
                yield _Consecutive(table.slice(start, min(step, whole - start)), rows, before + start // rows.n)
            held, size, before = [table.slice(whole)], size - whole, before + whole // rows.n
            if piece is None:
                if size:
                    yield _Consecutive(held[0], rows, before)
                return

    def _refuse_lost_records(self, table: pa.Table, rows: Records) -> None:
        """A censored record may have an outcome of 0, like a missed sample. But NONMEM simulates only the first."""
        if self._markers.mdv or (rows.lloq is not None and not rows.marks_censoring):
            name = self.roles["observed"]
            drawn = is_set(require_numbers(name, table[name].slice(0, rows.n), self.source))
            remedy = (
                f"Its residuals are 0 as for a missed sample, yet {self.name} simulates it as an observation. "
                "Add MDV to the table, or mark censored records with --censored"
            )
            rows.refuse(rows.roles["observed"], drawn & (rows.own(rows.kinds) == Kind.UNSCORED), remedy)

    def _checked(self, table: pa.Table, rows: Records, before: int, *, predictions: bool) -> Replicates:
        at = self._first_difference(table, rows)
        if at is not None or len(table) % rows.n:
            raise self._misaligned(table, rows, len(table) if at is None else at, before)
        for name in () if before else self._endpoints:
            labels = flat(table[name].slice(0, rows.n)).filter(rows.own(rows.kinds) <= Kind.CENSORED.value)
            if changes(as_labels(name, labels)).any():
                raise FastresidError(
                    f"{self.name} has several endpoints (column {name!r}), but {rows.name} does not tell them apart. "
                    "Endpoints are never pooled: add the column to it."
                )
        if not before and rows.n > self._observed.n:
            self._refuse_lost_records(table, rows)
        outcome = self._matrix(table, self.roles["observed"], rows, before)
        return Replicates(outcome, self._matrix(table, self.roles["typical"], rows, before) if predictions else None)

    def _reduce(self, work: Callable[[Replicates], R], *, predictions: bool, most: int) -> list[R]:
        def run(item: _Consecutive) -> tuple[R, pa.Array | None, int]:
            table, rows, before = item
            replicates = self._checked(table, rows, before, predictions=predictions)
            if before + len(replicates.outcome) > most:
                raise FastresidError(f"{self.name} has over {most:,} replicates, the limit for this data. Give fewer.")
            marks = flat(table[self._mark].take(np.arange(0, len(table), rows.n))) if self._mark else None
            return work(replicates), marks, len(replicates.outcome)

        results, marks, counts = zip(*in_threads(run, self._whole_replicates(predictions=predictions)), strict=True)
        self.count = sum(counts)
        if self._mark:
            self._check_marks(pa.concat_arrays(marks))
        if self.count < 2:
            raise FastresidError(f"{self.name} holds one replicate. Give a simulation with many, such as 1,000.")
        return list(results)

    def _check_marks(self, marks: pa.Array) -> None:
        parts = Partition.of([marks], len(marks))
        if parts.count != len(marks) and not (self._mark == TABLE and parts.count == 1):
            k = int(np.argmax(parts.sizes))
            label = parts.first[k] + 1 if self._mark == TABLE else marks[int(parts.first[k])].as_py()
            raise FastresidError(
                f"Replicate {label} ({self._mark}) of {self.name} holds the observed rows {parts.sizes[k]:,} times. "
                "Give each replicate its own label, or name the right column with --column replicate=NAME."
            )

    def reduce(
        self, work: Callable[[Replicates], R], *, predictions: bool = False, most: int = MAX_REPLICATES
    ) -> list[R]:
        """`work` on each piece as it is read, in a few threads. Outcomes are on the observed table's scale."""
        return self._read(lambda: self._reduce(work, predictions=predictions, most=most))

    def unvarying(self) -> FastresidError:
        return FastresidError(
            f"All replicates of {self.name} give the same {self.roles['observed']!r}. Name the simulated outcome with "
            "--column simulated:observed=NAME, or with the table's own name in place of `simulated`."
        )

    def first_predictions(self) -> np.ndarray:
        """The population prediction of each observation, in each of the first two replicates."""

        def read() -> np.ndarray:
            pieces = (
                self._checked(*item, predictions=True).prediction for item in self._whole_replicates(predictions=True)
            )
            return np.array(list(itertools.islice((row for b in pieces if b is not None for row in b), 2)))

        return self._read(read)

    def mean_prediction(self) -> np.ndarray:
        sums = self.reduce(lambda replicates: np.sum(np.asarray(replicates.prediction), axis=0), predictions=True)
        return np.sum(sums, axis=0) / self.count

    def _read(self, read: Callable[[], R]) -> R:
        """Starts again if a column's type must be widened, or if the rows turn out to need rearranging."""
        misaligned = None
        while True:
            try:
                with contextlib.suppress(Reread):
                    return read()
            except Misaligned as error:
                if not (self._mark and self._in_order):
                    raise (error if error.args else misaligned or error) from None
                self._in_order, misaligned = False, error
