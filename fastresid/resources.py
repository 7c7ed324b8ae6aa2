"""How many threads and how much memory this process may use. Needs no JAX."""

import contextlib
import functools
import math
import os
import re
from pathlib import Path

from fastresid.errors import FastresidError

MAX_THREADS = 1024
_PROC = Path("/proc/self")


def allowed_cpus() -> int:
    """The CPUs that the process may run on. Under a quota it shares them, and may keep only some busy."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(threads: int | None = None) -> int:
    """The number asked for, else Slurm's allocation, else all that the process may keep busy."""
    if threads is not None:
        return whole_number("threads", threads, 1, MAX_THREADS)
    most = min([allowed_cpus(), *_cpu_quotas()])
    for variable in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):  # the first is set only with --cpus-per-task
        if (given := os.environ.get(variable, "")).isdecimal():
            return max(1, min(int(given), most))
    return most


def whole_number(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value.__index__() <= high:
        raise FastresidError(f"{name} is {value!r}, but must be a whole number from {low:,} to {high:,}.")
    return int(value.__index__())


def memory_limit() -> float:
    """Bytes: the least of the machine's memory, the control groups' limits and Slurm's allocation."""
    limits = [float("inf"), *_memory_limits()]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    cpus = os.environ.get("SLURM_CPUS_ON_NODE") or os.environ.get("SLURM_CPUS_PER_TASK", "1")
    for variable, count in (("SLURM_MEM_PER_NODE", "1"), ("SLURM_MEM_PER_CPU", cpus)):
        with contextlib.suppress(KeyError, ValueError):
            limits.append(int(os.environ[variable]) * int(count) * 2**20 or limits[0])  # megabytes; 0 means all
    return min(limits)


def _memory_limits() -> list[int]:
    """The limit in bytes of each control group that has one."""
    limits = []
    for group in _control_groups("memory"):
        words = [_read(group / "memory.max"), _read(group / "memory.limit_in_bytes")]  # versions 2 and 1
        # Version 1 also reports the limit of the groups above, which a container cannot see.
        words += re.findall(r"hierarchical_memory_limit (\d+)", _read(group / "memory.stat"))
        limits += [int(word) for word in words if word.isdecimal()]
    return limits


@functools.cache
def _cpu_quotas() -> list[int]:
    """The quota of each control group that has one, rounded up to whole CPUs."""
    quotas = []
    for group in _control_groups("cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        words = _read(group / "cpu.max").split() or version_1
        with contextlib.suppress(ValueError, ZeroDivisionError):
            runtime, period = map(int, words)
            if runtime > 0:  # -1 in version 1, like "max" in version 2, means no quota
                quotas.append(math.ceil(runtime / period))
    return quotas


@functools.cache
def _control_groups(controller: str) -> list[Path]:
    """The folders of the process's control group and of the groups above it, all of whose limits apply."""
    own = {}  # by the type of file system, since a machine may mount both versions
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)", _read(_PROC / "cgroup"), re.MULTILINE):
        if not controllers:
            own["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            own["cgroup"] = Path(path)
    folders = []
    for line in _read(_PROC / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        kind, options = system.split(" ")[0], system.split(" ")[-1].split(",")
        if kind in own and (kind == "cgroup2" or controller in options):
            root, folder = map(_unescaped, mount.split(" ")[3:5])
            # A container mounts only its own group, whose path on the host may lead nowhere under that mount.
            below = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            folders += [folder / group for group in (below, *below.parents)]
    return folders


def _unescaped(path: str) -> Path:
    """The table of mounts spells spaces and backslashes in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path))


def _read(path: Path) -> str:
    """The file's text, or none if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
