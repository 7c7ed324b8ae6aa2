"""Calibrated checks of a fitted model: which there are, and their table."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from fastresid.engine import stream
from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.binding.job import Job
from fastresid.engine.execution import sampling
from fastresid.errors import FastresidError, choose, names
from fastresid.glmm.checks.faults.base import Check, Verdict, skipped
from fastresid.glmm.checks.faults.clusters import Effects, Spread
from fastresid.glmm.checks.faults.dispersion import Dispersion
from fastresid.glmm.checks.faults.extremes import Extremes
from fastresid.glmm.checks.faults.outliers import Outliers, listed, most_extreme
from fastresid.glmm.checks.faults.serial import Serial
from fastresid.glmm.checks.faults.slope import Slope
from fastresid.glmm.checks.faults.spatial import Spatial
from fastresid.glmm.checks.faults.trend import Trend
from fastresid.glmm.checks.faults.uniformity import Uniformity
from fastresid.glmm.checks.faults.variance import Variance
from fastresid.glmm.checks.faults.zeros import Zeros
from fastresid.glmm.checks.judging import Findings, Plan, judge
from fastresid.glmm.checks.records import PREDICTOR, Records
from fastresid.glmm.checks.refit import Refit
from fastresid.glmm.fitting.groups import LargeGroups, in_lots
from fastresid.glmm.requests import refuse_clashes, require_distribution, require_population
from fastresid.glmm.totals import Totals
from fastresid.resources import whole_number

_GROUPS = 32  # whose simulations are held at once
_MOST_COORDINATES = 3
_NUMBERS = ("statistic", "expected", "p_value")
_COLUMNS = ("check", "target", *_NUMBERS, "direction", "status", "effect", "lead", "detail")
_OF_ALL = ("estimates", "overall")


class Watcher(Protocol):
    """Sees all the records, a batch at a time, at the values that they are judged at."""

    def __call__(self, batch: Batch) -> None: ...

    def clear(self) -> None:
        """The reading starts over."""


class Checked(NamedTuple):
    table: pa.Table
    outliers: pa.Table
    records: int  # that are in use
    missing: int


class Examined(NamedTuple):
    """Of one batch. A part of a large group has no table yet."""

    totals: Totals
    table: pa.Table | None
    outliers: pa.Table


def _checks(job: Job, covariates: list[str], coordinates: list[str], *, known: bool) -> list[Check]:
    model, factors = job.model, range(len(job.model.factors))
    checks = [Dispersion(job, known=known), Uniformity(known=known), Zeros(job), Outliers()]
    checks += map(Trend, [PREDICTOR, *covariates])
    if model.random:
        checks += [Slope(job, covariate) for covariate in covariates]
    if model.random and model.order:
        checks.append(Serial())
    checks += [kind(job, k, known=known) for k in factors for kind in (Spread, Extremes)]
    checks += [Variance(job, covariate) for covariate in (PREDICTOR, *covariates)]
    checks += [Effects(job, k, known=known) for k in factors]
    return [*checks, Spatial(coordinates)] if coordinates else checks


class Checker:
    def __init__(
        self,
        job: Job,
        covariates: str | Sequence[str] | None,
        *,
        draws: int | None,
        known: bool = False,
        only: str | Sequence[str] | None = None,
        coordinates: str | Sequence[str] | None = None,
        listed: int | None = 20,
    ) -> None:
        model, coordinates = job.model, names(coordinates)
        require_distribution(model, "checks")
        require_population(model, "checks")
        refuse_clashes(job.by, _COLUMNS)
        if len(coordinates) > _MOST_COORDINATES:
            raise FastresidError(f"There are {len(coordinates)} coordinates. Give at most {_MOST_COORDINATES} columns.")
        self.covariates, self.known = names(covariates), bool(known) or model.n_parameters == 0
        self.draws = None if draws is None else whole_number("draws", draws, 0, sampling.MAX_DRAWS)
        checks = _checks(job, self.covariates, coordinates, known=self.known)
        targets = {each.name: each.target for each in checks} | dict.fromkeys(_OF_ALL, "marginal")
        stems = {name: name.partition(":")[0] for name in targets}
        chosen = {choose("check", name, names([*stems, *stems.values()])) for name in names(only)}
        self.targets = {name: x for name, x in targets.items() if not chosen or chosen & {name, stems[name]}}
        checks = [each for each in checks if each.name in self.targets or "overall" in self.targets]
        self._absent = {each.name: skipped(each.absent) for each in checks if each.absent}
        linked, read = any(isinstance(each, Spatial) for each in checks), names([*self.covariates, *coordinates])
        cuts = [cut for cut in job.cuts if not (linked and cut == "clusters")]
        self.job = dataclasses.replace(
            job.without_modes(), keep=read, covariates=read, ordered=True, tails=True, design=not self.known, cuts=cuts
        )
        checks = [each for each in checks if not each.absent]
        self._plan = Plan(self.job, checks, Refit(self.job, known=self.known), self.draws, listed, linked)

    def run(self, watch: Watcher | None = None) -> Checked:
        def finish(pieces: Iterable[Examined]) -> Checked:
            if watch:
                watch.clear()
            return self._finished(list(pieces), watch)

        return stream.run(self.job, lambda batch: self.batch(batch, watch), finish)

    def batch(self, batch: Batch, watch: Watcher | None = None) -> Examined:
        plan, status, none = self._plan, batch.status.copy(), np.empty(0)
        outliers, verdicts = [listed(batch, none.astype(int), none, none)], [dict[str, Verdict]() for _ in status]
        if batch.partial:
            return Examined(Totals.of(batch, {}, {}), None, outliers[0])
        theta = np.zeros((len(status), plan.refit.space.size))
        work = functools.partial(judge, plan, also=lambda *_: None)
        for rows, found in in_lots(batch, plan.refit.sample(batch), plan.refit.space, work, _GROUPS) if batch.n else ():
            status[rows], theta[rows] = found.status, found.theta
            outliers += found.outliers
            for row, own in zip(rows, found.verdicts, strict=True):
                verdicts[row] = own
        if watch and (batch.n and OK in status[batch.live]):
            watch(plan.refit.applied(batch.only(status == OK), theta))
        totals = Totals.of(batch, {}, {"check": status})
        return Examined(totals, self._table(totals, verdicts), most_extreme(outliers, plan.listed))

    def _table(self, totals: Totals, verdicts: list[dict[str, Verdict]]) -> pa.Table:
        rows, labels = list[Verdict](), totals.labels
        for status, own in zip(totals.status("check"), verdicts, strict=True):
            own = own | self._absent
            rows += [own[name] if status == OK else Verdict(status=status) for name in self.targets]
        columns = {
            name: labels[name].take(np.arange(len(verdicts)).repeat(len(self.targets))) for name in labels.column_names
        }
        columns |= {"check": [*self.targets] * len(verdicts), "target": [*self.targets.values()] * len(verdicts)}
        for name in _COLUMNS[2:]:
            kind = pa.float64() if name in (*_NUMBERS, "effect") else pa.int64() if name == "lead" else pa.string()
            values = [getattr(row, name) if row.status == OK or name == "status" else None for row in rows]
            columns[name] = pa.array(values, kind, from_pandas=True)
        return pa.table(columns)

    def _finished(self, pieces: list[Examined], watch: Watcher | None) -> Checked:
        plan = self._plan
        tables, outliers = [each.table for each in pieces if each.table is not None], [each.outliers for each in pieces]
        large = LargeGroups(self.job, [(each.totals, each.table is None) for each in pieces], plan.refit.sample)

        def also(records: Records, theta: np.ndarray) -> None:
            if watch:
                watch(plan.refit.applied(records.batch, theta[records.sample.index]))

        if large.totals is not None:
            status = large.totals.status("group")
            found = Findings(status, [{}] * len(status), np.empty(0), [])
            with np.errstate(all="ignore"):
                found = judge(plan, large.parts, status, also) if OK in status else found
            tables.append(
                self._table(
                    large.totals._replace(statuses=large.totals.statuses | {"check": found.status}), found.verdicts
                )
            )
            outliers += found.outliers
        order = (large.order[:, None] * len(self.targets) + np.arange(len(self.targets))).ravel()
        counts = (sum(int(each.totals.sums[key].sum()) for each in pieces) for key in ("n_records", "n_missing"))
        return Checked(pa.concat_tables(tables).take(order), most_extreme(outliers, plan.listed), *counts)
