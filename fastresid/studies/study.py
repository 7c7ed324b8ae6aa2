"""A whole simulation study: summaries, checks and an account of every replicate."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from fastresid.engine.binding.estimates import Estimates
from fastresid.engine.binding.job import read_estimates
from fastresid.engine.device.runtime import Runtime
from fastresid.engine.execution.sampling import MAX_DRAWS
from fastresid.errors import FastresidError, FastresidWarning, listing, names
from fastresid.glmm.checks.judging import simulates_whole
from fastresid.glmm.requests import refuse_clashes
from fastresid.io.files import list_files
from fastresid.io.sources import is_path
from fastresid.io.values.columns import require_column
from fastresid.model.files import ModelLike, resolve_inputs
from fastresid.resources import whole_number
from fastresid.settings import Settings
from fastresid.studies import accounts, workers
from fastresid.studies.figures import write_study_report
from fastresid.studies.folder import Folder, owns
from fastresid.studies.levels import audit_named_levels
from fastresid.studies.overview import COUNTS, SUFFIXES, overview
from fastresid.studies.parts import Part, Plan
from fastresid.studies.scheduler import on_dask

DEFAULT_DRAWS = 79  # a rate over many replicates does not need each p-value to be steady


class Study(NamedTuple):
    """The tables of a study. For a shard they cover its own files only, and are not written."""

    summary: pa.Table
    checks: pa.Table
    overview: pa.Table

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained page with the overview and its figures."""
        if not len(self.overview):
            raise FastresidError("This shard holds no replicate to report on. Run the study without `shard`.")
        write_study_report(Path(path), self.overview)


def study(
    records: Any,
    model: ModelLike | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    by: str | Sequence[str] | None = None,
    replicate: str | None = None,
    estimates: Any = None,
    target: str | Sequence[str] | None = None,
    df_rule: str | None = None,
    covariates: str | Sequence[str] | None = None,
    draws: int = DEFAULT_DRAWS,
    known: bool = False,
    seed: int = 0,
    shard: str | tuple[int, int] | None = None,
    client: Any = None,
    device: Any = None,
    threads: int | None = None,
    encoding: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Study:
    """`summarize` and `check` for every replicate, written to the folder `output`. A rerun does only what is missing.

    records: files, folders or globs, or without `model` the folder of an R task. Each replicate lies in one file.
    replicate: the `by` column that numbers replicates; the others name the scenario.
    shard: "I/N" or (I, N), with I from 0: do that share of the files, and leave the merge to a run without it.
    client: a Dask client, or a scheduler's address.
    progress: called with the files done and their total.
    """
    if output is None:
        raise FastresidError("Name the folder for the study's results, as in output='results'.")
    records, model, by, estimates = resolve_inputs(records, model, by, estimates, encoding)
    groups = names([*by, *names(replicate)])
    if replicate is None and len(groups) != 1:
        raise FastresidError("Name the column that numbers the replicates with `replicate` (--replicate).")
    refuse_clashes(groups, ["file", "singular", "measure", *SUFFIXES, *COUNTS])
    seed, draws = whole_number("seed", seed, 0, 2**64 - 1), whole_number("draws", draws, 0, MAX_DRAWS)
    plan = Plan(
        model=model,
        by=groups,
        target=names(target) or None,
        df_rule=df_rule,
        covariates=names(covariates),
        draws=draws,
        known=bool(known),
        seed=seed,
        encoding=encoding,
    )
    everything = _record_files(records, estimates, Path(output))
    files = everything[slice(None) if shard is None else _share(shard)]
    table = read_estimates(estimates, plan.model, groups, encoding, accounts.FIT_COLUMNS)
    if table is not None:
        accounts.refuse_unclear_fits(table)
    settings = Settings(device, threads, encoding)
    _refuse_if_no_file_fits(plan, table, everything, Runtime(settings._replace(device="cpu") if client else settings))

    folder = Folder(Path(output), plan, table)
    parts = {file: part for file in files if (part := folder.load(file))}
    todo, report = [file for file in files if file not in parts], progress or (lambda *_: None)
    report(len(parts), len(files))
    job = (plan, table, todo, settings)
    with contextlib.closing(workers.locally(*job) if client is None else on_dask(*job, client)) as computed:
        for file, part in computed:
            folder.save(file, part)
            parts[file] = part
            report(len(parts), len(files))

    parts, replicate = {file: parts[file] for file in files}, replicate or groups[0]
    if all(part.summary is None for part in parts.values()):
        return _without_replicates(parts, shard)
    merged = accounts.account(parts, groups, table, complete=shard is None)
    result = Study(
        merged.summary, merged.checks, overview(merged, replicate, draws if simulates_whole(plan.model) else None)
    )
    if shard is None:
        lost = any(status.startswith(("missing records", "unreadable file")) for status in merged.status)
        audit_named_levels(plan.model, [part.levels for part in parts.values()], records_lost=lost)
        folder.publish(result, {"replicate": replicate, "records": _inputs(parts), "estimates": _named(estimates)})
    _warn_of_gaps(result, parts, has_estimates=table is not None)
    return result


def _warn(message: str) -> None:
    warnings.warn(message, FastresidWarning, stacklevel=4)


def _without_replicates(parts: dict[Path, Part], shard: str | tuple[int, int] | None) -> Study:
    """A whole study is refused. A shard is not, since the other shards may hold replicates."""
    errors = [part.error for part in parts.values() if part.error]
    if shard is None:
        raise FastresidError(errors[0] if errors else "There are no records in any of the files.")
    cause = "its files gave no records" if parts else "there are more shards than files"
    _warn(f"Shard {shard} analysed nothing: {cause}.")
    status = pa.table({"status": pa.array([f"unreadable file: {error}" for error in errors], pa.string())})
    return Study(status, status, pa.table({}))


def _warn_of_gaps(result: Study, parts: dict[Path, Part], *, has_estimates: bool) -> None:
    """Say what was not computed, where no replicate's failure says it."""
    empty = [file for file, part in parts.items() if part.summary is None and part.error is None]
    if empty and not has_estimates:
        _warn(f"There are no records in {listing(empty)}. Give the estimates to count the replicates that are missing.")
    if not any(result.overview["n_analysed"].to_pylist()):
        _warn("No replicate was analysed, so there are no means or rates. The summary's status says why.")
    elif result.checks["p_value"].null_count == len(result.checks):
        _warn("Every check was skipped, so there are no rejection rates. The checks' status says why.")


def _places(given: Any) -> list[Any] | None:
    places = [given] if is_path(given) else given
    return list(places) if isinstance(places, list | tuple) and places and all(map(is_path, places)) else None


def _named(estimates: Any) -> list[str] | str | None:
    places = _places(estimates)
    if places:
        return [str(file) for file in list_files(places)]
    return None if estimates is None else "in memory"


def _inputs(parts: dict[Path, Part]) -> dict[str, str]:
    return {str(file): part.digest for file, part in parts.items()}


def _record_files(records: Any, estimates: Any, output: Path) -> list[Path]:
    """A folder of records may also hold the estimates, and the study's own output."""
    places = _places(records)
    if places is None:
        raise FastresidError("A study reads files, folders or globs. For a table in memory, use summarize and check.")
    others = {file.resolve() for file in list_files(_places(estimates) or [])}
    files = [file for file in list_files(places) if file.resolve() not in others and not owns(output, file)]
    if not files:
        raise FastresidError("The records name no file besides the estimates and the study's own output.")
    return files


def _share(shard: str | tuple[int, int]) -> slice:
    match = re.fullmatch(
        r"([0-9]{1,9})/([0-9]{1,9})", "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    )
    if not match or int(match[1]) >= int(match[2]):
        raise FastresidError(f"shard is {shard!r}, but must be I/N with I from 0 to N - 1, such as 0/10.")
    return slice(int(match[1]), None, int(match[2]))


def _refuse_if_no_file_fits(plan: Plan, estimates: Estimates | None, files: list[Path], runtime: Runtime) -> None:
    """One bad file fails alone. If all are bad, the fault lies with the model or the options."""
    errors = []
    for file in files:
        try:
            _, checker = plan.verbs(file, estimates, runtime)
            job = checker.job
            for name in job.columns():
                require_column(name, job.source.names, file)
            return
        except FastresidError as error:
            errors.append(error)
    # A plain refusal says more about the model or the options than an unreadable file does.
    raise min(errors, key=lambda error: type(error) is not FastresidError)
