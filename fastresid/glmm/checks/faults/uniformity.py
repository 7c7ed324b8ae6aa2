"""Uniformity: Neyman's smooth test of the outcomes' distribution, given their random effects.

Once the mean is allowed for, its first order tells skewness. Its second tells the spread or, where the family has a
parameter for that, the weight of the tails.
"""

from fastresid.glmm.checks.faults.base import Check, Group, Scores, Test, Verdict, View, misplaced, tested


class Uniformity(Check):
    name, tails = "uniformity", True

    def __init__(self, *, known: bool) -> None:
        self._known = known
        self.emphasis = None if known else (1.0, 0.3)  # for about the power of Shapiro and Wilk's test

    def scores(self, view: View, inputs: None) -> Scores:
        mean, smooth = [view.total(view.terms.slope)], [view.total(x) for x in view.terms.smooth]
        return Scores(mean + smooth) if self._known else Scores(smooth, mean)

    def verdict(self, test: Test, sums: None, group: Group) -> Verdict:
        return tested(test, test.statistic, test.expected, misplaced(test, group.records))
