"""Uniformity: Neyman's smooth test of the outcomes' whole distribution, given their random effects."""

from fastresid.glmm.checks.faults.base import Check, Group, Scores, Test, Verdict, View, misplaced, tested


class Uniformity(Check):
    name, tails = "uniformity", True

    def __init__(self, *, known: bool) -> None:
        self._first = 0 if known else 2  # a fit has seen to the first two orders, which are the mean and the spread

    def scores(self, view: View, inputs: None) -> Scores:
        return Scores([view.total(x) for x in view.terms.smooth[self._first :]])

    def verdict(self, test: Test, sums: None, group: Group) -> Verdict:
        return tested(test, test.statistic, test.df, misplaced(test, (test.statistic / group.records) ** 0.5))
