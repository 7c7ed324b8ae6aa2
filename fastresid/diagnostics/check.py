"""Calibrated checks of a fitted model."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastresid.checks import clusters, references, resampling, trend
from fastresid.checks.evidence import Evidence, Verdict, add
from fastresid.checks.records import OUTLIER, RecordSums
from fastresid.diagnostics.requests import lacks_held_out, refuse_clashes, require_distribution, require_population
from fastresid.diagnostics.residuals import copied_columns
from fastresid.diagnostics.totals import SKIPPED, Totals, long_table, merge, other_parameters
from fastresid.engine import sampling, stream
from fastresid.engine.batch import OK, Batch
from fastresid.engine.job import Job
from fastresid.engine.ordering import sequence
from fastresid.engine.resources import whole_number
from fastresid.engine.runtime import per_record
from fastresid.engine.targets import evaluate
from fastresid.errors import choose, names
from fastresid.kernels.residuals import residuals
from fastresid.model.files import ModelLike

DEFAULT_DRAWS = 250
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
    only: the checks to run, by default all.

    The other arguments are those of `residuals`. `status` is "ok", starts with "skipped", or says why a group failed.
    """
    job = Job.open(records, model, by, estimates, device, threads, encoding, seed)
    return Checker(job.without_modes(), covariates, draws, known, only).run().table


def outliers(
    records: Any, model: ModelLike, *, covariates: str | Sequence[str] | None = None, **options: Any
) -> pa.Table:
    """The records that `check` counts as outliers, most extreme first: one in a thousand is expected by chance.

    `options` are by, estimates, seed, device, threads and encoding.
    """
    job = Job.open(records, model, **options)
    return Checker(job.without_modes(), covariates, 0, False, listed=None).run().outliers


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
        self.target = "sequential" if self.exact else "conditional"
        self.zeros = job.family.discrete and bool(model.trials or not job.family.has_trials)
        within = self.covariates * bool(model.random)
        own = ["dispersion", "uniformity", "zeros", "outliers", "trend", *(f"trend:{c}" for c in self.covariates)]
        own += [f"slope:{c}" for c in within] + ["serial"] * bool(model.order and model.random)
        self.targets = dict.fromkeys(own, self.target) | dict.fromkeys(
            itertools.chain(*clusters.check_names(job)), "marginal"
        )
        if chosen := [choose("check", name, self.targets) for name in names(only)]:
            self.targets = {name: target for name, target in self.targets.items() if name in chosen}
            self.zeros &= "zeros" in chosen

    def run(self) -> Checked:
        return stream.run(self.job, self.batch, self.finish)

    def batch(self, batch: Batch) -> _Found:
        status, z = np.full(len(batch.status), OK, object), np.empty(0)
        evidence: list[Evidence] = []
        if batch.n:
            with np.errstate(all="ignore"):  # a failed group's numbers are discarded
                evidence, z, invalid = self._evidence(batch)
            for group, reason in invalid.items():
                status[group] = SKIPPED * bool(batch.factors) + reason
        partial = bool(batch.before or batch.unfinished)
        with np.errstate(all="ignore"):
            evidence = [part.gathered() for part in evidence] if partial else evidence
            totals = Totals.of(batch, {}, {"check": status})
            verdicts = {} if partial else self._judge(totals, evidence)
        # A simulation may have failed a group meanwhile, which is no news where the target does not exist.
        batch.status[status != OK] = OK
        totals = Totals.of(batch, {}, {"check": status})
        usable = batch.groups.spread((totals.status("check") == OK)[batch.live])
        table = None if partial else self._table(totals, verdicts)
        return _Found(totals, evidence * partial, self._outliers(batch, z * usable), batch.unfinished, table)

    def _evidence(self, batch: Batch) -> tuple[list[Evidence], np.ndarray, dict[int, str]]:
        lots: Iterator[resampling.Residuals]
        if self.exact:
            values, invalid, order = evaluate(batch, "sequential", ["quantile"] + ["zero"] * self.zeros)
            z, zero = values["quantile"][None], values["zero"][None] if self.zeros else None
            first, lots = resampling.Residuals(batch.data.y[None], z, zero), iter(())
        else:
            invalid, order = evaluate(batch, "marginal", []).invalid, sequence(batch) if self.job.model.order else None
            if len(invalid) == batch.groups.count:
                return [], np.zeros(batch.n), invalid
            first = resampling.observed_residuals(batch, self.zeros)
            lots = resampling.simulated_residuals(batch, self.draws, self.zeros)
        sums = RecordSums(batch, self.covariates, order, "trend" in self.targets)
        evidence = [Evidence(sums.design, itertools.starmap(sums.sums, itertools.chain([first], lots)))]
        if self.draws and "marginal" in self.targets.values():
            evidence.append(clusters.evidence(batch, self.draws))
        return evidence, first.z[0], invalid

    def _judge(self, totals: Totals, evidence: list[Evidence]) -> dict[str, Verdict]:
        if not evidence or not (self.exact or self.draws):
            return {}
        job, family, design = self.job, self.job.family, evidence[0].design
        # Without n_fixed, an intercept is all that is sure.
        parameters = np.asarray(totals.constants.get("parameters", 1 + other_parameters(job.model))) * (not self.known)
        verdicts = (references.exact if self.exact else references.simulated)(evidence[0], parameters)
        binary = family.has_trials & (design["several trials",] == 0)
        verdicts["dispersion"].skip(binary, "the mean of a binary outcome fixes its variance")
        reason = f"{family.parameter} was fitted to these records; if it was not, declare the parameters known"
        verdicts["dispersion"].skip(bool(family.parameter) and not self.known, reason)
        verdicts["dispersion"].skip(design["n",] <= parameters, "no more records than parameters")
        if self.zeros:
            verdicts["zeros"].skip(binary, "the mean of a binary outcome fixes its zeros")
        return verdicts | (clusters.judge(job, evidence[1]) if len(evidence) > 1 else {})

    def _absent(self, name: str) -> str:
        """Why a check has no verdict."""
        if name == "zeros" and not self.zeros:
            return (
                "the mean of a binary outcome fixes its zeros"
                if self.job.family.discrete
                else "the outcome is continuous"
            )
        if not self.draws and (not self.exact or name.startswith("cluster_")):
            return "it needs simulation, and draws is 0"
        return "the covariate has no numbers"

    def _table(self, totals: Totals, verdicts: dict[str, Verdict]) -> pa.Table:
        blocks, group = [], totals.status("check")
        for name, target in self.targets.items():
            verdict = verdicts.get(name) or Verdict(np.nan, np.nan, None, np.nan).skip(True, self._absent(name))
            status = np.where(group == OK, verdict.status, group)
            numbers = {"statistic": verdict.statistic, "expected": verdict.expected, "p_value": verdict.p_value}
            values = {key: np.where(status == OK, x, np.nan) for key, x in numbers.items()}
            direction = np.where(status == OK, verdict.direction, np.array(None))
            blocks.append({"check": name, "target": target} | values | {"direction": direction, "status": status})
        return long_table(totals.labels, blocks)

    def _outliers(self, batch: Batch, z: np.ndarray) -> pa.Table:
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
            {"row": batch.start + rows} | columns | {"typical_mean": mean, f"{self.target}_quantile_resid": z[found]}
        )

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
                with np.errstate(all="ignore"):
                    tables.append(self._table(held[0].totals, self._judge(held.pop().totals, evidence)))
        listing = pa.concat_tables(extreme)
        order = np.argsort(-np.abs(listing.column(-1).to_numpy()), kind="stable")[: self.listed]
        return Checked(pa.concat_tables(tables), listing.take(order))


def _combined(a: Evidence, b: Evidence) -> Evidence:
    (first,), (second,) = a.draws, b.draws
    trend.align(a.design, first, b.design, second)
    return Evidence(add(a.design, b.design), [add(first, second)])
