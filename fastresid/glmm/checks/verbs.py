"""`check` and `outliers`."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastresid.engine.binding.job import Job
from fastresid.errors import FailedGroupsWarning
from fastresid.glmm.checks.check import Checker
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
    coordinates: str | Sequence[str] | None = None,
    draws: int | None = None,
    known: bool = False,
    only: str | Sequence[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    seed: int = 0,
    device: Any = None,
    threads: int | None = None,
    encoding: str | None = None,
) -> pa.Table:
    """A row for each group and check, with its p-value, its `effect`, and its rank as a `lead` if it is flagged.

    covariates: columns to test for a trend, a change in variance, and a missing random slope.
    coordinates: columns that place the records on a line, on a map or in space, to test for spatial correlation.
    draws: a fixed number of simulations. By default there are as many as keep each p-value the same across seeds.
    known: test the parameters as given. Otherwise the model is judged at its maximum-likelihood fit.
    only: the checks to run, by default all. A name such as `trend` also selects `trend:x`.
    report: a file for a self-contained page, with the table and its figures.

    The other arguments are those of `residuals`. `status` is "ok", starts with "skipped", or says why a group failed.
    """
    job = Job.open(records, model, Settings(device, threads, encoding), by=by, estimates=estimates, seed=seed)
    checker = Checker(job, covariates, draws=draws, known=known, only=only, coordinates=coordinates)
    if report is None:
        return checker.run().table
    from fastresid.glmm.checks.plots.page import checked_with_page

    check_output(Path(report), table=False)
    refuse_replacing(Path(report), getattr(job.source, "paths", ()))
    checked, write = checked_with_page(checker)
    write(Path(report))
    return checked.table


def outliers(
    records: Any,
    model: ModelLike | None = None,
    *,
    covariates: str | Sequence[str] | None = None,
    known: bool = False,
    **options: Any,
) -> pa.Table:
    """The records that `check` counts as outliers, most extreme first: one in a thousand is expected by chance.

    `options` are by, estimates, seed, device, threads and encoding. Groups that failed are named in a warning.
    """
    job = Job.from_keywords(records, model, options)
    table, listed, *_ = Checker(job, covariates, draws=0, known=known, only="outliers", listed=None).run()
    if reasons := failed_groups(table, job.by):
        warnings.warn(FailedGroupsWarning.of(reasons), stacklevel=2)
    return listed
