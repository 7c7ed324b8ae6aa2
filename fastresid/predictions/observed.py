"""The observed side of a predictive check."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastresid.errors import FastresidError
from fastresid.predictions.reading.candidate import candidate, table_name
from fastresid.predictions.reading.records import Records, check_censoring, refuse_doubts
from fastresid.predictions.reading.rows import Kind
from fastresid.predictions.reading.zeros import refuse_possible_doses


def read_observed(
    table: Any, *, censored: str | None, lloq: float | str | None, encoding: str | None
) -> tuple[Records, np.ndarray | None]:
    """The observations, and each one's limit of quantification. Censoring that no limit explains is refused."""
    records = Records(
        table_name(table, "the observed table"), candidate(table), censored=censored, lloq=lloq, encoding=encoding
    )
    check_censoring([records], censored, lloq)
    if "trials" in records.roles:
        raise FastresidError(f"{records.name} holds the residuals of a binomial GLMM. Use `check` on its records.")
    _refuse_unknown_records(records)
    for flag in (flag for flag, level in records.flags.items() if level is None):
        remedy = "That marks right censoring, and only left censoring is handled. Check a subset without such records"
        records.refuse(flag, records.numbers(flag) < 0, remedy)
    marked, limit = records.is_censored(), records.limit(lloq)
    if limit is None:
        if marked.any():
            raise FastresidError(
                f"{records.name} has {np.count_nonzero(marked):,} censored observations, the first in "
                f"{records.locate(int(np.argmax(marked)))}, which cannot count as measured. Give the limit with --lloq."
            )
        return records, None
    limits = records.complete(lloq) if isinstance(lloq, str) else np.full(records.n, limit)
    # A censored record may carry the limit itself, rounded, in place of its outcome.
    outcome, name = records.outcome(), records.roles["observed"]
    above = marked & (outcome > limits + 2 * records.precision(name).slack(limits))
    remedy = "It is marked as censored, but is above --lloq. Only left censoring is handled: check the limit"
    records.refuse(name, above, remedy)
    return records, limits


def _refuse_unknown_records(records: Records) -> None:
    """A comparison can do without a row that may be censored. A predictive check would be biased by its absence."""
    refuse_possible_doses([records])
    if not (records.has_mdv and (records.marks_censoring or records.lloq is not None)):
        refuse_doubts(records)
    if not records.marks_censoring and len(rows := np.flatnonzero(records.kinds == Kind.NO_RESIDUAL.value)):
        raise FastresidError(
            f"{records.name} has {len(rows):,} rows with an outcome but residuals of 0, the first in "
            f"{records.source.locate(int(rows[0]))}, which may be censored (M3) records. "
            "Mark those with --censored COLUMN=VALUE and give --lloq, or add MDV to the table."
        )


def reading_notes(records: Records, keys: Sequence[Sequence[str]]) -> list[str]:
    counts = "; ".join(f"{n:,} {reason}" for reason, n in records.left_out().items())
    notes = ([f"Rows left out of {records.name}: {counts}."] if counts else []) + records.notes
    if "time" in records.roles and any(records.roles["time"] not in names for names in keys):
        notes.append("The simulations were aligned without their times: rows of one key are taken in their order.")
    return notes
