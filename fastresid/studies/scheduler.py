"""Sends a study's files to the workers of a Dask scheduler, and gathers their parts."""

import contextlib
import importlib
import pickle
from collections.abc import Callable
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from fastresid.engine.binding.estimates import Estimates
from fastresid.errors import FastresidError
from fastresid.settings import Settings
from fastresid.studies.parts import Part, Plan
from fastresid.studies.workers import Parts
from fastresid.version import __version__


def _guarded_task(version: str) -> Callable[..., Any]:
    """A task that gives a file's part, or else words for what is wrong with its worker. With no file it only checks.

    A nested function travels as code, and its arguments are plain, so a worker needs no fastresid to answer.
    """

    def task(job: bytes = b"", file: str = "") -> Any:
        try:
            # This asks what the worker has installed. Only the package root gives the version in every release.
            installed = importlib.import_module("fastresid")
            if (found := getattr(installed, "__version__", "of no version")) != version:
                return f"has fastresid {found}"
            if not file:
                return None
            from fastresid.studies.workers import on_worker
        except ImportError as error:
            return f"cannot import fastresid ({error})"
        return on_worker(job, file)

    return task


def _refuse_if_unfit(answer: Any) -> None:
    if isinstance(answer, str):
        raise FastresidError(
            f"A Dask worker {answer}, but this is fastresid {__version__}. Install the same version on every worker, "
            "and run the study again."
        )


def _gather(client: Any, job: bytes, files: list[Path]) -> Parts:
    from distributed import KilledWorker, as_completed

    task = _guarded_task(__version__)
    for answer in client.run(task, on_error="ignore").values():  # every task checks again, as workers may join later
        _refuse_if_unfit(answer)
    # As a task, and not scattered data, the job outlives the worker that held it.
    shared = client.submit(bytes, job, pure=False)
    futures = {client.submit(task, shared, str(file.absolute()), pure=False): file for file in files}
    try:
        for future in as_completed(list(futures), loop=client.loop):
            file = futures.pop(future)
            try:
                part = future.result()
            except KilledWorker:
                yield file, Part.failure(f"Every worker that read {file} died. It may need more memory.")
                continue
            _refuse_if_unfit(part)
            yield file, part.reworded(str(file.absolute()), str(file))
    finally:
        if client.status == "running":
            client.cancel(list(futures))


def on_dask(plan: Plan, estimates: Estimates | None, files: list[Path], settings: Settings, client: Any) -> Parts:
    """`client` is a Dask client or a scheduler's address. Each task reads its own file, by default on one thread."""
    try:
        import distributed
    except ImportError:
        raise FastresidError("Running on a scheduler needs Dask. Install fastresid with its dask extra.") from None
    with contextlib.ExitStack() as stack:
        if isinstance(client, str):
            try:
                client = stack.enter_context(distributed.Client(client, set_as_default=False))
            except (OSError, ValueError) as error:
                raise FastresidError(f"Cannot reach the scheduler at {client}: {error}") from None
        try:
            job = plan, estimates, settings._replace(threads=settings.threads or 1)
            yield from _gather(client, pickle.dumps(job), files)
        except Exception as error:
            # A client without its scheduler raises errors of many kinds.
            lost = isinstance(error, CancelledError | OSError) or client.status != "running"
            if isinstance(error, FastresidError) or not lost:
                raise
            raise FastresidError(
                "The Dask cluster was restarted or lost. Finished files are kept, so run the study again to resume it."
            ) from error
