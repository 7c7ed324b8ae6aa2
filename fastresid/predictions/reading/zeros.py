"""What it means that all residuals of a row are 0.

NONMEM writes such zeros for a row that is no observation, for a record fitted by its likelihood (as in the M3 method)
and, without MDVRES, for every other record of that record's subject. So they never decide alone.
"""

from collections.abc import Sequence

import numpy as np

from fastresid.errors import FastresidError
from fastresid.io.values.partition import Partition
from fastresid.predictions.reading.precision import NONMEM_DEFAULT, RECOMPUTED
from fastresid.predictions.reading.rows import Kind
from fastresid.predictions.reading.selection import Selection

NO_DOUBT = -1


def by_rounding(table: Selection, name: str, count: int) -> bool:
    """Whether a residual that is printed with few decimals could have become 0 so often by chance."""
    expected = 0.5 * table.n * table.precision(name).step  # a standard normal density is below 0.5
    return expected > 1e-3 and count <= 1 + expected + 4 * np.sqrt(expected)


def _truly_zero(table: Selection, rows: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Which of these rows have zeros because they are predicted so well."""
    markers, true = table.markers, np.zeros(len(rows), bool)
    if name := table.roles.get("typical", table.roles.get("conditional")):
        precision = RECOMPUTED._replace(step=2 * table.precision(markers.res).step if markers.res else 0.0)
        # A first dose has an outcome and a prediction of 0 too, so only a flag makes that an observation.
        known = np.flatnonzero((outcome != 0) | bool(markers.evid or table.has_mdv))
        true[known] = ~precision.differ(outcome[known], table.numbers(name)[rows[known]])
    rest = ~true & (outcome != 0)
    if not markers.res and rest.any() and all(by_rounding(table, name, int(rest.sum())) for name in markers.scores):
        true |= rest
    return true


def _subjects(table: Selection, scored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's subject, and which subjects have residuals. Without IDs, any run of zeros may be a whole subject."""
    if "subject" not in table.roles:
        codes = np.cumsum(scored)
        return codes, np.zeros(codes[-1] + 1, bool)
    parts = Partition.of([table.subjects()], table.n)
    return parts.codes, np.bincount(parts.codes[scored], minlength=parts.count) > 0


def _undecided(table: Selection, rows: np.ndarray, what: str) -> FastresidError:
    return FastresidError(
        f"{table.name} has {len(rows):,} rows with residuals of 0 that may be {what}, the first in "
        f"{table.locate(int(rows[0]))}. Add MDV to the table, or --column dose=none if every row is an observation, "
        "and mark any censored records with --censored or --lloq."
    )


def judge_zeros(table: Selection, kinds: np.ndarray, limit: np.ndarray | float | None) -> np.ndarray | None:
    """Sets the kind of the rows whose residuals are all 0.

    Zeros that nothing explains may come from a censored record that the table does not mark. Such rows are in doubt.
    The result has NO_DOUBT for every other row, and gives one number to the rows that a single censored record would
    explain, such as those of one subject. It is None if no row is in doubt.
    """
    markers, outcome = table.markers, table.numbers(table.roles["observed"])
    zero = markers.all_zero(table.numbers, table.n)
    rows = np.flatnonzero(zero & (kinds == Kind.OBSERVATION.value))
    if len(rows):
        rows = rows[~_truly_zero(table, rows, outcome[rows])]
    # NONMEM prints a missing outcome as 0.
    is_empty = np.zeros(len(rows), bool) if table.has_mdv else outcome[rows] == 0
    empty, rows = rows[is_empty], rows[~is_empty]
    kinds[empty] = Kind.UNSCORED
    if not len(rows):
        return None
    scored, marks_doses = ~zero & (kinds <= Kind.CENSORED.value), table.no_doses or markers.marks_doses(table.numbers)
    limits = np.broadcast_to(-np.inf if limit is None else limit, table.n)[rows]
    if marks_doses and not scored.any():
        if len(empty) and limit is None and not np.any(kinds == Kind.CENSORED):
            raise _undecided(table, empty, "missed samples or outcomes of 0")
        table.notes.append(f"All residuals of {table.name} are 0, so they cannot show which records are censored.")
        return None
    subject, has_residuals = _subjects(table, scored)
    alone = has_residuals[subject[rows]]
    # A censored record often carries the limit itself.
    low = (outcome[rows] < limits) | ~NONMEM_DEFAULT.differ(outcome[rows], np.nan_to_num(limits, neginf=np.nan))
    if not marks_doses:
        if not np.all(alone | low):
            raise _undecided(table, rows[~(alone | low)], "doses or observations")
        kinds[rows] = Kind.NO_RESIDUAL
        return None
    kinds[rows[low]] = Kind.CENSORED
    rows, alone = rows[~low], alone[~low]
    doubts = np.full(table.n, NO_DOUBT, np.int32)
    unexplained = rows[~alone & ~np.isin(subject[rows], subject[zero & (kinds == Kind.CENSORED)])]
    doubts[unexplained] = subject[unexplained]
    if not table.has_mdv:
        kinds[rows[alone]] = Kind.NO_RESIDUAL
    else:
        doubts[rows[alone]] = len(has_residuals) + np.arange(np.count_nonzero(alone))
        if not markers.res and "typical" in table.roles:
            # CWRES is also 0 where NONMEM failed to compute it. A likelihood record has a probability for its PRED.
            prediction = table.numbers(table.roles["typical"])[rows]
            suspect = doubts[rows[(prediction >= 0) & (prediction <= 1)]]
            doubts[rows[~np.isin(doubts[rows], suspect)]] = NO_DOUBT
    return doubts if doubts.max() > NO_DOUBT else None


def _possible_doses(table: Selection) -> np.ndarray:
    """The records whose outcome looks like a placeholder: 0, or the same in every subject's first row."""
    outcome = table.outcome()
    suspect = outcome == 0
    if "subject" in table.roles:
        first = Partition.of([table.subjects()], table.n).first
        if 2 < len(first) < table.n and np.ptp(outcome[first]) == 0:
            suspect[first] = True
    return suspect


def refuse_possible_doses(tables: Sequence[Selection]) -> None:
    """Of NONMEM tables with the same records and nothing to mark doses. Any other table vouches for its records."""
    if all(table.is_nonmem and not (table.markers.columns or table.no_doses) for table in tables):
        suspect, table = np.logical_and.reduce([_possible_doses(table) for table in tables]), tables[0]
        remedy = (
            "That may be a dose, and the table has no MDV, EVID, AMT or residual to tell. "
            "Add MDV to it, or --column dose=none if every row is an observation"
        )
        table.refuse(table.roles["observed"], suspect, remedy)
