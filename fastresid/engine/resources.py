"""How many threads and how much memory this process may use. Needs no JAX."""

import contextlib
import os
from pathlib import Path

from fastresid.errors import FastresidError

MAX_THREADS = 1024


def allowed_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(threads: int | None = None) -> int:
    """The number asked for, else Slurm's allocation, else the CPUs that the process may run on."""
    if threads is not None:
        return whole_number("threads", threads, 1, MAX_THREADS)
    for variable in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):  # the first is set only with --cpus-per-task
        if (given := os.environ.get(variable, "")).isdecimal():
            return max(1, min(int(given), allowed_cpus()))
    return allowed_cpus()


def whole_number(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value.__index__() <= high:
        raise FastresidError(f"{name} is {value!r}, but must be a whole number from {low:,} to {high:,}.")
    return int(value.__index__())


def memory_limit() -> float:
    """Bytes: the least of the machine's memory, the control group's limit and Slurm's allocation."""
    limits = [float("inf")]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rsplit("::", 1)[-1].strip().lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(Path("/sys/fs/cgroup", group, "memory.max").read_text()))
    cpus = os.environ.get("SLURM_CPUS_ON_NODE") or os.environ.get("SLURM_CPUS_PER_TASK", "1")
    for variable, count in (("SLURM_MEM_PER_NODE", "1"), ("SLURM_MEM_PER_CPU", cpus)):
        with contextlib.suppress(KeyError, ValueError):
            limits.append(int(os.environ[variable]) * int(count) * 2**20 or limits[0])  # megabytes; 0 means all
    return min(limits)
