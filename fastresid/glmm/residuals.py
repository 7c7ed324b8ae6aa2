"""Record-level means, variances and residuals."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.engine import stream
from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.binding.job import Job
from fastresid.engine.targets import evaluate, is_direct, refuse_alone
from fastresid.errors import FailedGroupsWarning, FastresidError, names
from fastresid.glmm.requests import TARGETS, check_kinds, check_targets, column_name, refuse_clashes
from fastresid.glmm.totals import NO_RECORDS
from fastresid.glmm.unobserved import MOMENTS, Extended, without_outcome
from fastresid.memory import counting
from fastresid.model.files import ModelLike
from fastresid.settings import Settings

R = TypeVar("R")
DEFAULT_KINDS = ("mean", "response", "pearson")


def residuals(
    records: Any,
    model: ModelLike | None = None,
    target: str | Sequence[str] | None = None,
    kind: str | Sequence[str] = DEFAULT_KINDS,
    *,
    by: str | Sequence[str] | None = None,
    estimates: Any = None,
    keep: str | Sequence[str] | None = None,
    seed: int = 0,
    device: Any = None,
    threads: int | None = None,
    encoding: str | None = None,
) -> pa.Table:
    """Means, variances and residuals of each record, in input order.

    records: a file, folder or glob, a dict of arrays, or anything with the Arrow stream interface.
        Without `model`, a folder that the R exporter wrote, which also gives a task's `by` and `estimates`.
    target: conditional, typical, marginal, loo or sequential; one or several.
    kind: mean, variance, response, pearson, deviance, quantile or log_density; one or several.
    by: columns that divide the records into separately fitted groups, such as replicates.
    estimates: a table with a row for each group, holding the parameters that the model names.
    keep: further columns to copy to the result.
    seed: of the numbers that randomise quantile residuals, and order a cluster's records where `order` does not.

    Results are null where a needed value is missing or the group failed. Failed groups are named in a warning.
    If the kinds are only mean and variance, records with no outcome are predicted too; see docs/targets.md.
    """
    refuse_target_as_model(model)
    job = Job.open(records, model, Settings(device, threads, encoding), by=by, estimates=estimates, seed=seed)
    return stream_residuals(job, target, kind, keep, pa.concat_tables)


def refuse_target_as_model(model: object) -> None:
    """A fit that is one argument leaves the second place to the model."""
    first = model[0] if isinstance(model, list | tuple) and model else model
    if isinstance(first, str) and first in TARGETS and not os.path.isfile(first):
        raise FastresidError(f"The second argument is the model. Write target={model!r}.")


def copied_columns(job: Job) -> list[str]:
    model = job.model
    outcome = model.outcome if job.observed else None
    return names(filter(None, [*job.by, *model.cluster_columns, outcome, model.trials, *job.keep]))


def stream_residuals(
    job: Job,
    target: str | Sequence[str] | None,
    kind: str | Sequence[str],
    keep: str | Sequence[str] | None,
    finish: Callable[[Iterator[pa.Table]], R],
) -> R:
    """`finish` of the pieces of the result."""
    targets = check_targets(job.model, target)
    kinds = check_kinds(job.model, targets, kind)
    job = job if "conditional" in targets else job.without_modes()
    tails = "quantile" in kinds
    direct = (
        not tails
        and "log_density" not in kinds
        and all(is_direct(job.model, name, k) for name in targets for k in kinds)
    )
    job = dataclasses.replace(job, keep=names(keep), ordered="sequential" in targets, tails=tails, direct=direct)
    job = dataclasses.replace(job, variances=not {"variance", "pearson"}.isdisjoint(kinds))
    job = job if job.source.has(job.model.outcome) else without_outcome(job, targets, kinds)
    predicting = set(kinds) <= set(MOMENTS)
    refuse_clashes(copied_columns(job), ["row", *(column_name(t, k) for t in targets for k in kinds)])

    def work(batch: Batch) -> tuple[pa.Table, dict[str, str]]:
        results: dict[str, np.ndarray] = {}
        extended = Extended(batch) if predicting and (batch.n_missing.any() or not job.observed) else None
        found = extended.evaluate(targets, kinds) if extended else evaluate(batch, targets, kinds)
        batch = extended.batch if extended else batch
        for name in targets:
            values, invalid = found[name]
            refuse_alone(batch, name, invalid)
            batch.fail(invalid)
            results |= {column_name(name, k): values[k] for k in kinds}
        columns = result_columns(batch, results)
        if extended:
            columns = {name: pc.if_else(pc.is_nan(values), None, values) for name, values in columns.items()}
        return record_table(batch, columns), failures(batch)

    return stream.run(job, work, lambda pieces: finish(warn_of_failures(pieces)))


def result_columns(batch: Batch, results: dict[str, np.ndarray]) -> dict[str, pa.Array]:
    """Results over the batch's rows: null where a record was not used or its group failed. Leading axes are stacked."""
    n, present = len(batch.table), None
    if batch.rows is not None or (batch.status != OK).any():
        present = np.zeros(n, bool)
        present[slice(None) if batch.rows is None else batch.rows] = batch.groups.spread(batch.status[batch.live] == OK)

    def column(values: np.ndarray) -> pa.Array:
        if batch.rows is not None:
            values, used = np.zeros((*values.shape[:-1], n)), values
            values[..., batch.rows] = used
        valid = (
            None if present is None else pa.py_buffer(np.packbits(np.resize(present, values.size), bitorder="little"))
        )
        return pa.Array.from_buffers(pa.float64(), values.size, [valid, pa.py_buffer(np.ascontiguousarray(values))])

    return {name: column(values) for name, values in results.items()}


def record_table(batch: Batch, results: dict[str, pa.Array]) -> pa.Table:
    columns = {"row": counting(batch.start, len(batch.table))}
    columns |= {name: batch.table[name] for name in copied_columns(batch.job)}
    return pa.table(columns | results)


def failures(batch: Batch) -> dict[str, str]:
    """By group. A batch with part of a group reports it even if all is well, since another part may have no records."""
    empty = batch.n_missing == batch.all_groups.sizes
    (reported,) = ((batch.status != OK) | empty | batch.partial).nonzero()
    statuses = {group: batch.status[group] for group in reported.tolist()}
    return {batch.name(k): NO_RECORDS if status == OK and empty[k] else status for k, status in statuses.items()}


def warn_of_failures(pieces: Iterator[tuple[pa.Table, dict[str, str]]]) -> Iterator[pa.Table]:
    statuses: dict[str, str] = {}
    for table, reasons in pieces:
        statuses |= {group: reason for group, reason in reasons.items() if statuses.get(group) != OK}
        yield table
    failed = {group: reason for group, reason in statuses.items() if reason != OK}
    if failed:
        warnings.warn(FailedGroupsWarning.of(failed), stacklevel=2)
