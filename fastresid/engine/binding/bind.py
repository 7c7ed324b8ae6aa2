"""Binds a table of records to a model: checks its values, and sets aside the rows that cannot be used."""

from typing import Any

import numpy as np
import pyarrow as pa

from fastresid.engine.binding.batch import OK, Batch, Grouping, Unsound
from fastresid.engine.binding.cells import Cells
from fastresid.engine.binding.covariates import read_covariate
from fastresid.engine.binding.design import Design
from fastresid.engine.binding.job import Job
from fastresid.engine.binding.parameters import Parameters
from fastresid.engine.binding.times import read_times
from fastresid.engine.device.runtime import per_record
from fastresid.errors import FastresidError
from fastresid.io.values.columns import is_number
from fastresid.io.values.labels import clean_labels, stray_labels
from fastresid.io.values.partition import Partition
from fastresid.kernels.families.base import Data
from fastresid.kernels.families.domains import COUNT, FINITE, NOT_NEGATIVE
from fastresid.kernels.numerics.matrices import is_long
from fastresid.model.terms import term_name


def _outcomes(job: Job, cells: Cells, parameters: Parameters) -> Data:
    model, family = job.model, job.family
    y = cells.for_kernels(model.outcome, f"a {family} outcome", model.support) if job.observed else np.zeros(cells.n)
    trials = cells.for_kernels(model.trials, "a number of trials", COUNT) if model.trials else None
    weights = cells.for_kernels(model.weights, "a weight", NOT_NEGATIVE) if model.weights else None
    if model.trials and trials is not None and not cells.trusting:
        cells.forbid(y > trials, model.outcome, f"successes cannot exceed the trials in {model.trials!r}")
        if job.tails:
            cells.forbid(
                trials > family.max_trials, model.trials, f"{family} quantiles allow {family.max_trials:,} trials"
            )
        if not trials.all():  # 0 of 0 is no proportion
            cells.leave_out((trials == 0) & (y == 0))
    if weights is not None and not cells.trusting and not weights.all():
        cells.leave_out(weights == 0)
    values = model.distribution_parameters
    own = {key: parameters.per_record(values[key], key, domain) for key, domain in family.parameters.items()}
    for rule in model.rules(variance=job.variances):
        parameters.enforce(rule, own)
    return Data(y, own, trials, weights)


def _block_diagonal(roots: list[np.ndarray]) -> np.ndarray:
    if len(roots) == 1:
        return roots[0]
    ends = np.cumsum([root.shape[1] for root in roots])
    out = np.zeros((min(map(len, roots)) and max(map(len, roots)), ends[-1], ends[-1]))
    for root, end in zip(roots, ends, strict=True):
        out[:, end - root.shape[1] : end, end - root.shape[1] : end] = root
    return out


def _report(job: Job, cells: Cells, groups: Partition, status: np.ndarray, start: int) -> None:
    """Refuse the first value that is not allowed, or fail each group that has one."""
    faults, cells.faults = cells.faults, []
    for rows, words in faults:
        if cells.missing is not None:
            rows = rows & ~cells.missing
        if rows.any() and not job.lenient:
            row = int(rows.argmax())
            raise FastresidError(words(row, job.source.locate(start + row)))
        for group, row in groups.first_where(rows).items():
            if status[group] == OK:
                status[group] = "invalid records: " + words(row, job.source.locate(start + row))


def _reject_stray_labels(batch: Batch, factor: Grouping, name: str) -> None:
    def words(record: int) -> str:
        return (
            f"Column {name!r} has {factor.columns[name][record].as_py()!r} in {batch.locate(record)}, which looks like "
            "a missing or mistyped label. Empty the cell to leave the record out, or correct or rename the label."
        )

    if (stray := stray_labels(factor.labels[name], lambda: batch.job.source.distinct(name))).any():
        batch.reject(factor.clusters.spread(stray), words)


def bind(job: Job, table: pa.Table, start: int, *, trusting: bool = False) -> Batch:
    """If `trusting`, outcomes and predictors go unread, and whoever finds a fault in them raises Unsound."""
    batch = _bind(job, Cells(table, trusting=trusting), start)
    for factor in batch.factors:
        for field in factor.columns.schema:
            if not is_number(field.type):
                _reject_stray_labels(batch, factor, field.name)
    return batch


def _bind(job: Job, cells: Cells, start: int) -> Batch:
    model, table = job.model, cells.table
    by = {name: clean_labels(name, table[name]) for name in job.by}
    groups = Partition.of(list(by.values()), cells.n)
    labels = pa.table({name: column.take(groups.first) for name, column in by.items()})
    parameters, design = Parameters(job, cells, groups, labels), Design(model, cells)
    status = parameters.status
    for name in by:
        status[labels[name].is_null().to_numpy()] = f"missing label: these records have no {name!r}"

    data = _outcomes(job, cells, parameters)
    betas = {term: parameters.per_group(value, "a coefficient", FINITE) for term, value in model.coefficients}
    eta = design.fixed(groups, betas)
    x = [design.values(term, compact=True) for term in betas] if job.design else []
    sizes = {"n_fixed": model.n_fixed, "n_parameters": model.n_parameters}
    counts = {key: parameters.per_group(value, key, COUNT) for key, value in sizes.items() if value is not None}
    clusters = {name: cells.labels(name) for name in model.cluster_columns}
    arrays: list[Any] = []
    for blocks in model.factors:
        parsed = [term for block in blocks for term in block.parsed_terms]
        z = [design.values(term, compact=is_long(len(parsed))) for term in parsed]
        columns = [name for block in blocks for name in block.modes or [""] * len(block.terms)]
        arrays.append((z, [cells.numbers(name, "a mode", FINITE) if name else None for name in columns]))
    roots = [_block_diagonal([parameters.root(block) for block in blocks]) for blocks in model.factors]
    covariates = {name: read_covariate(cells, name, groups) for name in job.covariates}
    times = read_times(cells, model.order, groups) if job.ordered and model.order else None
    design.forbid_uncovered(groups)
    if betas and not np.isfinite(eta.sum()):
        overflow = ~np.isfinite(eta) & groups.spread(status == OK)
        cells.faults.append((overflow, lambda _, at: f"The fixed predictor overflows in {at}. Check its coefficients."))
    if cells.trusting and (cells.faults or cells.missing is not None or (status != OK).any()):
        raise Unsound  # which rows are to blame depends on the values that were not read
    _report(job, cells, groups, status, start)

    unused = cells.missing
    if (status != OK).any():
        unused = groups.spread(status != OK) | (False if unused is None else unused)
    rows, used, live = None, groups, np.arange(groups.count)
    if unused is not None and unused.any():
        rows = np.flatnonzero(~unused)
        data, eta, x, arrays, times = per_record(lambda values: values[rows], (data, eta, x, arrays, times))
        clusters = {name: column.take(rows) for name, column in clusters.items()}
        covariates = {name: covariate.take(rows) for name, covariate in covariates.items()}
        design.forget_levels_outside(rows)
        used, live = groups.only(rows)

    factors = []
    for blocks, root, (z, supplied) in zip(model.factors, roots, arrays, strict=True):
        own = pa.table({name: clusters[name] for name in blocks[0].columns})
        terms = [term_name(term) for block in blocks for term in block.parsed_terms]
        factors.append(
            Grouping(blocks[0].cluster, terms, own, Partition.of(own.columns, len(eta), used), z, root, supplied)
        )
    n_missing = np.zeros(groups.count) if cells.missing is None else groups.sum(cells.missing)
    counts = {key: np.broadcast_to(values, groups.count) for key, values in counts.items()}
    return Batch(
        job=job,
        table=table,
        start=start,
        all_groups=groups,
        labels=labels,
        status=status,
        n_missing=n_missing,
        counts=counts,
        levels=design.levels,
        rows=rows,
        groups=used,
        live=live,
        data=data,
        eta=eta,
        x=x,
        factors=factors,
        covariates=covariates,
        times=times,
        trusted=cells.trusting,
    )
