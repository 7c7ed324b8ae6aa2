"""Runs kernels on a device, block by block, from a few threads."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from fastresid.engine.cache import compiled
from fastresid.engine.resources import thread_count
from fastresid.errors import FastresidError, choose
from fastresid.kernels.segments import tiled
from fastresid.memory import pooled
from fastresid.threads import in_threads

T = TypeVar("T")
R = TypeVar("R")
# Records in a block. One shape serves every input size, so each kernel is compiled once.
CPU_BLOCK, GPU_BLOCK = 1 << 17, 1 << 20
_CPU_TILE = 1 << 12


def padded(values: np.ndarray, size: int, fill: Any = None, read: int | None = None) -> np.ndarray:
    """`values` cut or extended to `size` along the last axis, by default with copies of the first.

    If only the first `read` places will be read, the others are left as they come.
    """
    if values.shape[-1] >= size:
        return values[..., :size]
    out = pooled((*values.shape[:-1], size), values.dtype)
    out[..., : values.shape[-1]] = values
    out[..., values.shape[-1] : read] = values[..., :1] if fill is None else fill
    return out


def per_record(function: Callable[[np.ndarray], np.ndarray], tree: Any) -> Any:
    """`function` applied to each array of `tree`, leaving single numbers as they are."""
    return jax.tree.map(lambda x: function(x) if x.ndim else x, tree)


class Runtime:
    def __init__(self, device: Any = None, threads: int | None = None) -> None:
        self.threads = thread_count(threads)
        # Read when the back end starts. Unless told, JAX reserves three quarters of a shared GPU.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if device is None or isinstance(device, str):
            name = choose("device", device or "auto", ("auto", "cpu", "gpu"))
            try:
                device = jax.local_devices(backend=None if name == "auto" else name)[0]
            except RuntimeError:
                raise FastresidError(
                    f"JAX sees no {name.upper()} device. For a GPU install the cuda12 or cuda13 extra; else choose cpu."
                ) from None
        self.device = device
        self.block = CPU_BLOCK if device.platform == "cpu" else GPU_BLOCK
        if device.platform != "cpu":  # one thread's transfers overlap another's kernel
            self.threads = max(self.threads, 2)

    def call(self, kernel: Callable[..., Any], static: tuple[Any, ...], *args: Any) -> Any:
        """One kernel on one block: NumPy in, NumPy out, in float64 whatever the host's settings."""
        with jax.enable_x64(True), jax.default_device(self.device):
            return jax.tree.map(np.asarray, compiled(kernel, static, args, self.device)(*args))

    def stream(
        self, work: Callable[[T], R], items: Iterable[T], alone: Callable[[T], bool] | None = None
    ) -> Iterator[R]:
        return in_threads(work, items, self.threads, alone)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        items = list(items)
        return [work(items[0])] if len(items) == 1 else list(self.stream(work, items))

    def over_records(
        self, kernel: Callable[..., Any], static: tuple[Any, ...], n: int, *args: Any, light: bool = False
    ) -> Any:
        """An elementwise kernel over n records, at least one. A `light` one is faster on whole blocks than on tiles."""
        lock = threading.Lock()
        outputs: list[np.ndarray] = []

        tile = min(_CPU_TILE, self.block) if self.device.platform == "cpu" and not light else self.block

        def run(start: int) -> Any:
            count = min(n - start, self.block)
            block = per_record(lambda x: padded(x[start:], self.block, read=count + -count % tile), args)
            leaves, tree = jax.tree.flatten(self.call(tiled, (kernel, tile, static), np.int32(count), *block))
            with lock:
                outputs[:] = outputs or [pooled(n, leaf.dtype) for leaf in leaves]
            for output, leaf in zip(outputs, leaves, strict=True):
                output[start : start + self.block] = leaf[: n - start]
            return tree

        return jax.tree.unflatten(self.map(run, range(0, n, self.block))[0], outputs)
