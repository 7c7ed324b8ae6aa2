"""Manners on a shared machine: threads, memory and the kernel cache."""

import os
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastresid as fr
from fastresid import resources, threads
from fastresid.engine.device import cache, runtime
from fastresid.settings import Settings


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine of 16 CPUs without Slurm. Its folder is empty: a test adds the kernel's files that it needs."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(resources, "_PROC", tmp_path)
    for name in ("_control_groups", "_cpu_quotas"):  # without their caches
        monkeypatch.setattr(resources, name, getattr(resources, name).__wrapped__)
    return tmp_path


def test_threads_follow_the_option_then_slurm_then_affinity(machine, monkeypatch, cli):
    assert resources.thread_count() == 16
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    assert (resources.thread_count(), resources.thread_count(5)) == (2, 5)
    assert "threads    2\n" in cli("info", "--device", "cpu").out
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_old_kernels_are_let_go_before_memory_maps_run_out(monkeypatch):
    records, model = {"y": [1.0], "eta": [0.0]}, fr.GLMM("poisson", "y", "eta")
    monkeypatch.setattr(cache, "_compiled", dict.fromkeys("abcd"))
    monkeypatch.setattr(cache, "_MOST_MAPS", 0)
    assert fr.residuals(records, model, "typical", "mean")["typical_mean"].to_pylist() == [1.0]
    assert "a" not in cache._compiled or not os.path.exists("/proc/self/maps")


def test_nested_work_keeps_to_the_threads_allowed():
    def nested(_):
        return set(threads.in_chunks(lambda _: threading.get_ident(), 20 * threads.CHUNK))

    assert list(threads.in_threads(nested, [0], 1)) == [{threading.get_ident()}]
    assert all(len(used) == 1 for used in threads.in_threads(nested, range(4), 2))


def test_memory_follows_slurm(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "64")
    assert resources.memory_limit() == 64 * 2**20


# For each layout: the process's groups; each mount's root, folder, type and options; and the files under the mounts.
# All allow 2.5 CPUs and 64 MB, in the formats of the kernel's cgroup-v1 and cgroup-v2 manuals.
QUOTA_1 = {"cpu.cfs_quota_us": 125_000, "cpu.cfs_period_us": 50_000}
LIMITS_2 = {"cpu.max": "250000 100000", "memory.max": 64_000_000}
NO_MEMORY_LIMIT_1 = 9223372036854771712
LAYOUTS = {
    "v2, set above the process": (
        "0::/job/step",
        [("/", "fs", "cgroup2", "rw")],
        {"fs/job": LIMITS_2, "fs/job/step": {"cpu.max": "max 100000", "memory.max": "max"}},
    ),
    "v2, nested in a container": (
        "0::/pod one/inner",
        [(r"/pod\040one", "fs", "cgroup2", "rw")],
        {"fs": {"cpu.max": "800000 100000", "memory.max": 10**9}, "fs/inner": LIMITS_2},
    ),
    "v2, path not under the mount": ("0::/elsewhere", [("/pod", "fs", "cgroup2", "rw")], {"fs": LIMITS_2}),
    "v1 beside v2, set above the process": (
        "4:memory:/a/b\n3:cpu,cpuacct:/c/d\n2:cpuset:/e\n0::/",
        [("/", "m", "cgroup", "rw,memory"), ("/", "c", "cgroup", "rw,cpu,cpuacct"), ("/", "u", "cgroup2", "rw")],
        {
            "m/a": {"memory.limit_in_bytes": 64_000_000},
            "m/a/b": {"memory.limit_in_bytes": NO_MEMORY_LIMIT_1},
            "c/c": QUOTA_1,
            "c/c/d": QUOTA_1 | {"cpu.cfs_quota_us": -1},
            "c/e": QUOTA_1 | {"cpu.cfs_quota_us": 1000},  # another process's
        },
    ),
    "v1, container under a limit that it cannot see": (
        "4:memory:/docker/1\n3:cpu:/docker/1",
        [("/docker/1", "m", "cgroup", "rw,memory"), ("/", "c", "cgroup", "rw,cpu")],
        {
            "m": {
                "memory.limit_in_bytes": NO_MEMORY_LIMIT_1,
                "memory.stat": "rss 1\nhierarchical_memory_limit 64000000",
            },
            "c": QUOTA_1,
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_control_groups_limit_memory_and_threads(machine, monkeypatch, layout):
    groups, mounts, folders = LAYOUTS[layout]
    (machine / "cgroup").write_text(groups + "\n")
    line = "37 36 0:33 {} {machine}/{} rw,relatime shared:9 - {} cgroup {}\n"
    (machine / "mountinfo").write_text("".join(line.format(*mount, machine=machine) for mount in mounts))
    for folder, files in folders.items():
        (machine / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (machine / folder / name).write_text(f"{value}\n")

    assert resources.memory_limit() == 64_000_000
    assert (resources.thread_count(), resources.thread_count(5)) == (3, 5)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    assert resources.thread_count() == 3
    # The quota leaves no room for the spare thread that a process with every CPU takes.
    monkeypatch.setattr(runtime, "in_threads", lambda work, items, count, alone: count)
    assert runtime.Runtime(Settings("cpu")).stream(abs, [], brief=True) == 3


@pytest.fixture
def fresh(monkeypatch):
    """Computes as a new process would, with the cache in that folder, and says whether it had to compile."""
    monkeypatch.setattr(runtime, "CPU_BLOCK", 64)
    stored, store = [], cache._store
    monkeypatch.setattr(cache, "_store", lambda *entry: stored.append(store(*entry)))

    def compute(folder):
        monkeypatch.setenv("FASTRESID_CACHE", str(folder))
        monkeypatch.setattr(cache, "_compiled", {})
        stored.clear()
        assert_allclose(fr.marginal_mean([0, 1], 1, "log"), np.exp([0.5, 1.5]))
        return bool(stored)

    return compute


def test_the_cache_is_private_and_mends_itself(fresh, tmp_path):
    assert fresh(tmp_path) and not fresh(tmp_path)
    (entry,) = (tmp_path / "kernels").iterdir()
    assert not (entry.stat().st_mode | entry.parent.stat().st_mode) & 0o077
    entry.write_bytes(entry.read_bytes()[:-100])  # as a killed job might leave it
    assert fresh(tmp_path) and not fresh(tmp_path)
    entry.chmod(0o666)
    assert fresh(tmp_path) and not fresh(tmp_path)


def test_a_kernel_is_reloaded_in_silence(fresh, tmp_path, capfd):
    assert fresh(tmp_path) and not fresh(tmp_path)
    assert capfd.readouterr().err == ""  # jaxlib before 0.10.2 warned of SIGILL


def test_each_version_of_the_platform_has_its_own_kernels(monkeypatch, tmp_path):
    class Device:
        platform = device_kind = "cpu"

        def __init__(self, version):
            self.client = SimpleNamespace(platform_version=version)

        def __repr__(self):
            return "the same card"

    monkeypatch.setenv("FASTRESID_CACHE", str(tmp_path))
    for version in ("cuda 12090", "cuda 13000", "cuda 12090"):
        cache.compiled(jax.lax.neg, (), (np.float32(1),), Device(version), donate=False)
    assert len(list((tmp_path / "kernels").iterdir())) == 2


def test_a_folder_that_is_shared_or_cannot_be_made_is_not_used(fresh, tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels").chmod(0o777)
    (tmp_path / "file").touch()
    assert not fresh(tmp_path) and not fresh(tmp_path / "file" / "below")
    assert not list((tmp_path / "kernels").iterdir())
