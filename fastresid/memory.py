"""Arrays from Arrow's memory pool."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

_ROW = 4096


def pooled(shape: int | tuple[int, ...], dtype: Any = np.float64) -> np.ndarray:
    """As np.empty, but aligned so that XLA need not copy it, and spared most of a fresh array's page faults."""
    size = math.prod(shape) if isinstance(shape, tuple) else shape
    return np.ndarray(shape, dtype, pa.allocate_buffer(size * np.dtype(dtype).itemsize))


def counting(start: int, n: int) -> np.ndarray:
    """As np.arange, at twice the speed: rows that stay in cache are added to their starts."""
    if n <= _ROW:
        return np.arange(start, start + n)
    starts = np.arange(start, start + n, _ROW)[:, None]
    return np.add(starts, np.arange(_ROW), out=pooled((len(starts), _ROW), np.int64)).ravel()[:n]
