"""From some groups' records to a verdict on each check: fit, score, and simulate until the p-values stand still."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa

from fastresid.engine.binding.batch import OK
from fastresid.engine.binding.job import Job
from fastresid.engine.likelihood.sample import Values
from fastresid.glmm.checks import reading
from fastresid.glmm.checks.covariates import Glance, Scale, glance
from fastresid.glmm.checks.faults.base import LEVEL, Check, Group, Test, Verdict, skipped
from fastresid.glmm.checks.records import PREDICTOR, Records, covariate_of, settled
from fastresid.glmm.checks.reference import Reference, Simulated
from fastresid.glmm.checks.refit import Refit
from fastresid.glmm.checks.scoring import Observed, Scoring
from fastresid.glmm.checks.simulation import simulate_until_settled
from fastresid.glmm.fitting.groups import Part, Parts
from fastresid.glmm.fitting.methods import takes_quadrature
from fastresid.kernels.links import LINKS
from fastresid.model.glmm import GLMM

_TRIAL_RESAMPLE, _RESAMPLE = 2048, 16384
_LOST = 0.002  # the share of simulations that may be too extreme to compute
_DIRECT_SHARE = 0.05  # of the overall level, for the checks that are not simulated
_OVERFLOW = Verdict(status="overflow: the statistic is too large to compute")


def simulates_whole(model: GLMM) -> bool:
    """Whether whole data sets are simulated, as its scores are not independent by cluster or have no known mean."""
    limited = bool(model.random) and LINKS[model.link].limits(model.distribution.means)
    return limited or model.distribution.core.fades or not takes_quadrature(model)


class Plan(NamedTuple):
    job: Job
    checks: Sequence[Check]  # that the model can have
    refit: Refit
    draws: int | None
    listed: int | None  # outliers
    linked: bool  # whether a check looks across clusters

    @property
    def whole(self) -> bool:
        return self.linked or simulates_whole(self.job.model)


class Findings(NamedTuple):
    """With a row for each group."""

    status: np.ndarray
    verdicts: list[dict[str, Verdict]]
    theta: np.ndarray  # the values that it was judged at
    outliers: list[pa.Table]


def _overall(together: float | None, verdicts: Sequence[Verdict], direct: Sequence[Verdict]) -> Verdict:
    """`together` is the p-value of the simulated checks. The others each take a small share of the level."""
    share = 1.0 if together is None else _DIRECT_SHARE
    chances = [] if together is None else [together / (1 - share * bool(direct))]
    chances += [each.p_value * len(direct) / share for each in direct]
    if not chances:
        return skipped("no check has a p-value")
    flags = sum(each.p_value <= LEVEL for each in verdicts)
    return Verdict(flags, LEVEL * len(verdicts), flags / len(verdicts), None, min(*chances, 1.0))


class _Case:
    """One group. Its checks are settled at once, or else `pending` on simulations."""

    def __init__(self, plan: Plan, scoring: Scoring, observed: Observed, group: Group, unseen: float) -> None:
        self._plan, self._own, self._group = plan, scoring.own, group
        self._scores, self._unseen = observed.scores[group.row], unseen / np.sqrt(group.records)
        self.verdicts: dict[str, Verdict] = {}
        self.pending, self._sums, self._direct = [], [], []
        for columns, sums in zip(scoring.columns, observed.sums, strict=True):
            check, sums = columns.check, jax.tree.map(lambda x: x[group.row], sums)
            if not np.isfinite(self._scores[: self._own].sum() + self._scores[columns.start : columns.end].sum()):
                self.verdicts[check.name] = _OVERFLOW
            elif reason := check.hindrance(sums, group):
                self.verdicts[check.name] = skipped(reason)
            elif verdict := check.direct(sums, group):
                self.verdicts[check.name] = _OVERFLOW if np.isnan(verdict.p_value) else verdict
                self._direct += [] if np.isnan(verdict.p_value) else [verdict]
            else:
                self.pending.append(columns)
                self._sums.append(sums)
        self._tests: dict[str, Test] = {}
        self._together: float | None = None

    def give_up(self, reason: str) -> None:
        self.verdicts |= {columns.check.name: skipped(reason) for columns in self.pending}
        self.pending = []

    def weigh(self, simulated: Simulated, *, last: bool) -> float:
        """Settles the checks, if these simulations are enough or the `last`. Else gives how many times as many are."""
        draws, used = self._plan.draws, np.zeros(len(self._scores), bool)
        for own in (slice(self._own), *(slice(columns.start, columns.end) for columns in self.pending)):
            used[own] = True
        scores = np.where(used, simulated.scores, 0.0)
        if not (sound := np.isfinite(scores.sum(axis=1))).all():
            if sound.mean() < 1 - _LOST:
                self.give_up("data simulated from the model are too extreme to compute")
                return 1.0
            simulated = simulated._replace(weights=simulated.weights[sound], repeats=simulated.repeats[sound])
            scores = scores[sound]
        if len(scores) < self._own + max(columns.end - columns.start for columns in self.pending) + 5:
            self.give_up("there are too few draws for so many parameters")
            return 1.0
        observed = np.where(used, self._scores, 0.0)
        reference = Reference(observed, simulated._replace(scores=scores), self._own, self.pending, self._group.records)
        if not last and (more := reference.tests(_TRIAL_RESAMPLE, self._unseen).shortfall) > 1:
            return more
        size = _RESAMPLE if draws is None else int(np.clip(8 * draws, 1024, _RESAMPLE))
        tests, self._together, _ = reference.tests(size, self._unseen, smooth=draws is None or not simulated.whole)
        for (check, *_), test, sums in zip(self.pending, tests, self._sums, strict=True):
            if test is None:
                self.verdicts[check.name] = skipped("the model's own parameters leave nothing for it to test")
            else:
                self._tests[check.name], self.verdicts[check.name] = test, check.verdict(test, sums, self._group)
        self.pending = []
        return 1.0

    def closed(self) -> dict[str, Verdict]:
        found = [verdict for verdict in self.verdicts.values() if verdict.status == OK]
        return reading.ranked(self.verdicts, self._tests) | {"overall": _overall(self._together, found, self._direct)}


def _survey(plan: Plan, parts: Parts[Any], values: Values) -> tuple[np.ndarray, dict[str, Scale]]:
    """Each group's number of units, and each covariate's scale."""
    names, count = [PREDICTOR, *plan.job.covariates], len(values.coefficients)

    def of_part(part: Part) -> tuple[np.ndarray, dict[str, Glance]]:
        sample = settled(part, values)
        units = np.bincount(sample.rows_of(Records.units_of(sample, linked=plan.linked)), minlength=count)
        return units, {name: glance(sample, covariate_of(part, sample, name)) for name in names}

    units, glances = zip(*parts(of_part), strict=True)
    return np.maximum(sum(units), 1), {name: Scale([own[name] for own in glances], count) for name in names}


def judge(plan: Plan, parts: Parts[Any], status: np.ndarray, also: Callable[[Records, np.ndarray], None]) -> Findings:
    """The groups whose status is OK. `also` sees each part in the same pass as its checks, with the groups' values."""
    job, count, status = plan.job, len(status), status.copy()
    judged = plan.refit.run(parts, list(parts(plan.refit.supplied)), status)
    values: Values = plan.refit.space.values(judged.theta)
    units, scales = _survey(plan, parts, values)

    def records_of(part: Part) -> Records:
        if Records not in part.kept:
            records = part.kept[Records] = Records(part, values, scales, linked=plan.linked)
            records.inputs = [check.prepare(records) for check in plan.checks]
        return part.kept[Records]  # type: ignore[no-any-return]

    def each(function: Callable[[Records], Any]) -> list[Any]:
        return list(parts(lambda part: function(records_of(part))))

    scoring = Scoring(job, plan.checks, each, count, known=plan.refit.known, whole=plan.whole)
    status[scoring.choose_nodes(units, status == OK)] = "inexact: the finest quadrature rules disagree"
    verdicts: list[dict[str, Verdict]] = [{} for _ in range(count)]
    observed = scoring.observed(status == OK, plan.listed, lambda records: also(records, judged.theta))
    if observed is None:
        return Findings(status, verdicts, judged.theta, [])
    status[observed.unconverged > 0] = "modes did not converge: no finite mode gives a valid mean"
    cases = {}
    for row in np.flatnonzero(status == OK).tolist():
        group = Group(row, scales[PREDICTOR].count[row], scales, [root[row] for root in values.roots])
        cases[row] = _Case(plan, scoring, observed, group, judged.unseen[row])
        if plan.whole and plan.draws == 0:
            cases[row].give_up("it needs simulation, and draws is 0")
    if scoring.columns:
        simulate_until_settled(scoring, cases, units, scales[PREDICTOR].count, plan.draws)
    for row, case in cases.items():
        verdicts[row] = case.closed() | {"estimates": judged.distances[row]}
    return Findings(status, verdicts, judged.theta, observed.outliers)
