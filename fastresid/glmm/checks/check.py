"""Calibrated checks of a fitted model."""

import collections
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.engine import stream
from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.binding.covariates import MAX_LEVELS
from fastresid.engine.binding.job import Job
from fastresid.engine.binding.ordering import sequence
from fastresid.engine.device.runtime import per_record
from fastresid.engine.execution import sampling
from fastresid.engine.targets import evaluate
from fastresid.errors import FailedGroupsWarning, choose, names
from fastresid.glmm.checks import clusters, references, resampling, trend
from fastresid.glmm.checks.evidence import Evidence, Verdict, add
from fastresid.glmm.checks.records import OUTLIER, RecordSums
from fastresid.glmm.requests import lacks_held_out, refuse_clashes, require_distribution, require_population
from fastresid.glmm.residuals import copied_columns
from fastresid.glmm.totals import SKIPPED, Totals, failed_groups, long_table, merge, other_parameters
from fastresid.kernels.residuals import residuals
from fastresid.model.files import ModelLike
from fastresid.resources import whole_number

DEFAULT_DRAWS = 250
_OVERFLOW = "overflow: the statistic is too large to compute"
_COLUMNS = ("check", "target", "statistic", "expected", "p_value", "direction", "status")


def check(
    records: Any,
    model: ModelLike,
    *,
    by: str | Sequence[str] | None = None,
    estimates: Any = None,
    covariates: str | Sequence[str] | None = None,
    draws: int = DEFAULT_DRAWS,
    known: bool = False,
    only: str | Sequence[str] | None = None,
    seed: int = 0,
    device: Any = None,
    threads: int | None = None,
    encoding: str | None = None,
) -> pa.Table:
    """A row for each group and check, with its statistic, the value expected and a p-value.

    covariates: columns to test for a trend, and within clusters for a missing random slope.
    draws: simulations behind the checks that have no exact reference. 0 skips those.
    known: the parameters were not estimated from these records, so dispersion can be tested in every family.
    only: the checks to run, by default all. A name such as `trend` also selects `trend:x`.

    The other arguments are those of `residuals`. `status` is "ok", starts with "skipped", or says why a group failed.
    """
    job = Job.open(records, model, by, estimates, device, threads, encoding, seed)
    return Checker(job.without_modes(), covariates, draws, known, only).run().table


def outliers(
    records: Any, model: ModelLike, *, covariates: str | Sequence[str] | None = None, **options: Any
) -> pa.Table:
    """The records that `check` counts as outliers, most extreme first: one in a thousand is expected by chance.

    `options` are by, estimates, seed, device, threads and encoding. Groups that failed are named in a warning.
    """
    job = Job.open(records, model, **options)
    table, listed = Checker(job.without_modes(), covariates, 0, False, only="outliers", listed=None).run()
    if reasons := failed_groups(table, job.by):
        warnings.warn(FailedGroupsWarning.of(reasons), stacklevel=2)
    return listed


class Checked(NamedTuple):
    table: pa.Table
    outliers: pa.Table


class _Found(NamedTuple):
    """From one batch: its rows if its groups are whole, and otherwise evidence to add to the next batch's."""

    totals: Totals
    evidence: list[Evidence]
    outliers: pa.Table
    unfinished: bool
    table: pa.Table | None


class Checker:
    def __init__(
        self,
        job: Job,
        covariates: str | Sequence[str] | None,
        draws: int,
        known: bool,
        only: str | Sequence[str] | None = None,
        listed: int | None = 20,
    ) -> None:
        model = job.model
        require_distribution(model, "checks")
        require_population(model, "checks")
        refuse_clashes(job.by, _COLUMNS)
        self.covariates, self.listed = names(covariates), listed
        self.job = dataclasses.replace(job, keep=self.covariates, covariates=self.covariates, ordered=True, tails=True)
        self.draws = whole_number("draws", draws, 0, sampling.MAX_DRAWS)
        self.known = known or model.n_parameters == 0
        self.exact = lacks_held_out(model) is None
        self.zeros = job.family.discrete and bool(model.trials or not job.family.has_trials)
        self.checks = ["dispersion", "uniformity", "zeros", "outliers", "trend"]
        self.checks += [f"trend:{name}" for name in self.covariates]
        if model.random:
            self.checks += [f"slope:{name}" for name in self.covariates] + (["serial"] if model.order else [])
        self.checks += itertools.chain(*clusters.check_names(job))
        choices = names([*self.checks, *(name.partition(":")[0] for name in self.checks)])
        if chosen := {choose("check", name, choices) for name in names(only)}:
            self.checks = [name for name in self.checks if chosen & {name, name.partition(":")[0]}]
            self.zeros &= "zeros" in chosen

    def run(self) -> Checked:
        return stream.run(self.job, self.batch, self.finish)

    def lack_sequential(self, batch: Batch) -> np.ndarray:
        """The groups that are judged on conditional residuals, since they have no sequential ones."""
        lacking = np.full(len(batch.status), not self.exact)
        if self.exact and batch.factors:
            lacking[list(evaluate(batch, "marginal", []).invalid)] = True
        return lacking

    def batch(self, batch: Batch) -> _Found:
        lacking = self.lack_sequential(batch)
        if self.exact and batch.partial and lacking.any():
            raise stream.CannotCut  # all of a group's records need the same target
        if lacking.all() or not lacking.any():
            return self._check(batch, exact=self.exact and not lacking.any())
        first, second = self._check(batch.only(~lacking), exact=True), self._check(batch.only(lacking), exact=False)
        from_second = lacking.repeat(len(self.checks))
        table = pa.concat_tables([first.table, second.table])
        table = table.take(np.arange(len(from_second)) + len(from_second) * from_second)
        return first._replace(table=table, outliers=self._most_extreme([first.outliers, second.outliers]))

    def _check(self, batch: Batch, *, exact: bool) -> _Found:
        observed = self._observed(batch, exact=exact) if batch.n else None
        # Trouble with simulated data is no fault of the group's own records, so it gets a status apart.
        simulated = dataclasses.replace(batch, status=batch.status.copy())
        evidence = self._evidence(simulated, *observed, exact=exact) if observed else []
        if batch.partial:
            evidence, verdicts = [part.gathered() for part in evidence], {}
        else:
            verdicts = self._judge(Totals.of(batch, {}, {}), evidence, exact=exact)
        status = simulated.status
        status[status != OK] = f"{SKIPPED}in data simulated from the model, " + status[status != OK]
        totals = Totals.of(batch, {}, {"check": status})
        z = np.where(batch.groups.spread(batch.status[batch.live] == OK), observed[0].z[0] if observed else 0.0, 0.0)
        outliers = self._outliers(batch, z, exact=exact)
        if batch.partial:
            return _Found(totals, evidence, outliers, batch.unfinished, None)
        return _Found(totals, [], outliers, False, self._table(totals, verdicts, exact=exact))

    def _observed(self, batch: Batch, *, exact: bool) -> tuple[resampling.Residuals, np.ndarray | None]:
        """The quantile residuals, and the records in sequence."""
        if not exact:
            return resampling.observed_residuals(batch, self.zeros), sequence(batch) if self.job.model.order else None
        values, invalid, order = evaluate(batch, "sequential", ["quantile", "zero"] if self.zeros else ["quantile"])
        batch.fail(invalid)
        zero = values["zero"][None] if self.zeros else None
        return resampling.Residuals(batch.data.y[None], values["quantile"][None], zero), order

    def _evidence(
        self, batch: Batch, observed: resampling.Residuals, order: np.ndarray | None, *, exact: bool
    ) -> list[Evidence]:
        lots = () if exact else resampling.simulated_residuals(batch, self.draws, self.zeros)
        sums = RecordSums(batch, order, trended="trend" in self.checks)
        evidence = [Evidence(sums.design, itertools.starmap(sums.sums, itertools.chain([observed], lots)))]
        if self.draws and any(map(_is_of_clusters, self.checks)):
            evidence.append(clusters.evidence(batch, self.draws))
        return evidence

    def _judge(self, totals: Totals, evidence: list[Evidence], *, exact: bool) -> dict[str, Verdict]:
        if not evidence or not (exact or self.draws):
            return {}
        job, family, design = self.job, self.job.family, evidence[0].design
        # Without n_fixed, an intercept is all that is sure.
        parameters = np.asarray(
            0 if self.known else totals.constants.get("parameters", 1 + other_parameters(job.model))
        )
        verdicts = (references.exact if exact else references.simulated)(evidence[0], parameters)
        binary = family.has_trials & (design["several trials",] == 0)
        verdicts["dispersion"].skip(binary, "the mean of a binary outcome fixes its variance")
        reason = f"{family.parameter} was fitted to these records; if it was not, declare the parameters known"
        verdicts["dispersion"].skip(bool(family.parameter) and not self.known, reason)
        verdicts["dispersion"].skip(design["n",] <= parameters, "no more records than parameters")
        if self.zeros:
            verdicts["zeros"].skip(binary, "the mean of a binary outcome fixes its zeros")
        return verdicts | (clusters.judge(job, evidence[1]) if len(evidence) > 1 else {})

    def _absent(self, name: str, *, exact: bool) -> str:
        """Why a check has no verdict."""
        if name == "zeros" and not self.zeros:
            return (
                "the mean of a binary outcome fixes its zeros"
                if self.job.family.discrete
                else "the outcome is continuous"
            )
        if not self.draws and (not exact or _is_of_clusters(name)):
            return "it needs simulation, and draws is 0"
        return references.NO_NUMBERS

    def _table(self, totals: Totals, verdicts: dict[str, Verdict], *, exact: bool) -> pa.Table:
        blocks, group = [], totals.status("check")
        for name in self.checks:
            target = "marginal" if _is_of_clusters(name) else _target(exact=exact)
            verdict = verdicts.get(name) or Verdict(np.nan, np.nan, None, np.nan).skip(
                True, self._absent(name, exact=exact)
            )
            status = np.where(group == OK, verdict.status, group)
            status = np.where((status == OK) & np.isnan(verdict.p_value), _OVERFLOW, status)
            numbers = {"statistic": verdict.statistic, "expected": verdict.expected, "p_value": verdict.p_value}
            values = {key: np.where(status == OK, x, np.nan) for key, x in numbers.items()}
            direction = np.where(status == OK, verdict.direction, np.array(None))
            blocks.append({"check": name, "target": target} | values | {"direction": direction, "status": status})
        return long_table(totals.labels, blocks)

    def _outliers(self, batch: Batch, z: np.ndarray, *, exact: bool) -> pa.Table:
        found = np.flatnonzero(np.abs(z) > OUTLIER)
        found = found[np.argsort(-np.abs(z[found]), kind="stable")[: self.listed]]
        rows, job = found if batch.rows is None else batch.rows[found], self.job
        context = names(filter(None, [*copied_columns(job), job.model.order]))
        mean = np.empty(0)
        if len(found):
            data = per_record(lambda x: x[found], batch.data)
            mean = job.runtime.over_records(
                residuals, (job.family, job.link, ("mean",)), len(found), data, batch.eta[found]
            )[0]["mean"]
        columns = {name: batch.table[name].take(rows) for name in context if name != "row"}
        return pa.table(
            {"row": batch.start + rows}
            | columns
            | {"typical_mean": mean, f"{_target(exact=exact)}_quantile_resid": z[found]}
        )

    def _most_extreme(self, lists: list[pa.Table]) -> pa.Table:
        """Where groups differ in their target, each target has a column."""
        table = pa.concat_tables([each for each in lists if len(each)] or lists[:1], promote_options="default")
        z = pc.coalesce(*(table[name] for name in table.column_names[table.column_names.index("typical_mean") + 1 :]))
        return table.take(np.argsort(-np.abs(z.to_numpy()), kind="stable")[: self.listed])

    def finish(self, pieces: Iterator[_Found]) -> Checked:
        tables, extreme, held = [], [], []
        for found in pieces:
            extreme.append(found.outliers)
            if found.table is not None:
                tables.append(found.table)
                continue
            held.append(found)
            parts = [piece.evidence for piece in held if piece.evidence]
            evidence = [functools.reduce(_combined, family) for family in zip(*parts, strict=True)]
            held = [found._replace(totals=merge(piece.totals for piece in held), evidence=evidence)]
            if not found.unfinished:
                totals = held.pop().totals
                with np.errstate(all="ignore"):
                    tables.append(
                        self._table(totals, self._judge(totals, evidence, exact=self.exact), exact=self.exact)
                    )
        return Checked(pa.concat_tables(tables), self._most_extreme(extreme))


def _target(*, exact: bool) -> str:
    return "sequential" if exact else "conditional"


def _is_of_clusters(check: str) -> bool:
    return check.startswith("cluster_")


def _combined(a: Evidence, b: Evidence) -> Evidence:
    (first,), (second,) = a.draws, b.draws
    trend.align(a.design, first, b.design, second)
    design = add(a.design, b.design)
    if max(collections.Counter(key[1] for key in design if key[0] == "count").values(), default=0) > MAX_LEVELS:
        raise stream.CannotCut  # the whole group is then refused, as a smaller one would be
    return Evidence(design, [add(first, second)])
