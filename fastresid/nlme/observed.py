"""The observed side of a predictive check."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastresid.errors import FastresidError
from fastresid.nlme.candidate import candidate, table_name
from fastresid.nlme.records import Records, check_censoring


def read_observed(
    table: Any, censored: str | None, lloq: float | str | None, encoding: str | None
) -> tuple[Records, np.ndarray | None]:
    """The observations, and each one's limit of quantification. Censoring that no limit explains is refused."""
    records = Records(table_name(table, "the observed table"), candidate(table), (), censored, lloq, encoding)
    check_censoring([records], censored, lloq)
    if "trials" in records.roles:
        raise FastresidError(f"{records.name} holds the residuals of a binomial GLMM. Use `check` on its records.")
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


def reading_notes(records: Records, keys: Sequence[Sequence[str]]) -> list[str]:
    counts = "; ".join(f"{n:,} {reason}" for reason, n in records.left_out().items())
    notes = [f"Rows left out of {records.name}: {counts}."] * bool(counts) + records.notes
    if "time" in records.roles and any(records.roles["time"] not in names for names in keys):
        notes.append("The simulated rows were aligned without their times, which could not be checked.")
    return notes
