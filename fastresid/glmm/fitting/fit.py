"""Fits a model by maximum likelihood, to one set of records or to many side by side."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa

from fastresid.engine import stream
from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.binding.job import Job
from fastresid.engine.device.runtime import Runtime
from fastresid.engine.likelihood.maximum import Fitted, Part, Task, maximise
from fastresid.engine.likelihood.sample import Sample
from fastresid.engine.likelihood.space import Space
from fastresid.errors import FailedGroupsWarning, FastresidError, FastresidWarning, names
from fastresid.glmm.fitting import templates
from fastresid.glmm.fitting.methods import chosen_method, is_linear, refuse_crowded, takes_quadrature
from fastresid.glmm.requests import refuse_clashes
from fastresid.glmm.totals import Totals, failed_groups, long_table, merge
from fastresid.io.exports import find_export
from fastresid.io.sources import open_source
from fastresid.io.values.labels import describe
from fastresid.model.files import ModelLike, resolve_inputs
from fastresid.model.fit import Fit
from fastresid.model.glmm import GLMM
from fastresid.settings import Settings

MAX_PARAMETERS = 500
_LOT = 1 << 17  # records that are fitted side by side, in one thread
_ENTRIES = 1 << 20  # of their groups' information matrices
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
    totals, fitted = _run(Task(job, space, start, laplace, bool(reml)))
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


class _Piece(NamedTuple):
    """Of one batch. A group that spans several is fitted later."""

    totals: Totals
    fitted: Fitted
    spans: bool


def _joined(parts: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)


def _fit_batch(task: Task, batch: Batch) -> _Piece:
    totals, fitted = Totals.of(batch, {}, {}), Fitted.none(batch.status, task.space.size)
    if not batch.n:
        return _Piece(totals, fitted, batch.partial)
    sample = Sample.of(batch)
    refuse_crowded(batch, sample)
    if batch.partial:
        return _Piece(totals, fitted, spans=True)

    def fit_lot(own: Sample) -> Fitted:
        part = Part(dataclasses.replace(own, index=np.arange(len(own.index))))
        return maximise(task, lambda function: function(part), batch.status[own.index])

    lots = sample.lots(_LOT, max(_ENTRIES // task.space.size**2, 1))
    for rows, found in task.job.runtime.map(lambda lot: ((own := lot()).index, fit_lot(own)), lots):
        for whole, part in zip(fitted, found, strict=True):
            whole[rows] = part
    return _Piece(totals, fitted, spans=False)


def _streamed(job: Job, rows: dict[str, int], function: Callable[[Part], Any]) -> Any:
    """The sum of `function` over the batches of the groups that span several. Each call reads the records again."""

    def work(batch: Batch) -> Any:
        if batch.partial and batch.n:
            return function(Part(dataclasses.replace(Sample.of(batch), index=np.array([rows[batch.name(0)]]))))
        return None

    def add(total: Any, part: Any) -> Any:
        return total if part is None else part if total is None else jax.tree.map(np.add, total, part)

    return stream.run(job, work, lambda parts: functools.reduce(add, parts))


@np.errstate(all="ignore")  # a step that overflows is refused
def _run(task: Task) -> tuple[Totals, Fitted]:
    pieces = stream.run(task.job, functools.partial(_fit_batch, task), list)
    totals = merge(piece.totals for piece in pieces)
    spanning = [describe(piece.totals.labels, 0) if piece.spans else None for piece in pieces]
    firsts = [k for k, name in enumerate(spanning) if name is None or not k or name != spanning[k - 1]]
    fitted = _joined(pieces[k].fitted for k in firsts)
    fitted.status[:] = np.where(totals.status("group") == OK, fitted.status, totals.status("group"))
    starts = np.cumsum([0, *(len(pieces[k].fitted.status) for k in firsts)])
    large = {spanning[k]: start for k, start in zip(firsts, starts, strict=False) if spanning[k] is not None}
    if large and (fitted.status[places := list(large.values())] == OK).any():
        summed = functools.partial(_streamed, task.job, {str(name): k for k, name in enumerate(large)})
        for whole, part in zip(fitted, maximise(task, summed, fitted.status[places]), strict=True):
            whole[places] = part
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
