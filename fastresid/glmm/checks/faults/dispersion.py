"""Dispersion: the score for a random effect on each record, which tells both too much spread and too little."""

from typing import Any

import numpy as np

from fastresid.engine.binding.job import Job
from fastresid.glmm.checks.faults.base import Check, Group, Scores, Test, Verdict, View, tested

BINARY = "the mean of a binary outcome fixes its {}"


def is_binary(job: Job) -> bool:
    return job.family.has_trials and not job.model.trials


def not_binary(view: View) -> np.ndarray:
    """How many records have an outcome that can be other than 0 and 1."""
    family, trials = view.sample.job.family, view.sample.d.trials
    return view.parts.sizes * (not family.has_trials) * 1.0 if trials is None else view.total(trials > 1)


class Dispersion(Check):
    name, form = "dispersion", "both sides"

    def __init__(self, job: Job, *, known: bool) -> None:
        if is_binary(job):
            self.absent = BINARY.format("variance")
        elif job.model.parameters and not known:
            key = job.model.parameters[0][0]
            self.absent = f"{key} was fitted to these records; if it was not, declare the parameters known"

    def scores(self, view: View, inputs: None) -> Scores:
        return Scores([view.total(view.terms.spread)])

    def describe(self, view: View, inputs: None) -> tuple[np.ndarray, np.ndarray]:
        return not_binary(view), view.total(view.square - view.terms.spread)

    def hindrance(self, sums: Any, group: Group) -> str | None:
        return None if sums[0] else BINARY.format("variance")

    def verdict(self, test: Test, sums: Any, group: Group) -> Verdict:
        ratio = max(1 + test.excess[0] / sums[1], 0.0) if sums[1] > 0 else np.nan
        return tested(test, ratio, 1.0, ratio)
