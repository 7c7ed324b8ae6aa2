"""A model's parameters for each group of a batch, from the model, the estimates or the records."""

from typing import Any

import numpy as np
import pyarrow as pa

from fastresid.engine.binding.batch import OK
from fastresid.engine.binding.cells import Cells
from fastresid.engine.binding.estimates import ABSENT, REPEATED
from fastresid.engine.binding.job import Job
from fastresid.errors import FastresidError, listing
from fastresid.io.values.partition import Partition
from fastresid.kernels.families.domains import NOT_NEGATIVE, Domain, Rule
from fastresid.model.covariance import covariance_root
from fastresid.model.glmm import RandomEffect, Value


class Parameters:
    """Each value is one number, or an array with one for each group. A group with a bad value gets a `status`."""

    def __init__(self, job: Job, cells: Cells, groups: Partition, labels: pa.Table) -> None:
        self.job, self.cells, self.groups = job, cells, groups
        self.status = np.full(groups.count, OK, object)
        if job.estimates is not None:
            self._rows = job.estimates.rows(labels)[: groups.count]
            self.status[self._rows == ABSENT] = "missing estimates: no row for this group"
            self.status[self._rows == REPEATED] = "duplicate: several rows of estimates"

    def _fail(self, group: int, reason: str, column: str) -> None:
        if not self.job.by:  # with no other group to go on with, it is the input that is wrong
            place = "the estimates" if self.job.estimated(column) else self.job.source.locate(0)
            raise FastresidError(f"{reason[0].upper()}{reason[1:]}. Correct it in {place}.")
        if self.status[group] == OK:
            self.status[group] = reason

    def _values(self, value: Value) -> Any:
        if not isinstance(value, str):
            return np.float64(value)
        if self.job.estimates is not None and self.job.estimated(value):
            return self.job.estimates.values(value, self._rows)
        column = self.cells.numbers(value)
        values = np.full(self.groups.count, np.nan)
        given = np.flatnonzero(~np.isnan(column))[::-1]
        values[self.groups.codes[given]] = column[given]
        differs = (column != self.groups.spread(values)) & ~np.isnan(column)
        self.cells.forbid(differs, value, "it must be constant within a group. Name the groups with `by` (--by)")
        return values

    def per_group(self, value: Value, what: str, domain: Domain) -> Any:
        values = self._values(value)
        if isinstance(value, str):
            for group in np.flatnonzero(~domain.holds(values) & (self.status == OK)).tolist():
                reason = f"invalid estimates: {value!r} is {values[group]:g}, but {what} must be {domain.words}"
                self._fail(group, f"missing estimates: no {value!r}" if np.isnan(values[group]) else reason, value)
        return values

    def per_record(self, value: Value, what: str, domain: Domain) -> Any:
        if isinstance(value, str) and not self.job.estimated(value):
            return self.cells.for_kernels(value, what, domain)
        values = self.per_group(value, what, domain)
        return self.groups.spread(values) if np.ndim(values) else values

    def enforce(self, rule: Rule, values: dict[str, Any]) -> None:
        """On the family's parameters by record. Estimates fail their group, and other values refuse the input."""
        broken, given = rule.broken(values), self.job.model.distribution_parameters
        if not np.any(broken):
            return
        named = [value for value in given.values() if isinstance(value, str)]
        if not np.ndim(broken):
            raise FastresidError(f"{rule.key} is {values[rule.key]:g}, but must be {rule.words}.")
        if isinstance(own := given[rule.key], str) and not self.job.estimated(own):
            return self.cells.forbid(broken, own, f"{rule.key} must be {rule.words}")
        for group, row in self.groups.first_where(broken).items():
            value = np.broadcast_to(values[rule.key], self.cells.n)[row]
            self._fail(group, f"invalid estimates: {rule.key} is {value:g}, but must be {rule.words}", named[0])

    def root(self, block: RandomEffect) -> np.ndarray:
        """Of the block's covariance: (sets, terms, terms), with one set or one for each group."""
        q = len(block.terms)
        values = [self.per_group(sd, "an sd", NOT_NEGATIVE) for sd in block.sd]
        if q == 1:
            return values[0].reshape(-1, 1, 1)
        values += [self._values(value) for value in block.correlation or [0.0] * (q * (q - 1) // 2)]
        table = np.column_stack(np.broadcast_arrays(*values))
        root, possible = covariance_root(table[:, :q], table[:, q:])
        for group in np.flatnonzero(~possible).tolist():
            named = [value for value in block.correlation or () if isinstance(value, str)]
            pairs = listing(f"{v:g}" for v in table[group, q:])
            kind = "missing" if np.isnan(table[group, q:]).any() else "invalid"
            self._fail(group, f"{kind} estimates: no correlation matrix has {listing(named)} = {pairs}", named[0])
        return root
