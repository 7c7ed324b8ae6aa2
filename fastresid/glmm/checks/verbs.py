"""`check` and `outliers`."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastresid.engine.binding.job import Job
from fastresid.errors import FailedGroupsWarning
from fastresid.glmm.checks.check import DEFAULT_DRAWS, Checker
from fastresid.glmm.totals import failed_groups
from fastresid.io.write import check_output, refuse_replacing
from fastresid.model.files import ModelLike
from fastresid.settings import Settings


def check(
    records: Any,
    model: ModelLike | None = None,
    *,
    by: str | Sequence[str] | None = None,
    estimates: Any = None,
    covariates: str | Sequence[str] | None = None,
    draws: int = DEFAULT_DRAWS,
    known: bool = False,
    only: str | Sequence[str] | None = None,
    report: str | os.PathLike[str] | None = None,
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
    report: a file for a self-contained page, with the table and its figures.

    The other arguments are those of `residuals`. `status` is "ok", starts with "skipped", or says why a group failed.
    """
    job = Job.open(records, model, Settings(device, threads, encoding), by=by, estimates=estimates, seed=seed)
    checker = Checker(job, covariates, draws=draws, known=known, only=only)
    if report is None:
        return checker.run().table
    from fastresid.glmm.checks.figures import write_check_report

    check_output(Path(report), table=False)
    refuse_replacing(Path(report), getattr(job.source, "paths", ()))
    write_check_report(Path(report), checker, checked := checker.run())
    return checked.table


def outliers(
    records: Any, model: ModelLike | None = None, *, covariates: str | Sequence[str] | None = None, **options: Any
) -> pa.Table:
    """The records that `check` counts as outliers, most extreme first: one in a thousand is expected by chance.

    `options` are by, estimates, seed, device, threads and encoding. Groups that failed are named in a warning.
    """
    job = Job.from_keywords(records, model, options)
    table, listed = Checker(job, covariates, draws=0, only="outliers", listed=None).run()
    if reasons := failed_groups(table, job.by):
        warnings.warn(FailedGroupsWarning.of(reasons), stacklevel=2)
    return listed
