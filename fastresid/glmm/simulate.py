"""Outcomes simulated from a fitted model."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from fastresid.engine import stream
from fastresid.engine.binding.batch import Batch
from fastresid.engine.binding.job import Job
from fastresid.engine.execution import sampling
from fastresid.engine.execution.direct import invalid_groups, load_of
from fastresid.engine.execution.modes import conditional_modes
from fastresid.engine.targets import refuse_alone
from fastresid.errors import FailedGroupsWarning, FastresidError, choose, names
from fastresid.glmm.requests import refuse_clashes, require_distribution, require_population
from fastresid.glmm.residuals import failures, result_columns
from fastresid.model.files import ModelLike
from fastresid.resources import memory_limit, whole_number
from fastresid.settings import Settings

R = TypeVar("R")


def simulate(
    records: Any,
    model: ModelLike | None = None,
    draws: int = 100,
    clusters: str = "new",
    *,
    by: str | Sequence[str] | None = None,
    estimates: Any = None,
    keep: str | Sequence[str] | None = None,
    seed: int = 0,
    device: Any = None,
    threads: int | None = None,
    encoding: str | None = None,
) -> pa.Table:
    """The records once for each `draw`, with a simulated outcome in place of the observed one.

    clusters: "new" draws random effects afresh, and needs no observed outcome. "same" holds them at their modes.

    The other arguments are those of `residuals`. The result has the columns that the model reads, but for `modes`,
    so it can be diagnosed in turn, with `by="draw"`.
    """
    job = Job.open(records, model, Settings(device, threads, encoding), by=by, estimates=estimates, seed=seed)

    def gather(tables: Iterator[pa.Table]) -> pa.Table:
        first = next(tables)
        rows = len(first) // (first["draw"][-1].as_py() + 1) * draws
        if 24 * rows > memory_limit():
            raise FastresidError(f"{rows:,} rows do not fit in memory. `fastresid simulate -o` streams them to a file.")
        return pa.concat_tables([first, *tables])

    return stream_draws(job, draws, clusters, keep, gather)


@np.errstate(all="ignore")  # a group whose numbers overflow fails with a reason
def stream_draws(
    job: Job, draws: int, clusters: str, keep: str | Sequence[str] | None, finish: Callable[[Iterator[pa.Table]], R]
) -> R:
    """`finish` of the pieces of the result, a few draws each."""
    new = choose("choice of clusters", clusters, ("new", "same")) == "new"
    draws = whole_number("draws", draws, 1, sampling.MAX_DRAWS)
    require_distribution(job.model, "simulated outcomes")
    if new:
        require_population(job.model, "simulations of new clusters")
        job = job.without_modes()
    order = [job.model.order] if job.model.order else []
    job = dataclasses.replace(job, keep=names([*names(keep), *order]), observed=not new, cuts=stream.WHOLE)
    refuse_clashes([*job.columns(), job.model.outcome], ["draw", "row"])
    (batch,) = stream.run(job, lambda batch: batch, list)

    target = "marginal" if new else "conditional"
    modes = None if new or not batch.n else conditional_modes(batch, load_of(batch))
    invalid = invalid_groups(batch, target, modes) if batch.n else {}
    refuse_alone(batch, target, invalid)
    batch.fail(invalid)
    stream.warn_of_doubts(batch.doubts)
    if failed := failures(batch):
        warnings.warn(FailedGroupsWarning.of(failed), stacklevel=3)

    draw = sampling.NewClusters(batch, "simulating").outcomes if new and batch.n else None
    keys = batch.keys.records("simulating")

    def table(lot: range) -> pa.Table:
        y = np.empty((len(lot), 0))
        if draw:
            y = draw(lot)
        elif modes:
            eta = np.broadcast_to(modes.eta, (len(lot), batch.n))
            y = sampling.outcomes(sampling.to_draw(job, batch.distribution, eta, keys, lot), len(lot))
        return _long(batch, lot, y)

    return finish(job.runtime.stream(table, sampling.lots(draws, len(batch.table), job)))


def _long(batch: Batch, lot: range, y: np.ndarray) -> pa.Table:
    job, n = batch.job, len(batch.table)
    outcome = result_columns(batch, {"y": y})["y"]
    rows = np.tile(np.arange(n), len(lot))
    columns = {"draw": np.repeat(np.arange(lot.start, lot.stop), n), "row": rows}
    copied = batch.table if len(lot) == 1 else batch.table.take(rows)
    stale = {name for block in job.model.random for name in block.modes or ()} - set(job.keep)  # of the observed data
    return pa.table(
        columns
        | {name: copied[name] for name in copied.column_names if name not in stale}
        | {job.model.outcome: outcome}
    )
