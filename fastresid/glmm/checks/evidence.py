"""The shape that every check shares.

A check reduces a batch to sums, which add across the batches of one group. Draw 0 is the observed data, and any
others are simulated; they arrive a few at a time and are tallied at once, so memory does not grow with their number.
Arrays have groups on their last axis, and draws, where there are any, on the one before.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from fastresid.engine.binding.batch import OK, Batch
from fastresid.glmm.totals import SKIPPED
from fastresid.kernels.numerics.segments import combined

LEVEL = 0.05
_TIE = 1e-9  # discrete outcomes tie, and rounding must not decide


class Residuals(NamedTuple):
    y: Any
    z: Any  # the quantile residual
    zero: Any = None  # the chance of a zero, if a check needs it


class Prepared(NamedTuple):
    """What a check takes from a batch before it has seen any outcome."""

    design: Any  # by group
    inputs: Any = None  # by record, for the check's `terms`
    on_host: Callable[[Any], Any] | None = None  # gives the sums from z, where no term belongs to one record alone


class Evidence(NamedTuple):
    design: Any
    sums: Any


@dataclasses.dataclass
class Verdict:
    """One check, with a value for each group."""

    statistic: Any
    expected: Any
    below: Any  # the chance of a statistic this low; None if only a high one is a fault
    above: Any
    status: Any = OK

    @property
    def p_value(self) -> np.ndarray:
        return self.above if self.below is None else np.minimum(2 * np.minimum(self.below, self.above), 1.0)

    @property
    def direction(self) -> np.ndarray:
        """The statistic's side of its expectation; but if the check rejects, the side that it rejects on.

        They differ where a check has a second statistic, as when a single outlier is gross.
        """
        rejects_low = False if self.below is None else self.below < self.above
        return np.where(np.where(self.p_value <= LEVEL, rejects_low, self.statistic <= self.expected), "low", "high")

    def skip(self, groups: Any, reason: str) -> "Verdict":
        self.status = np.where(groups & (self.status == OK), SKIPPED + reason, np.asarray(self.status, object))
        return self


class Check:
    """A row of the table. `parameters` is the number that each group's fit estimated.

    Estimates fitted to the same data pull most statistics towards their expectation, which only makes a check
    cautious. Where they can push one into a tail, the reference allows for their number.
    """

    name: str
    two_sided = False
    absent: str | None = None  # why the model can have no such check

    def prepare(self, batch: Batch) -> Prepared:
        return Prepared(record_counts(batch))

    @staticmethod
    def terms(residuals: Residuals, inputs: Any) -> Any:
        """What each record adds to the sums. This runs on the device."""
        raise NotImplementedError

    def joined(self, first: Evidence, second: Evidence) -> Evidence:
        """From two batches of one group."""
        return combined(np.add, np.maximum, first, second)

    def statistics(self, design: Any, sums: Any) -> Sequence[np.ndarray]:
        """Those to hold against simulations."""
        raise NotImplementedError

    def allowance(self, design: Any, parameters: np.ndarray) -> Any:
        """How much lower than a simulated statistic the observed one may be from estimation alone."""
        return 0.0

    def simulated(self, verdicts: Sequence[Verdict]) -> Verdict:
        """From a verdict on each of `statistics`."""
        return verdicts[0] if self.two_sided else dataclasses.replace(verdicts[0], below=None)

    def exact(self, design: Any, sums: Any, parameters: np.ndarray) -> Verdict:
        """For residuals that are independent N(0, 1) at the true parameters."""
        raise NotImplementedError

    def skips(self, design: Any, parameters: np.ndarray) -> Iterable[tuple[Any, str]]:
        """The groups in which it cannot be computed, and why."""
        return ()


class Findings(NamedTuple):
    """Of some checks that rest on the same draws, each in turn."""

    checks: Sequence[Check]
    designs: Sequence[Any]
    lots: Iterable[Sequence[Any]]  # of sums, with the observed draw first

    def gathered(self) -> "Findings":
        """With all draws in one lot, ready to be joined to another batch's."""
        return self._replace(lots=[jax.tree.map(lambda *x: np.concatenate(x, axis=-2), *self.lots)])

    def joined(self, other: "Findings") -> "Findings":
        first, second = (map(Evidence, each.designs, *each.lots) for each in (self, other))
        both = [check.joined(a, b) for check, a, b in zip(self.checks, first, second, strict=True)]
        return Findings(self.checks, [each.design for each in both], [[each.sums for each in both]])

    def verdicts(self, parameters: np.ndarray, *, exact: bool) -> dict[str, Verdict]:
        pairs = list(zip(self.checks, self.designs, strict=True))
        if exact:
            observed = jax.tree.map(lambda x: x[..., 0, :], *self.lots)
            found = [c.exact(design, sums, parameters) for (c, design), sums in zip(pairs, observed, strict=True)]
        else:
            tallies = [_Tally(check.allowance(design, parameters)) for check, design in pairs]
            for lot in self.lots:
                for (check, design), tally, sums in zip(pairs, tallies, lot, strict=True):
                    tally.add(np.stack(check.statistics(design, sums), axis=1))
            found = [check.simulated(tally.verdicts()) for check, tally in zip(self.checks, tallies, strict=True)]
        for (check, design), verdict in zip(pairs, found, strict=True):
            for groups, reason in check.skips(design, parameters):
                verdict.skip(groups, reason)
        return {check.name: verdict for check, verdict in zip(self.checks, found, strict=True)}


class _Tally:
    """Some statistics against their simulated values. The observed data count as one draw, so no p-value is 0."""

    def __init__(self, allowance: Any) -> None:
        self._allowance, self._draws = allowance, 0
        self._observed: Any = None
        self._sums: Any = 0

    def add(self, values: np.ndarray) -> None:
        """(draws, statistics, groups)."""
        if self._observed is None:
            self._observed, values = values[0], values[1:]
        tie = _TIE * (1 + np.abs(self._observed))
        low, high = values <= self._observed + self._allowance + tie, values >= self._observed - tie
        self._sums = self._sums + np.stack([x.sum(axis=0) for x in (values, low, high)])
        self._draws += len(values)

    def verdicts(self) -> list[Verdict]:
        (total, low, high), n = self._sums, self._draws
        return list(map(Verdict, self._observed, total / n, (1 + low) / (1 + n), (1 + high) / (1 + n)))


def group_sums(batch: Batch, values: np.ndarray) -> np.ndarray:
    return batch.by_group(batch.groups.sum(values))


def record_counts(batch: Batch) -> np.ndarray:
    return batch.by_group(batch.groups.sizes * 1.0)


def not_binary(batch: Batch) -> np.ndarray:
    """In each group, the records whose outcome can be other than 0 and 1."""
    if not batch.job.family.has_trials:
        return record_counts(batch)
    return np.zeros(len(batch.status)) if batch.data.trials is None else group_sums(batch, batch.data.trials > 1)


def at_least(k: np.ndarray, n: np.ndarray, p: np.ndarray | float) -> np.ndarray:
    """The binomial's upper tail, for k and n that need not be whole. NaN past the top of its range."""
    return np.where(k > 1e-9, special.betainc(np.maximum(k, 1e-9), n - k + 1, p), 1.0)


def chi_squared(statistic: np.ndarray, df: np.ndarray | int) -> Verdict:
    return Verdict(statistic, df, None, special.chdtrc(df, np.maximum(statistic, 0)))
