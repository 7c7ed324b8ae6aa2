"""The results of one file of records."""

import dataclasses
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastresid.diagnostics.check import Checker
from fastresid.diagnostics.summarize import Summary
from fastresid.engine import stream
from fastresid.engine.batch import Batch
from fastresid.engine.design import Levels
from fastresid.engine.estimates import Estimates
from fastresid.engine.job import Job
from fastresid.engine.layout import bounds_of
from fastresid.engine.runtime import Runtime
from fastresid.errors import FastresidError
from fastresid.io.sources import FileSource
from fastresid.model.glmm import GLMM

_REPEAT = 20  # records
_SINGULAR = 1e-4  # the tolerance of lme4's isSingular


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that a part depends on, besides its file and its replicates' estimates."""

    model: GLMM
    by: list[str]
    target: list[str] | None
    df_rule: str | None
    covariates: list[str]
    draws: int
    known: bool
    seed: int
    encoding: str | None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"model": self.model.to_dict()}

    def verbs(self, path: Path, estimates: Estimates | None, runtime: Runtime) -> tuple[Summary, Checker]:
        source = FileSource([path], self.encoding)
        job = Job(source, self.model, self.by, estimates, runtime, self.seed, cuts=("groups", "nowhere"), lenient=True)
        checker = Checker(job, self.covariates, self.draws, self.known, listed=0)
        return Summary(checker.job, self.target, self.df_rule), checker


class Part(NamedTuple):
    """Each table has the same replicates, in order. Without tables, the file had none, or else an `error`."""

    summary: pa.Table | None
    checks: pa.Table | None
    levels: Levels
    stamp: list[int]  # of the file before it was read
    digest: str  # of its bytes
    error: str | None = None


def stamp_of(path: Path) -> list[int]:
    info = path.stat()
    return [info.st_size, info.st_mtime_ns, info.st_ctime_ns]


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _singular(batch: Batch) -> np.ndarray:
    """Whether some direction of each group's random effects has next to no variance."""
    scale, least = batch.data.scale, np.full(len(batch.status), np.inf)
    for factor in batch.factors:
        least = np.minimum(
            least, np.linalg.svd(np.nan_to_num(factor.root, posinf=0, neginf=0), compute_uv=False)[:, -1]
        )
    if batch.job.model.link == "identity" and batch.job.model.family == "gaussian":  # effects share the outcome's units
        return least < _SINGULAR * (batch.by_group(scale[batch.groups.first]) if scale.ndim else scale)
    return least < _SINGULAR


def _fail_repeats(batch: Batch) -> None:
    """A replicate whose opening records come again, to the last bit, was written twice to its file.

    To rule out chance the repeat must be long, vary in outcome, and hold some cluster more than once.
    """
    groups, clusters = batch.groups, batch.factors[0].clusters if batch.factors else None
    if clusters.grouped if clusters else not batch.n:
        return
    order = np.arange(batch.n) if groups.order is None else groups.order
    y, eta, codes = (x[order] for x in (batch.data.y, batch.eta, clusters.codes if clusters else groups.codes))
    part, bounds = np.repeat(np.arange(groups.count), groups.sizes), bounds_of(groups.sizes)
    start = bounds[part]
    lengths = np.minimum(np.arange(batch.n) - start, bounds[part + 1] - np.arange(batch.n))
    varies = np.append(0, np.cumsum(y[1:] != y[:-1]))
    found = np.flatnonzero(lengths >= _REPEAT)
    found = found[varies[start[found] + _REPEAT - 1] > varies[start[found]]]
    for k in range(_REPEAT):
        found = found[np.logical_and.reduce([x[found + k] == x[start[found] + k] for x in (y, eta, codes)])]
    for at in found.tolist():
        first, again = slice(start[at], start[at] + lengths[at]), slice(at, at + lengths[at])
        distinct = len(np.unique(codes[first])) < lengths[at] if clusters else np.ptp(eta[first]) > 0
        if distinct and all(np.array_equal(x[first], x[again]) for x in (y, eta, codes)):
            batch.fail({int(batch.live[part[at]]): f"duplicate: twice in {batch.job.source.description}"})


def compute(plan: Plan, estimates: Estimates | None, path: Path, device: str | None, threads: int | None) -> Part:
    runtime, stamp, digest = Runtime(device, threads), [], ""
    levels: Levels = {}
    done: list[tuple[pa.Table, pa.Table]] = []

    def work(batch: Batch) -> tuple[pa.Table, pa.Table]:
        _fail_repeats(batch)
        checks = checker.batch(batch).table
        table = summary.table(summary.totals(batch))
        return table.append_column("singular", pa.array(_singular(batch).repeat(len(summary.targets)))), checks

    def finish(pieces: Iterator[tuple[pa.Table, pa.Table]]) -> None:
        done.clear()
        for piece in pieces:  # one at a time, so that a fault further on leaves the names of these replicates
            done.append(piece)

    error = None
    try:
        stamp, digest = stamp_of(path), digest_of(path)
        summary, checker = plan.verbs(path, estimates, runtime)
        stream.run(checker.job, work, finish, levels)
    except stream.NoRecords:
        pass
    except (FastresidError, OSError) as fault:
        error = str(fault)
    tables = [pa.concat_tables(pieces) for pieces in zip(*done, strict=True)] or [None, None]
    return Part(tables[0], tables[1], levels, stamp, digest, error)
