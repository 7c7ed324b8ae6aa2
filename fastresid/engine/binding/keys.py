"""64-bit keys: hashes of labels, and the keys that random numbers are drawn from."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition
from fastresid.kernels.draws import mix


def hash_labels(columns: Sequence[Any], n: int) -> np.ndarray:
    """A key for each row, from the text of its labels."""
    total = np.zeros(n, np.uint64)
    for column in columns if n else ():
        text = label_text(column).fill_null("\0").cast(pa.large_string())
        bounds = np.frombuffer(text.buffers()[1], np.int64)[text.offset : text.offset + n + 1]
        data = np.frombuffer(text.buffers()[2] or b"", np.uint8)[bounds[0] : bounds[-1]]
        bounds = bounds - bounds[0]
        place = np.arange(len(data)) - np.repeat(bounds[:-1], np.diff(bounds))
        running = np.zeros(len(data) + 1, np.uint64)
        np.cumsum(mix((place << 8 | data).view(np.uint64)), out=running[1:])
        total = mix(total + np.diff(running[bounds]))
    return total


def hash_numbers(columns: Sequence[np.ndarray]) -> np.ndarray:
    """A key for each row. -0 and 0 are one value."""
    return functools.reduce(lambda key, x: mix(key + (x + 0.0).view(np.uint64)), columns, np.zeros(1, np.uint64))


class Clusters(NamedTuple):
    """What the keys need of a grouping factor."""

    name: str
    labels: pa.Table
    records: Partition


class Keys:
    """A batch's keys. They mix the seed, the purpose, the group's labels, and a cluster's label and data.

    With the seed alone, a loop over replicates would reuse one set of random numbers.
    """

    def __init__(
        self,
        seed: int,
        group_labels: np.ndarray,
        groups: Partition,
        data: tuple[np.ndarray, np.ndarray],
        factors: Sequence[Clusters],
        places: np.ndarray | None,
    ) -> None:
        """`data` are the outcomes and predictors. Without factors, a record is labelled by its place in its group."""
        of_groups = mix(group_labels + mix(np.array([seed], np.uint64)))
        of_data, self._clusters, self._groups = hash_numbers(data), {}, of_groups
        for name, labels, clusters in factors:
            own = of_groups[groups.at(clusters.first)] + mix(hash_labels(labels.columns, clusters.count) + _code(name))
            self._clusters[name] = mix(mix(own) + clusters.reduce(np.add, of_data))
        self._first = factors[0] if factors else None
        if places is not None:
            self._records = mix(groups.spread(of_groups) + places.view(np.uint64)) + of_data

    @functools.cached_property
    def _records(self) -> np.ndarray:
        assert self._first is not None
        name, _, clusters = self._first
        return clusters.spread(self._clusters[name]) + clusters.ranks().view(np.uint64)

    def groups(self, purpose: str) -> np.ndarray:
        return mix(self._groups + _code(purpose + " groups"))

    def records(self, purpose: str) -> np.ndarray:
        return mix(self._records + _code(purpose))

    def clusters(self, factor: str, purpose: str) -> np.ndarray:
        return mix(self._clusters[factor] + _code(purpose + " clusters"))

    def uniforms(self, purpose: str) -> np.ndarray:
        """One for each record, strictly between 0 and 1."""
        return as_uniforms(self.records(purpose))


def as_uniforms(keys: np.ndarray) -> np.ndarray:
    return ((keys >> 12) + 0.5) * 2.0**-52


def _code(word: str) -> np.ndarray:
    return mix(np.array([zlib.crc32(word.encode(errors="replace"))], np.uint64))
