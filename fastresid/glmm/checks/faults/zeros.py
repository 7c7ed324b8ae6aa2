"""Zeros: the score for zero inflation, which weights each zero by how unlikely it is."""

from typing import Any, NamedTuple

from scipy import special

from fastresid.engine.binding.job import Job
from fastresid.glmm.checks.faults.base import Check, Group, Scores, Test, Verdict, View, tested
from fastresid.glmm.checks.faults.dispersion import BINARY, is_binary, not_binary

_RARE = 3.0  # where fewer zeros are expected, simulations would see too few of them


class _Sums(NamedTuple):
    not_binary: Any
    observed: Any
    expected: Any


class Zeros(Check):
    name, form = "zeros", "both sides"

    def __init__(self, job: Job) -> None:
        if not job.family.has_zeros:
            self.absent = "the outcome is never zero" if job.family.discrete else "the outcome is continuous"
        elif is_binary(job):
            self.absent = BINARY.format("zeros")

    def scores(self, view: View, inputs: None) -> Scores:
        return Scores([view.total(view.terms.zero)])

    def describe(self, view: View, inputs: None) -> _Sums:
        return _Sums(not_binary(view), view.total(view.sample.d.y == 0), view.total(view.terms.zero_chance))

    def hindrance(self, sums: _Sums, group: Group) -> str | None:
        return None if sums.not_binary else BINARY.format("zeros")

    def direct(self, sums: _Sums, group: Group) -> Verdict | None:
        """Rare zeros are nearly a Poisson count, and cannot be too few."""
        if not sums.expected < _RARE:
            return None
        above = special.gammainc(sums.observed, sums.expected) if sums.observed else 1.0
        return Verdict(sums.observed, sums.expected, sums.observed / max(sums.expected, 1e-300), None, above)

    def verdict(self, test: Test, sums: _Sums, group: Group) -> Verdict:
        return tested(test, sums.observed, sums.expected, sums.observed / sums.expected)
