"""Computes parts on this machine's threads, or on Dask's workers."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastresid.engine.estimates import Estimates
from fastresid.engine.runtime import Runtime
from fastresid.errors import FastresidError
from fastresid.studies.parts import Part, Plan, compute

_LARGE = 1 << 24  # bytes: a file this large keeps all threads busy by itself


def _is_large(file: Path) -> bool:
    with contextlib.suppress(OSError):
        return file.stat().st_size > _LARGE
    return False


def locally(
    plan: Plan, estimates: Estimates | None, files: list[Path], device: Any, threads: int | None
) -> Iterator[tuple[Path, Part]]:
    def work(file: Path) -> tuple[Path, Part]:
        return file, compute(plan, estimates, file, device, threads)

    return Runtime(device, threads).stream(work, files, lambda file: len(files) == 1 or _is_large(file))


def _itself(value: Any) -> Any:
    return value


def on_dask(
    plan: Plan, estimates: Estimates | None, files: list[Path], device: Any, threads: int | None, client: Any
) -> Iterator[tuple[Path, Part]]:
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
        # As a task, and not scattered data, the estimates outlive the worker that held them.
        shared = client.submit(_itself, estimates, pure=False)
        futures = {
            client.submit(compute, plan, shared, file.absolute(), device, threads or 1, pure=False): file
            for file in files
        }
        stack.callback(lambda: client.cancel(list(futures)))
        for future in distributed.as_completed(list(futures), loop=client.loop):
            file = futures.pop(future)
            try:
                yield file, future.result()
            except distributed.KilledWorker:
                yield file, Part(None, None, {}, [], "", f"every worker that read {file} died; it may need more memory")
