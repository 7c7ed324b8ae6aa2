"""Manners on a shared machine: threads, memory and the kernel cache."""

import os
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastresid as fr
from fastresid import threads
from fastresid.engine import cache, resources, runtime


def test_threads_follow_the_option_then_slurm_then_affinity(monkeypatch, cli):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)
    assert resources.thread_count() == 16
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    assert (resources.thread_count(), resources.thread_count(5)) == (2, 5)
    assert "threads    2\n" in cli("info", "--device", "cpu").out
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_nested_work_keeps_to_the_threads_allowed():
    def nested(_):
        return set(threads.in_chunks(lambda _: threading.get_ident(), 20 * threads.CHUNK))

    assert list(threads.in_threads(nested, [0], 1)) == [{threading.get_ident()}]
    assert all(len(used) == 1 for used in threads.in_threads(nested, range(4), 2))


def test_memory_follows_slurm(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "64")
    assert resources.memory_limit() == 64 * 2**20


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


def test_a_folder_that_is_shared_or_cannot_be_made_is_not_used(fresh, tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels").chmod(0o777)
    (tmp_path / "file").touch()
    assert not fresh(tmp_path) and not fresh(tmp_path / "file" / "below")
    assert not list((tmp_path / "kernels").iterdir())
