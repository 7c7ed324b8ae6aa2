"""Record-level results for a batch, under each target."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastresid.engine.batch import Batch
from fastresid.engine.modes import Modes, conditional_modes
from fastresid.errors import FastresidError
from fastresid.kernels.residuals import residuals


class Outcome(NamedTuple):
    values: dict[str, np.ndarray]  # by kind, for the records in use
    invalid: dict[int, str]  # the groups for which the target does not exist, and why


def evaluate(batch: Batch, target: str, kinds: Sequence[str], modes: Modes | None = None) -> Outcome:
    job = batch.job
    if not batch.n:
        return Outcome({kind: np.empty(0) for kind in kinds}, {})
    eta, sd = batch.eta, None
    if target == "conditional":
        eta = (modes or conditional_modes(batch)).eta
    elif target == "marginal" and batch.factors:
        sd = batch.sd
    static = (job.family, job.link, tuple(kinds))
    values, invalid = job.runtime.over_records(residuals, static, batch.n, batch.data, eta, sd)

    def words(record: int) -> str:
        where = f"the predictor is {eta[record]:g} in {batch.locate(record)}"
        if sd is None:
            return f"invalid mean: {where}, which gives no {job.family} mean under the {job.link} link"
        return (
            f"no {target} expectation: {where} with sd {np.broadcast_to(sd, batch.n)[record]:g}, so over 1e-10 of the "
            f"random effects give no {job.family} mean under the {job.link} link"
        )

    return Outcome(values, {} if invalid is None else batch.reasons(invalid, words))


def refuse_alone(batch: Batch, target: str, invalid: dict[int, str]) -> None:
    """Without groups there is nothing to go on with, so a target that does not exist refuses the input."""
    if invalid and not batch.job.by and batch.status[0] == "ok":
        remedy = "Check the model's link" if target == "conditional" else "Use the conditional target"
        raise FastresidError(f"Cannot compute the {target} target ({invalid[0]}). {remedy}.")
