"""Compiled kernels, kept in memory and on disk.

JAX's own cache is a global setting, writes its files in place and still traces every kernel at start-up. This one
leaves the host's settings alone, writes atomically, and treats any entry that it cannot load as absent.
"""

import contextlib
import functools
import gc
import hashlib
import inspect
import os
import pickle
import platform
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.experimental import serialize_executable

from fastresid.io.write import atomic

# The simplifier turns exp(a) exp(b) back into exp(a + b), and x / sqrt(y) into a call that does not vectorise.
# Blocks already run side by side, so splitting one across threads only adds hand-overs.
_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "algsimp,cpu-parallel-task-assigner",
}
_MOST_MAPS = 40_000  # Linux allows 65,530 by default
_compiled: dict[Any, Any] = {}
_locks: dict[Any, threading.Lock] = {}


def cache_folder() -> Path | None:
    """Where kernels are kept; None if caching is off, or the folder cannot be made or is not the user's alone."""
    chosen = os.environ.get("FASTRESID_CACHE")
    if chosen in ("", "off"):
        return None
    try:
        base = Path(chosen) if chosen else Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastresid")
        base.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = base / "kernels"
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder if _private(folder.stat()) else None
    except (OSError, RuntimeError):
        return None


def _private(info: os.stat_result) -> bool:
    """Whoever can write a kernel can run code as its user."""
    return not hasattr(os, "getuid") or (info.st_uid == os.getuid() and not info.st_mode & 0o022)


@functools.cache
def _build() -> str:
    """All that machine code depends on besides its arguments. Nodes that share a home may differ in processor."""
    digest = hashlib.sha256()
    for source in sorted((Path(__file__).parents[2] / "kernels").rglob("*.py")):
        digest.update(source.read_bytes())
    features = platform.node()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        features = next((line for line in lines if line.startswith(("flags", "Features"))), features)
    versions = (jax.__version__, jaxlib.__version__, platform.python_version(), platform.machine())
    return repr((digest.hexdigest(), versions, features, os.environ.get("XLA_FLAGS"), _CPU_OPTIONS))


def _described(static: Any) -> Any:
    """With each function as its name and the digest of its file, which may lie outside the kernels' folder."""
    if inspect.isfunction(static):
        return static.__qualname__, hashlib.sha256(Path(inspect.getfile(static)).read_bytes()).hexdigest()
    return [type(static).__name__, *map(_described, static)] if isinstance(static, tuple) else static


def _load(path: Path, device: Any) -> Any:
    try:
        with path.open("rb") as file:
            checksum, entry = file.read(32), file.read()
            if not _private(os.fstat(file.fileno())) or hashlib.sha256(entry).digest() != checksum:
                return None
        code, inputs, outputs = pickle.loads(entry)
        return serialize_executable.deserialize_and_load(code, inputs, outputs, device.client, [device])
    except Exception:  # whatever is wrong with an entry, compiling again mends it
        return None


def _store(path: Path, kernel: Any) -> None:
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # the kernel works without its entry
        entry = pickle.dumps(serialize_executable.serialize(kernel))
        path.unlink(missing_ok=True)  # or the new entry would inherit a bad one's permissions
        with atomic(path) as temporary:
            temporary.chmod(0o600)
            temporary.write_bytes(hashlib.sha256(entry).digest() + entry)


def _make_room() -> None:
    """Forgets the older half of the kernels if the process nears Linux's limit on memory maps, where XLA would crash.

    Each kernel takes some hundreds of maps. One that is needed again is loaded again.
    """
    with contextlib.suppress(OSError):
        if Path("/proc/self/maps").read_bytes().count(b"\n") > _MOST_MAPS:
            for key in list(_compiled)[: len(_compiled) // 2]:
                _compiled.pop(key, None)
            gc.collect()


def compiled(function: Callable[..., Any], static: tuple[Any, ...], args: Any, device: Any, *, donate: bool) -> Any:
    """`function(*static, *args)` compiled for their shapes, in float64 if that is enabled. It may `donate` args[0]."""
    leaves, tree = jax.tree.flatten(args)
    key = (function, static, tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves), device, donate)
    if kernel := _compiled.get(key):
        return kernel
    with _locks.setdefault(key, threading.Lock()):
        if not (kernel := _compiled.get(key)):
            _make_room()
            words = _described((function, *static))
            # One jaxlib serves both CUDA 12 and CUDA 13, which only the platform's version tells apart.
            name = repr((words, *key[2:], device.device_kind, device.client.platform_version, _build()))
            folder = cache_folder()
            path = folder and folder / hashlib.sha256(name.encode()).hexdigest()
            kernel = path and _load(path, device)
            if not kernel:
                # Newer JAX types an earlier kernel's result with its layout, which a loop's other values would lack.
                shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), args)
                options = _CPU_OPTIONS if device.platform == "cpu" else {}
                with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                    lowered = jax.jit(
                        functools.partial(function, *static), donate_argnums=(0,) if donate else ()
                    ).lower(*shapes)
                kernel = lowered.compile(options)
                # A call into LAPACK needs set-up that only tracing does: loaded elsewhere, it would crash.
                if path and (device.platform != "cpu" or "custom_call" not in lowered.as_text()):
                    _store(path, kernel)
            _compiled[key] = kernel
    return kernel
