"""The results of one file of records."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.engine import stream
from fastresid.engine.binding.batch import Batch
from fastresid.engine.binding.design import Levels
from fastresid.engine.binding.estimates import Estimates
from fastresid.engine.binding.job import Job
from fastresid.engine.device.runtime import Runtime
from fastresid.errors import FastresidError
from fastresid.glmm.checks.check import Checker
from fastresid.glmm.summarize import Summary
from fastresid.io.sources import FileSource
from fastresid.model.glmm import GLMM
from fastresid.settings import Settings
from fastresid.studies.isolation import isolated
from fastresid.studies.levels import References, joined, references_of
from fastresid.studies.repeats import written_twice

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
        checker = Checker(job, self.covariates, draws=self.draws, known=self.known, listed=0)
        return Summary(checker.job, self.target, self.df_rule), checker


class Part(NamedTuple):
    """Each table has the same replicates, in order. Without tables, the file had none, or else an `error`."""

    summary: pa.Table | None
    checks: pa.Table | None
    levels: Levels
    references: References
    stamp: list[int]  # of the file before it was read
    digest: str  # of its bytes
    error: str | None = None

    @staticmethod
    def failure(error: str) -> "Part":
        return Part(summary=None, checks=None, levels={}, references={}, stamp=[], digest="", error=error)

    def mentions(self, text: str) -> bool:
        tables = [table for table in (self.summary, self.checks) if table is not None]
        return any(text in status for table in tables for status in table["status"].unique().to_pylist())

    def reworded(self, old: str, new: str) -> "Part":
        """With other words in its messages."""

        def changed(table: pa.Table | None) -> pa.Table | None:
            if table is None:
                return None
            status = pc.replace_substring(table["status"], old, new)
            return table.set_column(table.column_names.index("status"), "status", status)

        error = None if self.error is None else self.error.replace(old, new)
        return self._replace(summary=changed(self.summary), checks=changed(self.checks), error=error)


class _Results(NamedTuple):
    """Of some of a file's replicates."""

    summary: pa.Table
    checks: pa.Table
    references: References


def stamp_of(path: Path) -> list[int]:
    info = path.stat()
    return [info.st_size, info.st_mtime_ns, info.st_ctime_ns]


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _singular(batch: Batch) -> np.ndarray:
    """Whether some direction of each group's random effects has next to no variance."""
    least = np.full(len(batch.status), np.inf)
    for factor in batch.factors:
        least = np.minimum(
            least, np.linalg.svd(np.nan_to_num(factor.root, posinf=0, neginf=0), compute_uv=False)[:, -1]
        )
    if batch.job.model.link == "identity" and batch.job.model.family == "gaussian":  # effects share the outcome's units
        scale = batch.data.parameters["sigma"]
        return least < _SINGULAR * (batch.by_group(scale[batch.groups.first]) if scale.ndim else scale)
    return least < _SINGULAR


def _analyse(summary: Summary, checker: Checker, batch: Batch) -> _Results:
    batch.fail(dict.fromkeys(written_twice(batch), f"duplicate: twice in {batch.job.source.description}"))
    checks = checker.batch(batch).table
    singular = pa.array(_singular(batch).repeat(len(summary.targets)))
    table = summary.table(summary.totals(batch)).append_column("singular", singular)
    return _Results(table, checks, references_of(batch))


def compute(plan: Plan, estimates: Estimates | None, path: Path, settings: Settings) -> Part:
    runtime, stamp, digest = Runtime(settings), [], ""
    levels: Levels = {}
    done: list[_Results] = []

    def finish(batches: Iterator[list[_Results]]) -> None:
        done.clear()
        for results in batches:  # one at a time, so that a fault further on leaves the names of these replicates
            done.extend(results)

    error = None
    try:
        stamp, digest = stamp_of(path), digest_of(path)
        summary, checker = plan.verbs(path, estimates, runtime)
        analyse = functools.partial(_analyse, summary, checker)
        stream.run(checker.job, functools.partial(isolated, analyse), finish, levels)
    except stream.NoRecords:
        pass
    except (FastresidError, OSError) as fault:
        error = str(fault)
    return Part(
        summary=pa.concat_tables([results.summary for results in done]) if done else None,
        checks=pa.concat_tables([results.checks for results in done]) if done else None,
        levels=levels,
        references=joined([results.references for results in done]),
        stamp=stamp,
        digest=digest,
        error=error,
    )
