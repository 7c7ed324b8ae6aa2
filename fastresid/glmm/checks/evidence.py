"""The shape that every family of checks shares.

A family reduces a batch to sums, which add across the batches of one group. Draw 0 is the observed data, and any
others are simulated; they arrive a few at a time and are tallied at once, so memory does not grow with their number.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastresid.engine.binding.batch import OK

Sums = dict[Any, np.ndarray]  # groups on the last axis; draws, where there are any, on the one before
LEVEL = 0.05
LARGEST = "largest"  # keys that start with this combine by maximum


class Evidence(NamedTuple):
    design: Sums  # what does not depend on the outcomes
    draws: Iterable[Sums]

    def gathered(self) -> "Evidence":
        """With all draws in one lot, ready to be added to another batch's."""
        lots = list(self.draws)
        return Evidence(self.design, [{key: np.concatenate([lot[key] for lot in lots], axis=-2) for key in lots[0]}])


def add(a: Sums, b: Sums) -> Sums:
    both = {key: (np.maximum if key[0] == LARGEST else np.add)(a[key], b[key]) for key in a.keys() & b.keys()}
    return a | b | both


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
        self.status = np.where(groups & (self.status == OK), "skipped: " + reason, np.asarray(self.status, object))
        return self


def monte_carlo(draws: Iterable[Sums], statistics: Callable[[Sums], Sums], allowance: Sums) -> dict[str, Verdict]:
    """Each statistic against its simulated values. The observed data count as one draw, so no p-value is 0.

    `allowance` is how much lower than a simulated statistic the observed one may be from estimation alone.
    """
    observed: Sums = {}
    tallies: Sums = {}
    count = 0
    for values in _without_observed(map(statistics, draws), observed):
        for name, simulated in values.items():
            tie = 1e-9 * (1 + np.abs(observed[name]))  # discrete outcomes tie, and rounding must not decide
            low, high = simulated <= observed[name] + allowance.get(name, 0) + tie, simulated >= observed[name] - tie
            tallies[name] = tallies.get(name, 0) + np.stack([x.sum(axis=0) for x in (simulated, low, high)])
        count += len(simulated)
    return {
        name: Verdict(observed[name], total / count, (1 + low) / (1 + count), (1 + high) / (1 + count))
        for name, (total, low, high) in tallies.items()
    }


def _without_observed(lots: Iterator[Sums], observed: Sums) -> Iterator[Sums]:
    first = next(lots)
    observed.update({name: values[0] for name, values in first.items()})
    yield {name: values[1:] for name, values in first.items()}
    yield from lots
