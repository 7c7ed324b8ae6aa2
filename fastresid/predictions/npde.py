"""Normalised prediction distribution errors: where each observation falls among its simulations."""

import functools
import os
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import special

from fastresid.engine.device.runtime import Runtime
from fastresid.errors import FailedGroupsWarning, FastresidError, names
from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition
from fastresid.kernels.npde import ranks
from fastresid.memory import pooled
from fastresid.predictions.endpoints import by_endpoint, pick_endpoint
from fastresid.predictions.figures import npde as figures
from fastresid.predictions.matching.keys import Key, endpoint_columns
from fastresid.predictions.normality import normality_tests
from fastresid.predictions.observed import read_observed, reading_notes
from fastresid.predictions.reading.candidate import candidate, table_name
from fastresid.predictions.reading.columns import missing
from fastresid.predictions.reading.records import Records
from fastresid.predictions.reading.repeats import refuse_hidden_endpoints
from fastresid.predictions.simulations import MAX_REPLICATES, Simulations
from fastresid.predictions.tables import beside
from fastresid.resources import memory_limit, whole_number
from fastresid.settings import Settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PER_SUBJECT = 1024
# Subjects are padded to the next of these sizes, so that few shapes are compiled.
_SIZES = np.array([4, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, MAX_PER_SUBJECT])
SINGULAR = "singular simulated covariance"


class _Ranks(NamedTuple):
    """For each observation."""

    below: np.ndarray  # how many of its simulations lie below it
    whitened_below: np.ndarray  # the same after decorrelation
    mean: np.ndarray  # of its simulations
    singular: np.ndarray  # whether its subject's simulated covariance is


def npde(
    observed: Any,
    simulated: Any,
    *,
    key: str | Sequence[str] | None = None,
    censored: str | None = None,
    lloq: float | str | None = None,
    seed: int = 0,
    units: str | None = None,
    time_units: str | None = None,
    device: Any = None,
    threads: int | None = None,
    encoding: str | None = None,
) -> "Npde":
    """NPD and NPDE of each observation, as in R's npde with the Cholesky decorrelation.

    Observations and simulations are whitened with the subject's simulated mean and lower Cholesky factor. The share
    of the K simulations strictly below the observation is kept within [1/2K, 1 - 1/2K] and made a normal quantile.

    observed, simulated: tables as for `compare`, or `Candidate`s. Each replicate repeats the observed rows.
    key: the columns that alignment is checked on, in place of subject, time and endpoint.
    censored, lloq: as for `compare`. A censored outcome is drawn, with `seed`, from its simulations below the limit.

    A subject whose simulated covariance is singular gets null NPDE and a `status`, and is named in a warning.
    """
    seed, runtime = whole_number("seed", seed, 0, 2**63 - 1), Runtime(Settings(device, threads))
    records, limits = read_observed(observed, censored=censored, lloq=lloq, encoding=encoding)
    subjects = _subjects(records)
    refuse_hidden_endpoints([records], endpoint_columns([records]))
    if records.is_censored().all():
        raise FastresidError(f"Every observation of {records.name} is censored, so none can be checked. Check --lloq.")
    simulations = Simulations(
        table_name(simulated, "the simulations"), candidate(simulated), records, names(key), encoding
    )
    # All replicates of a subject are needed at once, so the outcomes, and nothing else, stay in memory.
    # At 8 bytes each, they may fill a third of it.
    most = int(min(memory_limit() / 3 / 8 / records.n, MAX_REPLICATES))
    pieces, outcome = simulations.reduce(lambda replicates: replicates.outcome, most=most), records.outcome()
    if simulations.count > 1 and all(np.all(replicate == pieces[0][0]) for piece in pieces for replicate in piece):
        raise simulations.unvarying()
    if limits is not None:
        pieces = [np.concatenate(pieces)]
        outcome = _impute(pieces[0], outcome, records.is_censored(), limits, seed)
    return Npde(
        records, subjects, simulations, _rank(runtime, pieces, outcome, subjects), units=units, time_units=time_units
    )


def _subjects(records: Records) -> Partition:
    if "subject" not in records.roles:
        raise missing(records.source, "subject", "subject (ID)")
    labels, name = records.subjects(), records.roles["subject"]
    records.refuse(name, labels.is_null().to_numpy(zero_copy_only=False), "Every observation needs its subject")
    Key([records], (), endpoint_columns([records]))  # refuses IDs that NONMEM rounded into one
    subjects = Partition.of([labels], records.n)
    if subjects.sizes.max() > MAX_PER_SUBJECT:
        remedy = f"That subject has over {MAX_PER_SUBJECT:,} observations, the limit. Check the column"
        records.refuse(name, subjects.spread(subjects.sizes > MAX_PER_SUBJECT), remedy)
    return subjects


def _impute(
    simulated: np.ndarray, outcome: np.ndarray, censored: np.ndarray, limits: np.ndarray, seed: int
) -> np.ndarray:
    """The outcomes, with each censored one drawn from its own simulations below the limit.

    A draw ignores the subject's other records. Shuffling each record's simulations below the limit among themselves,
    in place, gives them the same loss of correlation, so that under the model they stay exchangeable with the data.
    """
    outcome, affected = np.where(censored, limits, outcome), np.flatnonzero(simulated.min(axis=0) < limits)
    random = np.random.default_rng([seed, zlib.crc32(outcome.tobytes())])  # each study gets its own draws
    for columns in np.array_split(affected, len(affected) * len(simulated) // 2**18 + 1):
        values = simulated[:, columns].T
        below = values < limits[columns, None]
        record, pool = np.nonzero(below)[0], values[below]
        values[below] = pool[np.argsort(record + random.random(len(pool)) / 2)]
        simulated[:, columns] = values.T
        counts = below.sum(axis=1)
        drawn = pool[np.cumsum(counts) - counts + random.integers(counts)]
        outcome[columns] = np.where(censored[columns], drawn, outcome[columns])
    return outcome


def _blocks(subjects: Partition, replicates: int, values: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The records of subjects of like size, a row each, and which of them are not padding."""
    starts, classes = np.cumsum(subjects.sizes) - subjects.sizes, np.searchsorted(_SIZES, subjects.sizes)
    sizes = np.minimum(_SIZES, (subjects.sizes.max() + 1) // 2 * 2)  # a balanced design needs next to no padding
    for size, members in ((sizes[k], np.flatnonzero(classes == k)) for k in np.unique(classes)):
        count = max(values // (size * max(replicates, size)), 1)
        for start in range(0, len(members), count):
            chosen = members[start : start + count]
            real = np.zeros((count, size), bool)
            real[: len(chosen)] = np.arange(size) < subjects.sizes[chosen, None]
            places = np.resize(starts[chosen], count)[:, None] + np.where(real, np.arange(size), 0)
            yield places if subjects.order is None else subjects.order[places], real


def _rank(runtime: Runtime, pieces: Sequence[np.ndarray], outcome: np.ndarray, subjects: Partition) -> _Ranks:
    """The kernel's results for each record."""
    bounds, n = np.cumsum([0, *map(len, pieces)]), len(outcome)
    results = _Ranks(
        below=np.empty(n, np.int32), whitened_below=np.empty(n, np.int32), mean=np.empty(n), singular=np.empty(n, bool)
    )

    def run(block: tuple[np.ndarray, np.ndarray]) -> None:
        places, real = block
        simulated = pooled(int(bounds[-1]) * places.size).reshape(-1, *places.shape)
        first, adjacent = places[0, 0], np.all(np.diff(places.ravel()) == 1)
        for piece, start in zip(pieces, bounds, strict=False):
            into = simulated[start : start + len(piece)]
            if adjacent:
                into[:] = piece[:, first : first + places.size].reshape(into.shape)
            else:
                np.take(piece, places, axis=1, out=into, mode="clip")
        *values, singular = runtime.call(ranks, (), simulated, outcome[places], real)
        for result, value in zip(results, (*values, real & singular[:, None]), strict=True):
            result[places[real]] = value[real]

    runtime.map(run, _blocks(subjects, int(bounds[-1]), 2 * runtime.block))
    return results


class Npde:
    """The result of `npde`. `table` has a row for each observation, in input order."""

    def __init__(
        self,
        records: Records,
        subjects: Partition,
        simulations: Simulations,
        ranked: _Ranks,
        *,
        units: str | None,
        time_units: str | None,
    ) -> None:
        below, whitened_below, mean, singular = ranked
        self.replicates = count = simulations.count
        self.units, self.time_units, self._below, self._singular = units, time_units, whitened_below, singular
        (endpoint,) = endpoint_columns([records])
        self._rows = dict(by_endpoint([records], [endpoint]))
        self.endpoints, time = list(self._rows), records.roles.get("time")
        self.time = records.numbers(time) if time and records.is_numeric(time) else None
        keys = {
            c: records.labels(c)
            for c in names(filter(None, (records.roles["subject"], time, endpoint, *simulations.keys)))
        }
        keys[records.roles["subject"]] = records.subjects()
        self._censored = censored = records.is_censored()
        quantile = special.ndtri(np.clip(np.arange(count + 1), 0.5, count - 0.5) / count)
        results = {
            "observed": pa.array(records.outcome(), mask=censored),
            "simulated_mean": mean,
            "npd": quantile[below],
            "npde": pa.array(quantile[whitened_below], mask=singular),
            **({"imputed": censored} if censored.any() else {}),
            "status": pa.array(["ok", SINGULAR]).take(singular.view(np.uint8)),
        }
        self.table = beside({}, records.n, {name.strip(): labels for name, labels in keys.items()}, results)
        self.facts = {
            "Records": f"{records.n:,} observations of {subjects.count:,} subjects, from {records.name}",
            "Simulations": f"{count:,} replicates from {simulations.name}, aligned on {', '.join(simulations.keys)}",
            "Method": "decorrelated within each subject by the lower Cholesky factor of its simulated covariance",
        }
        self.notes = reading_notes(records, [list(simulations.keys)])
        if censored.any():
            self.notes.append(
                f"{censored.sum():,} censored outcomes were drawn from their simulations below the limit."
            )
        # Whitening fits the simulations better than new data: a subject's j-th record gains about 2j / K in variance.
        if (excess := subjects.sizes @ (subjects.sizes + 1) / records.n / count) > 0.5 * np.sqrt(2 / records.n):
            self.notes.append(
                f"With {count:,} replicates, the NPDE of a correct model have a variance near {1 + excess:.3g}, "
                "so the tests reject too often. More replicates mend that."
            )
        if singular.any():
            self.facts["Records"] += f"; {singular.sum():,} of the observations have no NPDE"
            failed = subjects.first[singular[subjects.first]]
            reason = f"{SINGULAR}: use more replicates than a subject has observations, simulated with residual error"
            labels = label_text(records.subjects().take(failed)).to_pylist()
            warning = FailedGroupsWarning.of({f"{records.roles['subject']}={label}": reason for label in labels})
            self.notes.append(" ".join(str(warning).split()))
            warnings.warn(warning, stacklevel=3)

    @functools.cached_property
    def tests(self) -> pa.Table:
        """Of each endpoint's NPDE: mean 0, variance 1, normal shape, and the three together."""
        rows, values = [], self.table["npde"].to_numpy()
        for endpoint, own in self._rows.items():
            used = np.flatnonzero(~self._singular) if own is None else own[~self._singular[own]]
            if self._censored[used].all():  # draws from the model would pass any test of it
                used = used[:0]
            found = normality_tests(values[used], self._below[used], self.replicates)
            rows += [({} if endpoint is None else {"endpoint": endpoint}) | row for row in found]
        return pa.Table.from_pylist(rows)

    @property
    def _values(self) -> figures.NpdeValues:
        return figures.NpdeValues(self.table, self.time, self._rows, units=self.units, time_units=self.time_units)

    def plot(self, name: str = "time", *, kind: str = "npde", endpoint: object = None) -> "Figure":
        """NPDE or NPD against time or prediction, or their distribution."""
        label = self.endpoints[pick_endpoint(self.endpoints, endpoint)]
        return figures.draw(self._values, name, label, kind=kind)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page."""
        figures.write_page(path, self._values, facts=self.facts, tests=self.tests, notes=self.notes)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table.__arrow_c_stream__(requested_schema)
