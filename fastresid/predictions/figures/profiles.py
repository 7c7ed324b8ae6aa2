"""A subject's predictions as a curve in time, which is broken at each reset and long gap."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition
from fastresid.predictions.endpoints import EndpointFits, rescaled
from fastresid.predictions.reading.columns import first_of
from fastresid.predictions.reading.records import Records
from fastresid.predictions.reading.rows import EVID_RESET, Kind

# A gap is long if it exceeds both multiples. Sampling that slows down steadily has none.
_TIMES_MEDIAN, _TIMES_NEIGHBOUR = 5, 10


def _among(labels: pa.Array, wanted: pa.Array) -> np.ndarray:
    return np.flatnonzero(pc.is_in(labels, wanted).to_numpy(zero_copy_only=False))


def _restarts(time: np.ndarray) -> bool:
    """Whether time goes back between rising runs, as it does for occasions and seldom in an unsorted table."""
    back = np.flatnonzero(np.diff(time) < 0) + 1
    return len(back) > 0 and np.diff(back, prepend=0, append=len(time)).min() > 1


def _long_gaps(time: np.ndarray) -> np.ndarray:
    """The positions in sorted times that come after one."""
    gaps = np.diff(time)
    after = np.flatnonzero(gaps > 0)
    if len(after) < 2:
        return after[:0]
    gaps = gaps[after]
    padded = np.pad(gaps, 1, constant_values=np.inf)
    median = np.quantile(gaps, 0.5, method="lower")
    return after[(gaps > _TIMES_MEDIAN * median) & (gaps > _TIMES_NEIGHBOUR * np.minimum(padded[:-2], padded[2:]))] + 1


def _broken(time: np.ndarray, values: np.ndarray, occasion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In order of occasion and time, with NaN wherever the line must stop."""
    order = np.lexsort((time, occasion))
    time, values = time[order], values[order]
    starts = np.flatnonzero(np.diff(occasion[order])) + 1
    gaps = [start + _long_gaps(piece) for start, piece in zip([0, *starts], np.split(time, starts), strict=True)]
    breaks = np.concatenate([starts, *gaps])
    return np.insert(time, breaks, np.nan), np.insert(values, breaks, np.nan)


class Profiles:
    """One candidate's curves, for the subjects of some of an endpoint's records."""

    def __init__(self, fits: EndpointFits, table: Records, records: np.ndarray) -> None:
        self._fits, self._table = fits, table
        self._rows = None  # all rows of those subjects
        if {"subject", "time"} <= table.roles.keys() and table.is_numeric(table.roles["time"]):
            self._rows = table.at(_among(table.at(None).subjects(), table.take(records).subjects()))

    def _predictions_only(self, rows: Records) -> np.ndarray:
        """Which rows are of this endpoint, and are there only for their prediction."""
        fits, table, kinds = self._fits, self._table, rows.own(rows.kinds)
        column = fits.endpoint_columns[fits.tables.index(table)] if fits.endpoint is not None else None
        found = np.flatnonzero((kinds == Kind.FLAGGED) | (kinds == Kind.MISSING_OUTCOME))
        if fits.endpoint is not None and column is None:
            return found[:0]
        # With one endpoint, rows that carry another's label are of a compartment that was never observed.
        for name in [column] if column else table.endpoints:
            own = label_text(table.take(np.zeros(1, int)).labels(name))
            found = found[_among(label_text(rows.take(found).labels(name)), own)]
        return found

    def _occasions(self, rows: Records, time: np.ndarray, records: np.ndarray) -> np.ndarray:
        """A number for each of a subject's rows, which changes at each reset."""
        reset = rows.numbers(rows.markers.evid) >= EVID_RESET if rows.markers.evid else np.zeros(rows.n, bool)
        name = first_of(rows.source, "OCC", "occasion", "PERIOD")
        if rows.titled or (not name and _restarts(time[np.sort(records)])):
            reset[1:] |= time[1:] < time[:-1]
        labels = [pa.array(np.cumsum(reset)), *([rows.labels(name)] if name else [])]
        return Partition.of(labels, rows.n).codes

    def curve(self, target: str, records: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Times and predictions through some of one subject's records, which are drawn at x."""
        values = self._fits.predicted[target, self._table.name][records]
        if self._rows is None:
            back = np.diff(x, prepend=x[0]) < 0
            return _broken(x, values, np.cumsum(back) if _restarts(x) else np.zeros(len(x), int))
        own = self._table.take(records)
        rows = self._rows.take(_among(self._rows.subjects(), own.subjects()))
        assert rows.rows is not None and own.rows is not None
        time, places = rows.numbers(rows.roles["time"]), np.searchsorted(rows.rows, own.rows)
        predicted = rescaled(rows.prediction(target), rows.candidate.scale, self._fits.scale)
        extra = self._predictions_only(rows)
        extra = extra[np.isfinite(time[extra]) & np.isfinite(predicted[extra])]
        occasion = self._occasions(rows, time, places)[np.append(places, extra)]
        return _broken(np.append(x, time[extra]), np.append(values, predicted[extra]), occasion)
