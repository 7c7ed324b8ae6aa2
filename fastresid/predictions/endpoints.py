"""The matched records of one endpoint, on one scale: what every number and figure of a comparison is made from."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from fastresid.errors import FastresidError, choose
from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition
from fastresid.predictions.matching.keys import refuse_many_endpoints, refuse_rounded_subjects
from fastresid.predictions.reading.columns import TARGETS, is_residual_table, missing
from fastresid.predictions.reading.records import Records
from fastresid.predictions.reading.values import LARGEST, span
from fastresid.threads import in_threads


def rescaled(values: np.ndarray, own: str, scale: str) -> np.ndarray:
    """From a table's own scale to another. What has no value there is NaN or infinite."""
    with np.errstate(all="ignore"):
        return values if own == scale else np.log(values) if scale == "log" else np.exp(values)


def _checked(table: Records, name: str, values: np.ndarray, scale: str) -> np.ndarray:
    converted = rescaled(values, table.candidate.scale, scale)
    if converted is not values and (bad := ~(np.abs(converted) <= LARGEST)).any():
        remedy = (
            f"{np.count_nonzero(bad):,} value(s) there have no logarithm. "
            "Compare on the linear scale, or mark such records with --lloq or --censored"
        )
        table.refuse(name, bad, remedy if scale == "log" else "That is too large for a logarithm: check --logged")
    return converted


@dataclasses.dataclass
class EndpointFits:
    """Every candidate's records of one endpoint, in one order, with their outcomes and predictions on `scale`."""

    tables: list[Records]
    targets: list[str]
    scale: str
    endpoint: str | None = None
    endpoint_columns: Sequence[str | None] = ()
    units: str | None = None
    time_units: str | None = None

    def __post_init__(self) -> None:
        first = self.tables[0]
        self.n, self.names = first.n, [table.name for table in self.tables]
        self.observed = _checked(first, first.roles["observed"], first.outcome(), self.scale)
        self.predicted = {
            (target, t.name): _checked(t, t.roles[TARGETS[target]], t.prediction(target), self.scale)
            for target in self.targets
            for t in self.tables
        }
        self.cluster_word = "cluster" if is_residual_table(first.source) else "subject"
        # A NONMEM table comes first, since only it can tell a returning ID from the same subject.
        having = sorted((t for t in self.tables if "subject" in t.roles), key=lambda t: not t.titled)
        self.subject_table = having[0] if having else None
        self.time_table = next((t for t in self.tables if "time" in t.roles and t.is_numeric(t.roles["time"])), None)

    def residual(self, target: str, name: str) -> np.ndarray:
        return self.observed - self.predicted[target, name]

    @functools.cached_property
    def largest_residuals(self) -> np.ndarray:
        return np.array(list(in_threads(lambda pair: span(self.residual(*pair)), self.predicted)))

    @functools.cached_property
    def subject_labels(self) -> pa.Array:
        """For each record. Without a subject column, each record stands alone."""
        return self.subject_table.subjects() if self.subject_table else pa.arange(0, self.n)

    @functools.cached_property
    def subjects(self) -> Partition:
        return Partition.of([self.subject_labels], self.n)

    def require_subjects(self) -> Records:
        if self.subject_table is None:
            raise missing(self.tables[0].source, "subject", "subject or cluster (ID)")
        refuse_rounded_subjects(self.subject_table)
        return self.subject_table

    @functools.cached_property
    def time(self) -> np.ndarray:
        assert self.time_table
        return self.time_table.complete(self.time_table.roles["time"])

    @property
    def time_label(self) -> str:
        return f"Time ({self.time_units})" if self.time_units else "Time"

    def label(self, words: str) -> str:
        """With the scale and the units."""
        units = self.units or ("proportion" if "trials" in self.tables[0].roles else None)
        inside = " ".join(filter(None, ("log" if self.scale == "log" else None, units)))
        return f"{words} ({inside}{' scale' if inside == 'log' else ''})" if inside else words

    def title(self, words: str) -> str:
        return with_endpoint(words, self.endpoint)


def by_endpoint(
    tables: Sequence[Records], columns: Sequence[str | None]
) -> Iterator[tuple[str | None, np.ndarray | None]]:
    """Each endpoint's label and records. None stands for all records, where there is only one endpoint."""
    holder = next(((table, name) for table, name in zip(tables, columns, strict=True) if name), None)
    if holder is None:
        yield None, None
        return
    table, name = holder
    labels = table.labels(name)
    table.refuse(name, labels.is_null().to_numpy(zero_copy_only=False), "Every record needs its endpoint")
    parts = Partition.of([labels], table.n)
    refuse_many_endpoints(name, parts.count)
    for code, text in enumerate(label_text(labels.take(parts.first)).to_pylist()):
        yield text, np.flatnonzero(parts.codes == code)


def with_endpoint(words: str, endpoint: str | None) -> str:
    return words if endpoint is None else f"{words}, endpoint {endpoint}"


def pick_endpoint(known: Sequence[str | None], endpoint: object) -> int:
    """The position of the endpoint to draw, which must be named if there are several."""
    if endpoint is None and len(known) == 1:
        return 0
    if endpoint is None:
        raise FastresidError(f"Endpoints are never pooled. Choose one with endpoint=: {', '.join(map(str, known))}.")
    return known.index(choose("endpoint", str(endpoint), [name for name in known if name]))
