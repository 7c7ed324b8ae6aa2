"""Means and variances of records that have no outcome, beside those that have one."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fastresid.engine.binding.batch import Batch, Grouping
from fastresid.engine.binding.bind import bind
from fastresid.engine.binding.job import Job
from fastresid.engine.execution.direct import invalid_groups, load_of
from fastresid.engine.execution.modes import Modes, conditional_modes, supplied_modes
from fastresid.engine.heldout.records import integrated
from fastresid.engine.targets import HELD_OUT, Evaluated, evaluate
from fastresid.errors import FastresidError, suggest

MOMENTS = ("mean", "variance")


def without_outcome(job: Job, targets: Sequence[str], kinds: Sequence[str]) -> Job:
    """The job for records that lack the outcome's column, if what is asked can do without it."""
    model, source = job.model, job.source
    absent = f"No column {model.outcome!r} in {source.description}. {suggest(model.outcome, source.names)}"
    if not set(kinds) <= set(MOMENTS):
        raise FastresidError(f"{absent} To predict new records, ask only for the kinds mean and variance.")
    for target in targets if model.random else ():
        if target in HELD_OUT or (target == "conditional" and not all(block.modes for block in model.random)):
            raise FastresidError(
                f"{absent} The {target} target needs observed outcomes: append the new records to those that have "
                "them, or use the typical or marginal target."
            )
    return dataclasses.replace(job, observed=False, direct=False)


def _places(batch: Batch) -> np.ndarray:
    return np.arange(batch.n) if batch.rows is None else batch.rows


def _supplied(batch: Batch, factor: Grouping) -> np.ndarray:
    """The user's modes by cluster, and NaN for terms that have none."""
    b = supplied_modes(batch, factor)
    b[[values is None for values in factor.supplied]] = np.nan
    return b


class Extended:
    """A batch, extended to the records that lack only their outcome. Those inform no cluster's effects."""

    def __init__(self, batch: Batch) -> None:
        job, self._observed = batch.job, batch if batch.job.observed and batch.n else None
        whole = bind(dataclasses.replace(job, observed=False), batch.table, batch.start) if job.observed else batch
        batch.fail(dict(enumerate(whole.status)))
        self._places = np.searchsorted(_places(whole), _places(batch)) if self._observed else np.empty(0, int)
        self._seen = np.zeros(whole.n, bool)
        self._seen[self._places] = True
        # The kernels read an outcome for every record, though no mean or variance depends on its own.
        y = np.full(whole.n, next(y for y in (0.0, 1.0, 0.5) if job.model.support.holds(y)))
        y[self._places] = batch.data.y if self._observed else ()
        self.batch = dataclasses.replace(
            whole,
            job=job,
            data=whole.data._replace(y=y),
            status=batch.status,  # shared, so that a group fails in both
            before=batch.before,
            unfinished=batch.unfinished,
        )

    def evaluate(self, targets: Sequence[str], kinds: Sequence[str]) -> dict[str, Evaluated]:
        """As `targets.evaluate`, with NaN where a record has no such target."""
        found = {target: self._evaluate(target, kinds) for target in targets}
        blank = np.logical_and.reduce([np.isnan(own.values[kinds[0]]) for own in found.values()])
        if blank.any():  # so that a group with no result at all is warned of
            self.batch.n_missing = self.batch.n_missing + self.batch.by_group(self.batch.groups.sum(blank))
        return found

    def _evaluate(self, target: str, kinds: Sequence[str]) -> Evaluated:
        whole = self.batch
        if not (whole.n and whole.factors) or target in ("typical", "marginal"):
            return evaluate(whole, [target], kinds)[target]
        if target == "conditional":
            return self._conditional(kinds)
        values, invalid = {kind: np.full(whole.n, np.nan) for kind in kinds}, {}
        if target == "loo":
            invalid = invalid_groups(whole, target)
            values = integrated(whole, target, kinds, invalid, self._seen)
        if self._observed:
            own = evaluate(self._observed, [target], kinds)[target]
            values, invalid = {kind: np.array(values[kind]) for kind in kinds}, own.invalid | invalid
            for kind in kinds:
                values[kind][self._places] = own.values[kind]
        return Evaluated(values, invalid)

    def _conditional(self, kinds: Sequence[str]) -> Evaluated:
        whole, observed = self.batch, self._observed
        b = [_supplied(whole, factor) for factor in whole.factors]
        if observed:
            for k, solved in enumerate(conditional_modes(observed, load_of(observed)).b):
                first = self._places[observed.factors[k].clusters.first]
                b[k][:, whole.factors[k].clusters.at(first)] = solved
        known = ~np.isnan(Modes(whole, b, None, finished=False).eta)
        modes = Modes(whole, [np.nan_to_num(own) for own in b], None, finished=False)
        values, invalid = evaluate(whole, ["conditional"], kinds, modes)["conditional"]
        return Evaluated({kind: np.where(known, values[kind], np.nan) for kind in kinds}, invalid)
