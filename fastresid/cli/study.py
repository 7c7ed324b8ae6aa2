"""The commands for batch jobs."""

import contextlib
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from fastresid.cli import options as o
from fastresid.cli.glmm import RATIO_NOTE, DfRule, SummaryTargets, warn_of_status
from fastresid.cli.terminal import print_notes, print_table, say
from fastresid.errors import FastresidError, FastresidWarning
from fastresid.settings import Settings
from fastresid.version import __version__

_LOG_SECONDS = 60


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. A log gets the first and last counts, and one a minute between."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
            task = bar.add_task("files", total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    due = 0.0

    def log(done: int, total: int) -> None:
        nonlocal due
        if done == total or time.monotonic() >= due:
            due = time.monotonic() + _LOG_SECONDS
            say(f"{done:,} of {total:,} files done")

    yield log


def _check_outputs(records: list[str | Path], others: list[str], folder: Path, report: Path | None) -> None:
    """Refuse, before any work, a report or a file of the study that would replace an input, or one the other."""
    from fastresid.io.files import list_files
    from fastresid.io.write import refuse_replacing, same_file
    from fastresid.studies.folder import MANIFEST, TABLES, owns

    own = [folder / name for name in (MANIFEST, "parts", *(f"{table}.parquet" for table in TABLES))]
    if any(path.exists() for path in own):
        # A folder of records may hold the study's earlier output, which is then no input.
        inputs = [file for file in list_files(records) if not owns(folder, file)]
        inputs += list_files([place for place in others if os.path.isfile(place)])
        for path in own:
            refuse_replacing(path, inputs)
    if report is None:
        return
    home = Path(os.path.realpath(report)).parent
    if any(same_file(report, path) for path in (folder, *own)) or same_file(home, folder / "parts"):
        raise FastresidError(f"The study itself writes {report}. Give the report another name, such as study.html.")
    if folder.exists() or not same_file(home, folder):  # the study makes its own folder
        o.check_outputs([*records, *others], None, report)


def study(
    records: o.Records,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The study's folder. A rerun resumes it.")],
    model: o.Model = None,
    by: o.By = None,
    replicate: Annotated[str | None, Option(metavar="COLUMN", help="Numbers the replicates within a scenario.")] = None,
    estimates: o.Estimates = None,
    target: SummaryTargets = None,
    df_rule: DfRule = None,
    covariate: o.Covariate = None,
    draws: o.Draws = 79,
    known: o.Known = False,
    seed: o.Seed = 0,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Do one share of the files (I from 0), without merging.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Compute on this Dask scheduler's workers.")
    ] = None,
    report: o.Report = None,
    device: o.Device = "auto",
    threads: o.Threads = None,
    encoding: o.Encoding = None,
) -> None:
    """Summarise and check every replicate of a simulation study."""
    o.own_process(Settings("cpu" if scheduler else device, threads))
    from fastresid.glmm.checks.faults.base import LEVEL
    from fastresid.model.files import resolve_inputs
    from fastresid.studies.overview import split_overview
    from fastresid.studies.study import study

    _check_outputs(o.fit_inputs(records, model, output), estimates or [], output, report)
    fit = resolve_inputs(records, model, o.listed(by), estimates, encoding)
    with _progress() as progress:
        result = study(
            **fit._asdict(), output=output, replicate=replicate, target=o.listed(target),
            df_rule=df_rule, covariates=o.listed(covariate), draws=draws, known=known, seed=seed, shard=shard,
            client=scheduler, device=device, threads=threads, encoding=encoding, progress=progress,
        )  # fmt: skip
    if shard is None:
        for table in split_overview(result.overview):
            print_table(table, rest=f"{output / 'overview.parquet'} has them all.")
            print()
        rejection = (
            f"rejection is the share of the n_replicates tested with p at most {LEVEL}; a dash was not computed."
        )
        print_notes([rejection, "mcse is the Monte Carlo standard error.", RATIO_NOTE])
        if report is not None:
            result.report(report)
    elif report is not None:
        warnings.warn("A shard writes no report. The run without --shard does.", FastresidWarning, stacklevel=1)
    warn_of_status(result.summary, [c for c in result.summary.column_names if c in (*fit.by, replicate)])


def info(device: o.Device = "auto", threads: o.Threads = None) -> None:
    """Print versions, the device, threads and the kernel cache."""
    settings = o.own_process(Settings(device, threads))
    import platform
    from importlib.metadata import version

    from fastresid.engine.device.cache import cache_folder
    from fastresid.engine.device.runtime import Runtime

    runtime, folder = Runtime(settings), cache_folder()
    lines = {"fastresid": __version__, "python": platform.python_version()}
    lines |= {name: version(name) for name in ("jax", "jaxlib", "numpy", "pyarrow", "scipy")}
    lines |= {"device": f"{runtime.device.platform} ({runtime.device.device_kind})", "threads": str(runtime.threads)}
    lines["cache"] = f"{folder} ({len(list(folder.glob('[!.]*')))} kernels)" if folder else "off, or no private folder"
    print_notes(f"{name:10} {value}" for name, value in lines.items())


COMMANDS = (study, info)
