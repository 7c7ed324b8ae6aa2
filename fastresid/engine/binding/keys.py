"""64-bit keys: hashes of labels, and the keys that random numbers are drawn from."""

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition
from fastresid.kernels.draws import mix

if TYPE_CHECKING:
    from fastresid.engine.binding.batch import Batch, Grouping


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


class Keys:
    """A batch's keys. They mix the seed, the purpose, the group's labels, and a cluster's label and data.

    With the seed alone, a loop over replicates would reuse one set of random numbers.
    """

    def __init__(self, batch: "Batch") -> None:
        groups = hash_labels(batch.labels.columns, len(batch.status))[batch.live]
        self._groups = mix(groups + mix(np.array([batch.job.seed], np.uint64)))
        self._data = mix(mix((batch.data.y + 0.0).view(np.uint64)) + (batch.eta + 0.0).view(np.uint64))
        self._clusters = {id(factor): self._of_clusters(factor, batch.groups) for factor in batch.factors}
        if batch.factors:
            lead = batch.factors[0]
            self._records = lead.clusters.spread(self._clusters[id(lead)]) + lead.clusters.ranks().view(np.uint64)
        else:  # a record is its own cluster, labelled by its place in the group
            place = batch.in_use(batch.all_groups.ranks().view(np.uint64)) + np.uint64(batch.before)
            self._records = mix(batch.groups.spread(self._groups) + place) + self._data

    def _of_clusters(self, factor: "Grouping", parts: Partition) -> np.ndarray:
        clusters = factor.clusters
        labels = hash_labels(factor.labels.columns, clusters.count) + _code(factor.name)
        groups = self._groups[parts.at(clusters.first)]
        return mix(mix(groups + mix(labels)) + clusters.reduce(np.add, self._data))

    def records(self, purpose: str) -> np.ndarray:
        return mix(self._records + _code(purpose))

    def clusters(self, factor: "Grouping", purpose: str) -> np.ndarray:
        return mix(self._clusters[id(factor)] + _code(purpose + " clusters"))

    def uniforms(self, purpose: str) -> np.ndarray:
        """One for each record, strictly between 0 and 1."""
        return ((self.records(purpose) >> 12) + 0.5) * 2.0**-52


def _code(word: str) -> np.ndarray:
    return mix(np.array([zlib.crc32(word.encode(errors="replace"))], np.uint64))
