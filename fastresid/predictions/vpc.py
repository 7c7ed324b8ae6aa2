"""Visual predictive checks: observed percentiles against the spread of simulated ones."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fastresid.errors import FastresidError, names
from fastresid.predictions.bins import StratumBins, bin_edges, percentiles_of_sorted
from fastresid.predictions.endpoints import by_endpoint, pick_endpoint
from fastresid.predictions.figures import vpc as figures
from fastresid.predictions.matching.keys import endpoint_columns
from fastresid.predictions.observed import read_observed, reading_notes
from fastresid.predictions.reading.candidate import Candidate, finite, named, table_name
from fastresid.predictions.reading.columns import missing
from fastresid.predictions.reading.records import Records
from fastresid.predictions.reading.repeats import refuse_hidden_endpoints
from fastresid.predictions.simulations import Replicates, Simulations
from fastresid.predictions.tables import beside

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PERCENTILES = 9
_MOST_STATISTICS = 1 << 26  # over all replicates and bins: half a gigabyte


def vpc(
    observed: Any,
    simulated: Any,
    *,
    bins: int | Sequence[float] | None = None,
    x: str | None = None,
    stratify: str | Sequence[str] | None = None,
    percentiles: Sequence[float] = (5, 50, 95),
    interval: float = 0.9,
    prediction_corrected: bool = False,
    key: str | Sequence[str] | None = None,
    censored: str | None = None,
    lloq: float | str | None = None,
    units: str | None = None,
    time_units: str | None = None,
    encoding: str | None = None,
) -> "Vpc":
    """Percentiles of the observations in bins of time, with the band that the simulations give each. All are type 7.

    simulated: a table whose replicates repeat the observed rows, or a mapping from names to several such tables.
    bins: their number, or their edges. By default one for each sampling time, or else up to ten of like counts.
    x: the observed table's column to bin, in place of time.
    stratify: columns of the observed table.
    interval: the share of the replicates that a band covers.
    prediction_corrected: scale each outcome by its bin's median PRED over its own PRED (Bergstrand and others 2011).
    key: the columns that alignment is checked on, in place of subject, time and endpoint.
    censored, lloq: as for `compare`. An observed percentile that would need a censored outcome is null, and the
        share of records below the limit is checked too.
    """
    shares = np.unique([finite("A percentile", p) / 100 for p in np.atleast_1d(percentiles).tolist()])
    if not (1 <= len(shares) <= MAX_PERCENTILES and shares[0] >= 0 and shares[-1] <= 1):
        raise FastresidError(f"Give from 1 to {MAX_PERCENTILES} percentiles between 0 and 100, as 5,50,95.")
    if not 0 < finite("interval", interval) < 1:
        raise FastresidError(f"interval is {interval:g}, but must be between 0 and 1, as 0.9.")
    if prediction_corrected and lloq is not None:
        raise FastresidError("Prediction correction cannot place censored outcomes. Use it or --lloq, not both.")
    records, limits = read_observed(observed, censored=censored, lloq=lloq, encoding=encoding)
    if (x := x or records.roles.get("time")) is None:
        raise missing(records.source, "time", "time")
    (endpoint,) = endpoint_columns([records])
    refuse_hidden_endpoints([records], [endpoint], names(stratify))
    labels = {"endpoint": records.labels(endpoint)} if endpoint and list(by_endpoint([records], [endpoint])) else {}
    labels |= {name: records.labels(name) for name in names(stratify) if name != endpoint}
    binned = StratumBins(
        records.complete(x), bin_edges(records.complete(x), bins), labels, has_endpoint=endpoint is not None
    )
    candidates = [Simulations(*pair, records, names(key), encoding) for pair in _candidates(simulated).items()]
    return Vpc(
        records,
        limits,
        binned,
        candidates,
        shares=shares,
        interval=interval,
        corrected=prediction_corrected,
        x=x,
        units=units,
        time_units=time_units,
    )


def _candidates(simulated: Any) -> dict[str, Candidate]:
    """A mapping of tables is several candidates; a mapping of arrays is one table."""

    def is_table(value: Any) -> bool:
        return isinstance(value, Candidate | str | os.PathLike | Mapping) or hasattr(value, "columns")

    several = isinstance(simulated, Mapping) and simulated and all(map(is_table, simulated.values()))
    return named(simulated if several else {table_name(simulated, "simulated"): simulated})


class Vpc:
    """The result of `vpc`. `table` has a row for each candidate, stratum, bin and statistic."""

    def __init__(
        self,
        records: Records,
        limits: np.ndarray | None,
        binned: StratumBins,
        candidates: Sequence[Simulations],
        *,
        shares: np.ndarray,
        interval: float,
        corrected: bool,
        x: str,
        units: str | None,
        time_units: str | None,
    ) -> None:
        self._records, self._limits, self._shares, self._alone = records, limits, shares, len(candidates) == 1
        self.binned, self.interval, self.corrected, self.x_name = binned, interval, corrected, x.strip()
        self.units, self.time_units = units, time_units
        self.endpoints = list(dict.fromkeys(binned.endpoints))
        self.statistics = [f"p{100 * share:g}" for share in shares] + ([] if limits is None else ["below_lloq"])
        self.limits = None if limits is None else self._limit_of_bins(limits)
        self.notes = reading_notes(records, [list(own.keys) for own in candidates])
        if outside := records.n - len(binned.inside):
            self.notes.append(f"{outside:,} observations lie outside the bins, and are left out.")
        self.observed: dict[str, np.ndarray] = {}  # of the records in the bins, as drawn
        # For each candidate, by statistic and bin: observed, and the low, middle and high of the simulated.
        self.numbers = {own.name: self._check(own) for own in candidates}
        self.table = pa.concat_tables(map(self._table, self.numbers))
        self.facts = {
            "Records": f"{len(binned.inside):,} observations, from {records.name}",
            "Simulations": "; ".join(f"{own.name}, {own.count:,} replicates" for own in candidates),
            "Bins": f"{self.x_name} cut at {', '.join(f'{edge:.4g}' for edge in binned.edges)}, closed on the left",
            "Percentiles": f"R's type 7; a band holds the middle {100 * interval:g}% of the replicates",
        }
        outside = self.table["outside"].drop_null().to_numpy()
        self.facts["Outside"] = f"{outside.sum():,} of {len(outside):,} observed statistics lie outside their bands"
        if lacking := self.table["outside"].null_count:
            self.facts["Outside"] += f"; {lacking:,} more could not be computed"
            total = len(self.numbers) * binned.count * len(shares)
            self.notes.append(f"{lacking:,} of {total:,} observed percentiles are below the limit, and not checked.")
        if corrected:
            self.facts["Correction"] = "each outcome is scaled by its bin's median PRED over its own PRED"
        if limits is not None:
            self.facts["Censoring"] = (
                f"{records.is_censored()[binned.inside].sum():,} outcomes rank below all measured ones; "
                "a percentile that needs one of them is empty"
            )

    def _limit_of_bins(self, limits: np.ndarray) -> np.ndarray:
        """Ranking censored outcomes below the measured ones is right only under one limit."""
        binned = self.binned
        stratum, inside = binned.stratum[binned.of_record], limits[binned.inside]
        own = inside[np.unique(stratum, return_index=True)[1]]
        if (other := inside != own[stratum]).any():
            k = np.argmax(other)
            raise FastresidError(
                f"One stratum has limits of {own[stratum[k]]:g} and {inside[k]:g}. Stratify by the limit too."
            )
        return own[binned.stratum]

    def _correct(self, outcome: np.ndarray, prediction: np.ndarray, typical: np.ndarray, name: str) -> np.ndarray:
        """To the bin's median of `typical`. On the log scale, the ratio is a difference."""
        median = np.zeros(self._records.n)
        median[self.binned.inside] = self.binned.medians(typical)[self.binned.of_record]
        if self._records.candidate.scale == "log":
            return outcome + (median - prediction)
        if (lowest := prediction.min()) < 0:
            raise FastresidError(
                f"{name} has a PRED of {lowest:g}, which cannot scale an outcome. If it is a log, use --logged."
            )
        return outcome * np.divide(median, prediction, out=np.ones(prediction.shape), where=prediction > 0)

    def _check(self, simulations: Simulations) -> np.ndarray:
        records, binned, limits = self._records, self.binned, self._limits
        outcome, typical = records.outcome(), None
        own = self.corrected and "typical" in simulations.roles
        if self.corrected:
            typical = self._typical(simulations)
            outcome = self._correct(outcome, typical, typical, records.name)

        def statistics(values: np.ndarray) -> np.ndarray:
            found = binned.percentiles(values, self._shares)
            return found if limits is None else np.concatenate([found, binned.shares(values < limits)[:, None]], axis=1)

        def reduce(piece: Replicates) -> np.ndarray:
            if typical is None:
                return statistics(piece.outcome)
            prediction = typical if piece.prediction is None else piece.prediction
            return statistics(self._correct(piece.outcome, prediction, typical, simulations.name))

        most = _MOST_STATISTICS // (binned.count * len(self.statistics))
        replicates = np.moveaxis(np.concatenate(simulations.reduce(reduce, predictions=own, most=most)), 0, -1)
        if not np.ptp(replicates, axis=-1).any():
            raise simulations.unvarying()
        band = percentiles_of_sorted(np.sort(replicates), np.array([1 - self.interval, 1, 1 + self.interval]) / 2)
        censored = records.is_censored()
        self.observed[simulations.name] = np.where(censored, np.nan, outcome)[binned.inside]
        return np.concatenate([statistics(np.where(censored, -np.inf, outcome)[None]), np.moveaxis(band, -1, 0)])

    def _typical(self, simulations: Simulations) -> np.ndarray:
        """The PRED that corrects the observations. It belongs to a model, so several candidates each bring theirs."""
        records = self._records
        first = simulations.first_predictions() if "typical" in simulations.roles else None
        if self._alone and "typical" in records.roles:
            typical = records.complete(records.roles["typical"])
            # Replicates whose PRED differ vary the estimates, and only the observed table has the fitted ones.
            if (
                first is not None
                and np.array_equal(first[0], first[-1])
                and not np.allclose(first[0], typical, rtol=1e-3, atol=0)
            ):
                typical = first[0]
                self.notes.append(
                    f"The PRED of {records.name} is not that of {simulations.name}, the model being checked. "
                    f"The PRED of {simulations.name} corrects both."
                )
        elif first is not None:
            # Where the replicates vary the estimates, no one of them speaks for the model.
            typical = first[0] if np.array_equal(first[0], first[-1]) else simulations.mean_prediction()
        else:
            raise missing(simulations.source, "population", "population prediction (PRED) to correct by")
        if records.candidate.scale == "linear" and (zeros := np.count_nonzero(typical[self.binned.inside] == 0)):
            self.notes.append(
                f"{zeros:,} observations have a PRED of 0 under {simulations.name}, and are not corrected."
            )
        return typical

    def _table(self, model: str) -> pa.Table:
        binned, count = self.binned, len(self.statistics)
        place = np.repeat(np.arange(binned.count), count)
        observed, low, median, high = (values.T.ravel() for values in self.numbers[model])
        labels = {name: binned.labels[name].take(binned.stratum[place]) for name in binned.labels.column_names}
        results = {
            "bin_low": binned.edges[binned.bin[place]],
            "bin_high": binned.edges[binned.bin[place] + 1],
            "bin_median": binned.middle[place],
            "n_records": binned.sizes[place],
            "statistic": self.statistics * binned.count,
            "observed": pa.array(observed, mask=np.isnan(observed)),
            "simulated_low": low,
            "simulated_median": median,
            "simulated_high": high,
            "outside": pa.array((observed < low) | (observed > high), mask=np.isnan(observed)),
        }
        return beside({"model": model}, len(place), labels, results)

    @property
    def _values(self) -> figures.VpcValues:
        return figures.VpcValues(
            binned=self.binned,
            statistics=self.statistics,
            numbers=self.numbers,
            observed=self.observed,
            limits=self.limits,
            interval=self.interval,
            corrected=self.corrected,
            x_name=self.x_name,
            units=self.units,
            time_units=self.time_units,
        )

    def plot(self, name: str = "percentiles", *, endpoint: object = None, log_y: bool = False) -> "Figure":
        """The percentiles, or the share below_lloq, with a column for each candidate and a row for each stratum."""
        label = self.endpoints[pick_endpoint(self.endpoints, endpoint)]
        return figures.draw(self._values, name, label, log_y=log_y)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page."""
        figures.write_page(path, self._values, facts=self.facts, table=self.table, notes=self.notes)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table.__arrow_c_stream__(requested_schema)
