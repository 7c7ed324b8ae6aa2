"""Runs kernels on a device, block by block, from a few threads."""

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from fastresid.engine.device.cache import compiled
from fastresid.errors import FastresidError, choose
from fastresid.kernels.numerics.segments import tiled
from fastresid.memory import pooled
from fastresid.resources import allowed_cpus, thread_count
from fastresid.settings import Settings
from fastresid.threads import in_threads

T = TypeVar("T")
R = TypeVar("R")
# Records in a block of one tile. This shape and a small one serve all sizes of input, which so share their kernels.
# On a CPU, arrays a power of two apart would evict each other from the cache.
_SMALLEST, _CPU_TILE = 4132, 4 * 4132
CPU_BLOCK, GPU_BLOCK = 8 * _CPU_TILE, 1 << 20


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


@dataclasses.dataclass(unsafe_hash=True)
class Runtime:
    device: Any
    threads: int
    block: int

    def __init__(self, settings: Settings) -> None:
        device, self.threads = settings.device, thread_count(settings.threads)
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

    def block_for(self, load: int) -> int:
        """The block for so many records: the small one if a few of those hold them."""
        small = min(max(self.block // 32, _SMALLEST), self.block)
        return small if load <= 8 * small else self.block

    def tile(self, size: int) -> int:
        """The records to do at a time in place of a block of this size: on a CPU, few enough to stay in cache."""
        return _CPU_TILE if self.device.platform == "cpu" and size % _CPU_TILE == 0 else size

    def start(self, kernel: Callable[..., Any], static: tuple[Any, ...], *args: Any, donate: bool = False) -> Any:
        """Sets a kernel going on one block, in float64 whatever the host's settings. Its results stay on the device."""
        with jax.enable_x64(True), jax.default_device(self.device):
            return compiled(kernel, static, args, self.device, donate=donate)(*args)

    def fetch(self, results: Any) -> Any:
        """As NumPy arrays. On a CPU they are views, and the results cannot be donated while they last."""
        if self.device.platform == "gpu":  # five times as fast as a copy to ordinary memory
            with jax.enable_x64(True):
                results = jax.device_put(results, jax.tree.leaves(results)[0].sharding.with_memory_kind("pinned_host"))
        return jax.tree.map(np.asarray, results)

    def call(self, kernel: Callable[..., Any], static: tuple[Any, ...], *args: Any) -> Any:
        return self.fetch(self.start(kernel, static, *args))

    def stream(
        self,
        work: Callable[[T], R],
        items: Iterable[T],
        alone: Callable[[T], bool] | None = None,
        *,
        brief: bool = False,
    ) -> Iterator[R]:
        """Between `brief` kernels, and during transfers, a thread waits so often that one more is worth its memory."""
        has_every_cpu = 1 < self.threads == allowed_cpus()  # else one more could take a neighbour's
        spare = self.device.platform != "cpu" or (brief and has_every_cpu)
        return in_threads(work, items, self.threads + spare, alone)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        items = list(items)
        return [work(items[0])] if len(items) == 1 else list(self.stream(work, items))

    def over_records(self, kernel: Callable[..., Any], static: tuple[Any, ...], n: int, *args: Any) -> Any:
        """An elementwise kernel over n records, at least one.

        Vectors among the arguments have a value for each record. Numbers and matrices go to every block whole.
        """
        lock, size = threading.Lock(), self.block_for(n)
        outputs: list[np.ndarray] = []
        tile = self.tile(size)

        def run(start: int) -> Any:
            count = min(n - start, size)
            block = jax.tree.map(
                lambda x: padded(x[start:], size, read=count + -count % tile) if x.ndim == 1 else x, args
            )
            leaves, tree = jax.tree.flatten(self.call(tiled, (kernel, tile, static), np.int32(count), *block))
            with lock:
                outputs[:] = outputs or [pooled(n, leaf.dtype) for leaf in leaves]
            for output, leaf in zip(outputs, leaves, strict=True):
                output[start : start + size] = leaf[: n - start]
            return tree

        return jax.tree.unflatten(self.map(run, range(0, n, size))[0], outputs)
