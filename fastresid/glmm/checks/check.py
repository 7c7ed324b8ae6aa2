"""Calibrated checks of a fitted model."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastresid.engine import stream
from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.binding.job import Job
from fastresid.engine.execution import sampling
from fastresid.engine.execution.direct import invalid_groups
from fastresid.errors import choose, names
from fastresid.glmm.checks import clusters, resampling
from fastresid.glmm.checks.clusters import ClusterCheck
from fastresid.glmm.checks.dispersion import Dispersion
from fastresid.glmm.checks.evidence import Check, Findings, Verdict
from fastresid.glmm.checks.outliers import Outliers, listing, most_extreme
from fastresid.glmm.checks.serial import Serial
from fastresid.glmm.checks.slope import Slope
from fastresid.glmm.checks.trend import Trend
from fastresid.glmm.checks.uniformity import Uniformity
from fastresid.glmm.checks.zeros import Zeros
from fastresid.glmm.requests import lacks_held_out, refuse_clashes, require_distribution, require_population
from fastresid.glmm.totals import SKIPPED, Totals, long_table, merge, other_parameters
from fastresid.resources import whole_number

DEFAULT_DRAWS = 250
_OVERFLOW = "overflow: the statistic is too large to compute"
_COLUMNS = ("check", "target", "statistic", "expected", "p_value", "direction", "status")


class Checked(NamedTuple):
    table: pa.Table
    outliers: pa.Table


class _Examined(NamedTuple):
    """From one batch: its rows if its groups are whole, and otherwise findings to join to the next batch's."""

    totals: Totals
    findings: list[Findings]
    outliers: pa.Table
    unfinished: bool
    table: pa.Table | None


def _checks(job: Job, only: list[str], *, known: bool) -> list[Check]:
    model, fitted = job.model, None if known else next(iter(dict(job.model.parameters)), None)
    checks = [Dispersion(fitted), Uniformity(), Zeros(job), Outliers(), Trend(None), *map(Trend, job.covariates)]
    if model.random:
        checks += map(Slope, job.covariates)
    if model.random and model.order:
        checks.append(Serial())
    checks += [kind(job, k) for k in range(len(model.factors)) for kind in (clusters.Spread, clusters.Extremes)]
    choices = names([*(each.name for each in checks), *(each.name.partition(":")[0] for each in checks)])
    chosen = {choose("check", name, choices) for name in only}
    return [each for each in checks if not chosen or chosen & {each.name, each.name.partition(":")[0]}]


class Checker:
    def __init__(
        self,
        job: Job,
        covariates: str | Sequence[str] | None,
        *,
        draws: int,
        known: bool = False,
        only: str | Sequence[str] | None = None,
        listed: int | None = 20,
    ) -> None:
        model = job.model
        require_distribution(model, "checks")
        require_population(model, "checks")
        refuse_clashes(job.by, _COLUMNS)
        self.covariates, self.listed = names(covariates), listed
        self.job = dataclasses.replace(
            job.without_modes(), keep=self.covariates, covariates=self.covariates, ordered=True, tails=True
        )
        self.draws = whole_number("draws", draws, 0, sampling.MAX_DRAWS)
        self.known = known or model.n_parameters == 0
        self.exact = lacks_held_out(model) is None
        self.checks = _checks(self.job, names(only), known=self.known)
        self._of_clusters = [each for each in self.checks if isinstance(each, ClusterCheck)]
        self._of_records = [each for each in self.checks if not (each.absent or isinstance(each, ClusterCheck))]

    def run(self) -> Checked:
        return stream.run(self.job, self.batch, self.finish)

    def lack_sequential(self, batch: Batch) -> np.ndarray:
        """The groups that are judged on conditional residuals, since they have no sequential ones."""
        lacking = np.full(len(batch.status), not self.exact)
        if self.exact and batch.factors and batch.n:
            lacking[list(invalid_groups(batch, "marginal"))] = True
        return lacking

    def batch(self, batch: Batch) -> _Examined:
        lacking = self.lack_sequential(batch)
        if self.exact and batch.partial and lacking.any():
            raise stream.CannotCut  # all of a group's records need the same target
        if lacking.all() or not lacking.any():
            return self._examine(batch, exact=self.exact and not lacking.any())
        first = self._examine(batch.only(~lacking), exact=True)
        second = self._examine(batch.only(lacking), exact=False)
        from_second = lacking.repeat(len(self.checks))
        table = pa.concat_tables([first.table, second.table])
        table = table.take(np.arange(len(from_second)) + len(from_second) * from_second)
        return first._replace(table=table, outliers=most_extreme([first.outliers, second.outliers], self.listed))

    def _examine(self, batch: Batch, *, exact: bool) -> _Examined:
        zeros = any(isinstance(each, Zeros) for each in self._of_records)
        observed = resampling.observed_residuals(batch, exact=exact, zeros=zeros) if batch.n else None
        # Trouble with simulated data is no fault of the group's own records, so it gets a status apart.
        simulated, findings = dataclasses.replace(batch, status=batch.status.copy()), []
        if observed and self._of_records and (exact or self.draws):
            findings.append(resampling.findings(simulated, self._of_records, observed, 0 if exact else self.draws))
        if observed and self._of_clusters and self.draws:
            findings.append(clusters.findings(simulated, self._of_clusters, self.draws))
        if batch.partial:
            findings, verdicts = [each.gathered() for each in findings], {}
        else:
            findings, verdicts = [], self._verdicts(Totals.of(batch, {}, {}), findings, exact=exact)
        status = simulated.status
        status[status != OK] = f"{SKIPPED}in data simulated from the model, " + status[status != OK]
        totals = Totals.of(batch, {}, {"check": status})
        extreme = listing(batch, observed.z[0] if observed else np.empty(0), _target(exact=exact), self.listed)
        table = None if batch.partial else self._table(totals, verdicts, exact=exact)
        return _Examined(totals, findings, extreme, batch.unfinished, table)

    def _verdicts(self, totals: Totals, findings: list[Findings], *, exact: bool) -> dict[str, Verdict]:
        least = 1 + other_parameters(self.job.model)  # without n_fixed, an intercept is all that is sure
        parameters = np.asarray(0 if self.known else totals.constants.get("parameters", least))
        verdicts: dict[str, Verdict] = {}
        for each in findings:
            verdicts |= each.verdicts(parameters, exact=exact and each.checks is self._of_records)
        return verdicts

    def _table(self, totals: Totals, verdicts: dict[str, Verdict], *, exact: bool) -> pa.Table:
        blocks, group = [], totals.status("check")
        for each in self.checks:
            target = "marginal" if isinstance(each, ClusterCheck) else _target(exact=exact)
            lacking = SKIPPED + (each.absent or "it needs simulation, and draws is 0")
            verdict = verdicts.get(each.name) or Verdict(np.nan, np.nan, None, np.nan, lacking)
            status = np.where(group == OK, verdict.status, group)
            status = np.where((status == OK) & np.isnan(verdict.p_value), _OVERFLOW, status)
            numbers = {"statistic": verdict.statistic, "expected": verdict.expected, "p_value": verdict.p_value}
            values = {key: np.where(status == OK, x, np.nan) for key, x in numbers.items()}
            direction = np.where(status == OK, verdict.direction, np.array(None))
            blocks.append({"check": each.name, "target": target} | values | {"direction": direction, "status": status})
        return long_table(totals.labels, blocks)

    def finish(self, pieces: Iterator[_Examined]) -> Checked:
        tables, extreme, held = [], [], None
        for piece in pieces:
            extreme.append(piece.outliers)
            if piece.table is not None:
                tables.append(piece.table)
                continue
            with np.errstate(all="ignore"):
                held = piece if held is None else _joined(held, piece)
                if not piece.unfinished:
                    verdicts = self._verdicts(held.totals, held.findings, exact=self.exact)
                    tables.append(self._table(held.totals, verdicts, exact=self.exact))
                    held = None
        return Checked(pa.concat_tables(tables), most_extreme(extreme, self.listed))


def _target(*, exact: bool) -> str:
    return "sequential" if exact else "conditional"


def _joined(first: _Examined, second: _Examined) -> _Examined:
    """Two parts of one group. A part with no record in use has no findings."""
    both = list(map(Findings.joined, first.findings, second.findings)) or first.findings or second.findings
    return second._replace(totals=merge([first.totals, second.totals]), findings=both)
