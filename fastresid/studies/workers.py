"""Computes parts on this machine's threads, or as a task on one of Dask's workers."""

import contextlib
import functools
import pickle
from collections.abc import Generator
from pathlib import Path

from fastresid.engine.binding.estimates import Estimates
from fastresid.engine.device.runtime import Runtime
from fastresid.settings import Settings
from fastresid.studies.parts import Part, Plan, compute

Parts = Generator[tuple[Path, Part], None, None]
_LARGE = 1 << 24  # bytes: a file this large keeps all threads busy by itself


def _is_large(file: Path) -> bool:
    with contextlib.suppress(OSError):
        return file.stat().st_size > _LARGE
    return False


def _attempt(plan: Plan, estimates: Estimates | None, file: Path, settings: Settings) -> Part:
    try:
        return compute(plan, estimates, file, settings)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):  # XLA's word for it
            raise
    return Part.failure(f"Memory ran out on {file}. Run the study again with more memory or fewer threads.")


def locally(plan: Plan, estimates: Estimates | None, files: list[Path], settings: Settings) -> Parts:
    def work(file: Path) -> tuple[Path, Part]:
        return file, _attempt(plan, estimates, file, settings)

    yield from Runtime(settings).stream(work, files, lambda file: len(files) == 1 or _is_large(file))


@functools.lru_cache(1)
def _unpacked(job: bytes) -> tuple[Plan, Estimates | None, Settings]:
    """Once on each worker, so that its tasks share the index of the estimates."""
    return pickle.loads(job)


def on_worker(job: bytes, file: str) -> Part:
    plan, estimates, settings = _unpacked(job)
    return _attempt(plan, estimates, Path(file), settings)
