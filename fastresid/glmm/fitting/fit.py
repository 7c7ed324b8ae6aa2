"""Fits a model by maximum likelihood, to one set of records or to many side by side."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa

from fastresid.engine import stream
from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.binding.job import Job
from fastresid.engine.device.runtime import Runtime
from fastresid.engine.likelihood.maximum import Fitted, Task, maximise
from fastresid.engine.likelihood.sample import Sample
from fastresid.engine.likelihood.space import Space
from fastresid.errors import FailedGroupsWarning, FastresidError, FastresidWarning, names
from fastresid.glmm.fitting import templates
from fastresid.glmm.fitting.groups import LargeGroups, Parts, in_lots, summed
from fastresid.glmm.fitting.methods import chosen_method, is_linear, refuse_crowded, takes_quadrature
from fastresid.glmm.requests import refuse_clashes
from fastresid.glmm.totals import Totals, failed_groups, long_table, merge
from fastresid.io.exports import find_export
from fastresid.io.sources import open_source
from fastresid.model.files import ModelLike, resolve_inputs
from fastresid.model.fit import Fit
from fastresid.model.glmm import GLMM
from fastresid.settings import Settings

MAX_PARAMETERS = 500
_COLUMNS = ["parameter", "estimate", "std_error", "n_records", "n_missing", "loglik", "n_parameters", "aic"]
_COLUMNS += ["method", "reml", "singular", "status", "converged"]


def fit(
    records: Any,
    model: ModelLike | None = None,
    family: str | None = None,
    *,
    link: str | None = None,
    trials: str | None = None,
    weights: str | None = None,
    order: str | None = None,
    zero_inflation: bool = False,
    by: str | Sequence[str] | None = None,
    method: str = "auto",
    reml: bool = False,
    device: Any = None,
    threads: int | None = None,
    encoding: str | None = None,
) -> Fit:
    """Maximum-likelihood estimates with their standard errors, as a `Fit` that every other verb takes.

    model: a formula such as "y ~ x + arm + (1 | g)"; or a model, whose numbers are the start.
    family, link, trials, weights, order: with a formula, as in a model. zero_inflation: whether to estimate one.
    by: columns that divide the records into groups, each of which is fitted on its own.
    method: `auto` is exact for linear Gaussian models, quadrature for one factor of up to three terms, else laplace.
    reml: restricted maximum likelihood, for linear Gaussian models.

    A group that cannot be fitted is named in a warning, with the reason in its `status`. Without `by` it is an error.
    """
    keys: dict[str, Any] = {"family": family, "link": link, "trials": trials, "weights": weights, "order": order}
    keys = {key: value for key, value in (keys | {"zero_inflation": zero_inflation}).items() if value}
    records = records.read_all() if isinstance(records, pa.RecordBatchReader) else records  # it is read again later
    if isinstance(model, str) and "~" in model and not model.lower().endswith((".toml", ".json")):
        if isinstance(records, Fit) or find_export(records):
            records, _, by, _ = resolve_inputs(records, None, by, None, encoding)
        source, start = open_source(records, encoding=encoding, as_records=True), None
        given = templates.from_formula(model, source, names(by), keys)
    else:
        records, given, by, _ = resolve_inputs(records, model, by, None, encoding)
        for key in keys:
            raise FastresidError(f"`{key}` goes with a formula. A model has its own: change that, or leave this out.")
        source = open_source(records, encoding=encoding, as_records=True)
        start = given = templates.with_design(given, source)
    runtime = Runtime(Settings(device, threads, encoding))
    job = Job(source, templates.template(given, source), names(by), None, runtime, design=True)
    name, space = chosen_method(job.model, method), Space(job)
    _refuse_unfittable(job, space, reml=reml)
    laplace = reml or name == "laplace" or not takes_quadrature(job.model)
    count = _count_parameters(space, start)
    vector = None if start is None else space.unreported(templates.numbers_of(start, space)[None])
    totals, fitted = _run(Task(job, space, vector, laplace, bool(reml)))
    return _result(records, job, space, totals, fitted, _Method(name, bool(reml), count))


def _refuse_unfittable(job: Job, space: Space, *, reml: bool) -> None:
    refuse_clashes(job.by, _COLUMNS)
    if reml and not is_linear(job.model):
        raise FastresidError("REML is for Gaussian models with the identity link. Leave out reml.")
    if not space.size:
        raise FastresidError("The model has no parameter to estimate. `loglik` gives its likelihood.")
    if space.size > MAX_PARAMETERS:
        raise FastresidError(
            f"The model has {space.size:,} parameters, and a fit allows {MAX_PARAMETERS}. Make a factor with many "
            "levels a random effect, or drop the correlations of a long one."
        )


def _count_parameters(space: Space, start: GLMM | None) -> int:
    """With any that an exported fit spent on columns that now stay as they are, such as smooths."""
    stated = start.n_parameters if start and isinstance(start.n_parameters, float) else 0
    if 0 < stated < space.size:
        warnings.warn(
            f"The model was fitted with {stated:g} parameters, and is now fitted with {space.size}: every "
            "coefficient, sd and correlation is free. A structure such as ar1 is not kept.",
            FastresidWarning,
            stacklevel=3,
        )
    return max(space.size, int(stated))


class _Method(NamedTuple):
    name: str
    reml: bool
    parameters: int


def _fitted(task: Task, parts: Parts, status: np.ndarray) -> Fitted:
    return maximise(task, summed(parts), status)


def _fit_batch(task: Task, batch: Batch) -> tuple[Totals, Fitted | None]:
    totals, fitted = Totals.of(batch, {}, {}), Fitted.none(batch.status, task.space.size)
    if batch.n:
        refuse_crowded(batch, sample := Sample.of(batch))
        lots = [] if batch.partial else in_lots(batch, sample, task.space, functools.partial(_fitted, task))
        for rows, found in lots:
            for whole, part in zip(fitted, found, strict=True):
                whole[rows] = part
    return totals, None if batch.partial else fitted


@np.errstate(all="ignore")  # a step that overflows is refused
def _run(task: Task) -> tuple[Totals, Fitted]:
    pieces = stream.run(task.job, functools.partial(_fit_batch, task), list)
    totals, results = merge(own for own, _ in pieces), [fitted for _, fitted in pieces if fitted is not None]
    large = LargeGroups(task.job, [(own, fitted is None) for own, fitted in pieces])
    if large.totals is not None:
        status = large.totals.status("group")
        results.append(_fitted(task, large.parts, status) if OK in status else Fitted.none(status, task.space.size))
    fitted = jax.tree.map(lambda *x: np.concatenate(x)[large.order], *results)
    fitted.status[:] = np.where(totals.status("group") == OK, fitted.status, totals.status("group"))
    return totals, fitted


def _result(records: Any, job: Job, space: Space, totals: Totals, fitted: Fitted, how: _Method) -> Fit:
    labels, ok = totals.labels, fitted.status == OK
    if not job.by and not ok[0]:
        raise FastresidError(f"The model cannot be fitted ({fitted.status[0]}).")
    counts = {key: totals.sums[key] for key in ("n_records", "n_missing")}
    sizes = {"loglik": fitted.loglik, "n_parameters": how.parameters * 1.0, "aic": 2 * (how.parameters - fitted.loglik)}
    summary = long_table(labels, [counts | sizes | {"method": how.name}])
    summary = summary.append_column("reml", pa.array(np.full(len(ok), how.reml)))
    summary = summary.append_column("singular", pa.array(fitted.singular, mask=~ok))
    summary = summary.append_column("status", pa.array(fitted.status, pa.string()))
    rows = zip(templates.parameter_names(job.model, space), fitted.estimates.T, fitted.std_errors.T, strict=True)
    parameters = long_table(labels, [{"parameter": name, "estimate": x, "std_error": se} for name, x, se in rows])
    numbers = np.nan_to_num(fitted.estimates)  # a term that does not vary has no correlation, so any will do
    model = job.model.replace(n_parameters=how.parameters) if how.parameters > space.size else job.model
    if not job.by:
        return Fit(records, templates.filled(model, space, numbers[0].tolist()), [], None, parameters, summary)
    columns = templates.estimate_columns(job.model, space, [*job.source.names, *_COLUMNS])
    estimates = {name: labels[name] for name in job.by} | {"converged": ok, "n_records": summary["n_records"]}
    estimates |= {name: pa.array(x, mask=~ok) for name, x in zip(columns, numbers.T, strict=True)}
    if reasons := failed_groups(summary, job.by):
        warnings.warn(FailedGroupsWarning.of(reasons), stacklevel=3)
    return Fit(records, templates.filled(model, space, columns), job.by, pa.table(estimates), parameters, summary)
