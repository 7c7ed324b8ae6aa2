"""The commands that take records and a model."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fastresid.cli import options as o
from fastresid.cli.terminal import MAX_ROWS, deliver, print_table
from fastresid.errors import FailedGroupsWarning
from fastresid.settings import Settings

if TYPE_CHECKING:
    import pyarrow as pa

Keep = Annotated[list[str] | None, Option(metavar="COLUMN", help="Further columns to copy to the result.")]
_TARGETS = "conditional, typical, marginal, loo or sequential."
SummaryTargets = Annotated[list[str] | None, Option(metavar="T", help=_TARGETS + "  [default: conditional,marginal]")]
DfRule = Annotated[
    str | None, Option(metavar="RULE", help="records (n), fixed (n - p) or parameters (as lme4; default).")
]
RATIO_NOTE = (
    "dispersion is pearson_chi2 / df. It describes and does not test: the conditional ratio falls below 1 in correct "
    "models. `fastresid check` has the tests."
)


def _emit(output: Path | None, tables: Iterator["pa.Table"]) -> None:
    """Write the pieces of a record-level result, or print its head."""
    import pyarrow as pa

    from fastresid.io.write import write_tables

    if output is not None:
        return write_tables(output, tables)
    head, total = [], 0
    for table in tables:
        head += [table.slice(0, MAX_ROWS)] if total < MAX_ROWS else []
        total += len(table)
    print_table(pa.concat_tables(head), total)


def warn_of_status(table: "pa.Table", by: list[str] | None) -> None:
    from fastresid.glmm.totals import failed_groups

    if reasons := failed_groups(table, list(dict.fromkeys(by or []))):
        warnings.warn(FailedGroupsWarning.of(reasons), stacklevel=1)


def target_notes(table: "pa.Table") -> list[str]:
    from fastresid.glmm.requests import TARGETS

    return [f"{target}: {TARGETS[target]}." for target in table["target"].unique().to_pylist()]


def residuals(
    records: o.Records,
    target: Annotated[list[str], Option(metavar="T", help=_TARGETS)],
    model: o.Model = None,
    kind: Annotated[
        list[str] | None,
        Option(
            metavar="K",
            help="mean, variance, response, pearson, deviance, quantile or log_density.  "
            "[default: mean,response,pearson]",
        ),
    ] = None,
    keep: Keep = None,
    by: o.By = None,
    estimates: o.Estimates = None,
    output: o.Output = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    threads: o.Threads = None,
    encoding: o.Encoding = None,
) -> None:
    """Means, variances and residuals of each record."""
    settings = o.own_process(Settings(device, threads, encoding))
    o.check_outputs([*o.fit_inputs(records, model, output), *(estimates or [])], output)
    from fastresid.engine.binding.job import Job
    from fastresid.glmm.residuals import DEFAULT_KINDS, stream_residuals

    job = Job.open(records, model, settings, by=o.listed(by), estimates=estimates, seed=seed)
    kinds = o.listed(kind) or DEFAULT_KINDS
    stream_residuals(job, o.listed(target) or [], kinds, o.listed(keep), lambda tables: _emit(output, tables))


def summarize(
    records: o.Records,
    model: o.Model = None,
    target: SummaryTargets = None,
    df_rule: DfRule = None,
    per_cluster: Annotated[bool, Option("--per-cluster", help="One row for each cluster, with its modes.")] = False,
    by: o.By = None,
    estimates: o.Estimates = None,
    output: o.Output = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    threads: o.Threads = None,
    encoding: o.Encoding = None,
) -> None:
    """Pearson statistic, dispersion ratio, deviance and RMSE."""
    settings = o.own_process(Settings(device, threads, encoding))
    o.check_outputs([*o.fit_inputs(records, model, output), *(estimates or [])], output)
    import pyarrow.compute as pc

    from fastresid.glmm.summarize import summarize
    from fastresid.glmm.totals import NO_RECORDS
    from fastresid.io.values.partition import Partition
    from fastresid.model.files import resolve_inputs

    fit = resolve_inputs(records, model, o.listed(by), estimates, encoding)
    shared: dict[str, Any] = fit._asdict() | settings._asdict()
    table = summarize(target=o.listed(target), df_rule=df_rule, per_cluster=per_cluster, seed=seed, **shared)
    deliver(table, output, [*target_notes(table), RATIO_NOTE])
    if per_cluster:  # a cluster with no usable record is a failure only if its whole group has none
        groups = Partition.of([table[name] for name in fit.by], len(table))
        empty = pc.equal(table["status"], NO_RECORDS).to_numpy()
        table = table.filter(~empty | (groups.spread(groups.sum(~empty)) == 0))
    warn_of_status(table, fit.by)


def simulate(
    records: o.Records,
    model: o.Model = None,
    draws: Annotated[int, Option(metavar="N", help="How many times to simulate each record.")] = 100,
    clusters: Annotated[str, Option(metavar="new|same", help="Draw random effects afresh, or keep the modes.")] = "new",
    keep: Keep = None,
    by: o.By = None,
    estimates: o.Estimates = None,
    output: o.Output = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    threads: o.Threads = None,
    encoding: o.Encoding = None,
) -> None:
    """Outcomes simulated from the model."""
    settings = o.own_process(Settings(device, threads, encoding))
    o.check_outputs([*o.fit_inputs(records, model, output), *(estimates or [])], output)
    from fastresid.engine.binding.job import Job
    from fastresid.glmm.simulate import stream_draws

    job = Job.open(records, model, settings, by=o.listed(by), estimates=estimates, seed=seed)
    stream_draws(job, draws, clusters, o.listed(keep), lambda tables: _emit(output, tables))


def check(
    records: o.Records,
    model: o.Model = None,
    covariate: o.Covariate = None,
    coordinates: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Columns that place the records, to test for spatial correlation."),
    ] = None,
    draws: Annotated[
        int | None, Option(metavar="N", help="Simulations behind the p-values.  [default: as many as they need]")
    ] = None,
    known: o.Known = False,
    only: Annotated[list[str] | None, Option(metavar="CHECK", help="Run just these checks.")] = None,
    by: o.By = None,
    estimates: o.Estimates = None,
    output: o.Output = None,
    report: o.Report = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    threads: o.Threads = None,
    encoding: o.Encoding = None,
) -> None:
    """Calibrated checks with ranked leads: dispersion, zeros, trend, random effects and more."""
    settings = o.own_process(Settings(device, threads, encoding))
    o.check_outputs([*o.fit_inputs(records, model, output), *(estimates or [])], output, report)
    from fastresid.engine.binding.job import Job
    from fastresid.glmm.checks.check import Checker
    from fastresid.glmm.checks.reading import CAUTIONS, basis, findings, outlier_note, untested
    from fastresid.glmm.totals import failed_groups
    from fastresid.io.write import write_both

    job = Job.open(records, model, settings, by=o.listed(by), estimates=estimates, seed=seed)
    checker = Checker(
        job, o.listed(covariate), draws=draws, known=known, only=o.listed(only), coordinates=o.listed(coordinates)
    )
    if report is None:
        (table, outliers, *_), page = checker.run(), None
    else:
        from fastresid.glmm.checks.plots.page import checked_with_page

        (table, outliers, *_), page = checked_with_page(checker)
    write_both(output, table, report, page)
    if output is None:
        notes = [*findings(table, job.model), "", basis(job.model, known=checker.known), *CAUTIONS]
        deliver(table, output, [*notes, "", outlier_note(table, len(outliers))])
        if len(outliers):
            print_table(outliers)
    if reasons := untested(table, job.by) | failed_groups(table, job.by):
        warnings.warn(FailedGroupsWarning.of(reasons), stacklevel=1)


COMMANDS = (residuals, summarize, check, simulate)
