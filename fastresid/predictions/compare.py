"""Comparison of candidate fits on the same records, scale and target."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.errors import FastresidError, choose, listing, names
from fastresid.io.nonmem import open_table
from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition
from fastresid.predictions import scores
from fastresid.predictions.endpoints import EndpointFits, by_endpoint, pick_endpoint, rescaled
from fastresid.predictions.figures import comparison
from fastresid.predictions.matching.keys import Key, endpoint_columns
from fastresid.predictions.matching.match import check_agreement, match_records, names_in
from fastresid.predictions.normalised import has_error_model, normalised
from fastresid.predictions.reading.candidate import SCALES, Candidate, candidate, named, table_name
from fastresid.predictions.reading.columns import MEANINGS, TARGETS, targets_in
from fastresid.predictions.reading.records import Records, check_censoring, holder_of, refuse_doubts
from fastresid.predictions.reading.repeats import refuse_hidden_endpoints
from fastresid.predictions.reading.zeros import refuse_possible_doses
from fastresid.predictions.tables import beside, stacked

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Candidate", "Comparison", "compare"]


def compare(
    candidates: Mapping[str, Any] | Sequence[Any],
    target: str | Sequence[str] | None = None,
    *,
    match: str = "exact",
    scale: str = "linear",
    key: str | Sequence[str] | None = None,
    stratify: str | Sequence[str] | None = None,
    censored: str | None = None,
    lloq: float | str | None = None,
    units: str | None = None,
    time_units: str | None = None,
    encoding: str | None = None,
) -> "Comparison":
    """Compare two or more fits like with like, or refuse and say why.

    candidates: tables of predictions by name. Wrap one in `Candidate` to declare its scale, columns or error model.
    target: individual (conditional), population (typical) or marginal; one or several. It must be given.
    match: "exact" refuses differing record sets; "common" compares the records that all have.
    scale: "linear" or "log".
    key: columns that identify a record, in place of subject, time, endpoint and occurrence.
    stratify: columns whose combinations each get their own rows in `strata`.
    censored: a column that marks censored records, besides CENS, BLQ, BQL and censored; or COLUMN=VALUE.
    lloq: outcomes below this number, or this column, are censored.
    units, time_units: for the labels.
    """
    given = named(candidates)
    if len(given) < 2:
        raise FastresidError(f"A comparison needs two or more candidates, not {len(given)}. Add another table.")
    intersect = choose("match", match, ("exact", "common")) == "common"
    tables = _read(given, names(target), censored=censored, lloq=lloq, encoding=encoding)
    return Comparison(
        tables,
        names(target),
        scale=scale,
        key=names(key),
        strata=names(stratify),
        intersect=intersect,
        units=units,
        time_units=time_units,
    )


def _read(
    given: Mapping[str, Candidate],
    targets: list[str],
    *,
    censored: str | None,
    lloq: float | str | None,
    encoding: str | None,
) -> list[Records]:
    if not [choose("target", name, TARGETS) for name in targets]:
        raise FastresidError("Name a target: population or individual, or for a GLMM conditional, typical or marginal.")
    tables = [
        Records(name, candidate, targets, censored=censored, lloq=lloq, encoding=encoding)
        for name, candidate in given.items()
    ]
    check_censoring(tables, censored, lloq)
    return tables


def single_fit(
    table: Any,
    target: str | Sequence[str] | None,
    censored: str | None = None,
    lloq: float | str | None = None,
    encoding: str | None = None,
    **options: Any,
) -> "Comparison":
    """One fit, ready for the same displays. By default it has every target that its table has."""
    own = candidate(table)
    source = open_table(own.data, "the table", own.labels, encoding)
    targets = names(target) or targets_in(source, own.columns)
    given = {table_name(own, "fit"): dataclasses.replace(own, data=source, labels=None)}
    return Comparison(_read(given, targets, censored=censored, lloq=lloq, encoding=encoding), targets, **options)


class Comparison:
    """The result of `compare`. Its tables are `pyarrow.Table`s; all but `summary` are made when first used."""

    def __init__(
        self,
        tables: Sequence[Records],
        targets: list[str],
        *,
        scale: str = "linear",
        key: Sequence[str] = (),
        strata: Sequence[str] = (),
        intersect: bool = False,
        units: str | None = None,
        time_units: str | None = None,
    ) -> None:
        self._tables, self._strata, self.targets, self.scale = tables, strata, targets, choose("scale", scale, SCALES)
        self._endpoints = endpoint_columns(tables)
        self._key = Key(tables, key, self._endpoints) if len(tables) > 1 else None
        for name in strata:
            holder_of(name, tables)
        self._matched = matched = match_records(tables, self._key, intersect=intersect)
        if self._key:
            check_agreement(matched.common, self._key, strata)
        refuse_possible_doses(matched.common)
        for table, dropped in zip(matched.common, matched.dropped, strict=True):
            refuse_doubts(table, dropped)
        refuse_hidden_endpoints(tables, self._endpoints, key=key)
        self._fits = [
            EndpointFits(
                [t.take(index) for t in matched.common],
                targets,
                scale,
                endpoint=label,
                endpoint_columns=self._endpoints,
                units=units,
                time_units=time_units,
            )
            for label, index in by_endpoint(matched.common, self._endpoints)
        ]
        self._sums = [scores.sums_by(fits, fits.subjects) for fits in self._fits]
        self._rows = [
            scores.summary_rows(fits, sums, self._n_dropped(fits))
            for fits, sums in zip(self._fits, self._sums, strict=True)
        ]
        self.summary = pa.Table.from_pylist([row for rows in self._rows for row in rows])
        if any(has_error_model(table.candidate) for table in tables):
            _ = self.normalised  # a faulty error model is refused now

    def _n_dropped(self, fits: EndpointFits) -> dict[str, int]:
        """Of this endpoint, where the candidate can tell its endpoints apart."""
        return {
            t.name: pc.equal(label_text(t.labels(column)), fits.endpoint).true_count if column else t.n
            for t, column in zip(self._matched.dropped, self._endpoints, strict=True)
        }

    @functools.cached_property
    def differences(self) -> pa.Table:
        """Paired differences in mean squared and absolute error, with standard errors clustered by subject."""
        pairs = zip(self._fits, self._sums, strict=True)
        return pa.Table.from_pylist([row for pair in pairs for row in scores.difference_rows(*pair)])

    @functools.cached_property
    def subjects(self) -> pa.Table:
        """The measures of each subject."""
        pairs = [(fits, sums) for fits, sums in zip(self._fits, self._sums, strict=True) if fits.subject_table]
        return stacked(
            [
                t
                for fits, sums in pairs
                for t in scores.part_tables(fits, sums, fits.subjects, {"subject": fits.subject_labels})
            ]
        )

    @functools.cached_property
    def strata(self) -> pa.Table:
        """The measures of each stratum."""
        tables = []
        for fits in self._fits if self._strata else ():
            labels = {name: holder_of(name, fits.tables).labels(name) for name in self._strata}
            parts = Partition.of(list(labels.values()), fits.n)
            tables += scores.part_tables(fits, scores.sums_by(fits, parts), parts, labels)
        return stacked(tables)

    @functools.cached_property
    def normalised(self) -> pa.Table:
        """Each model's own normalised residuals, described and not ranked."""
        rows = []
        each = ((own, target, table) for own in self._fits for target in own.targets for table in own.tables)
        for fits, target, table in each:
            if (own := normalised(table, target)) and len(values := own.values[~np.isnan(own.values)]):
                row = {k: v for k, v in scores.heading(fits, target, table.name).items() if k != "scale"}
                rms = float(np.sqrt(np.mean(np.square(values))))
                row |= {"definition": own.definition, "n_records": len(values), "mean": values.mean(), "rms": rms}
                # An imported residual may not have been divided by its SD, and then 1 - RMS would mean nothing.
                declared = TARGETS[target] == "conditional" and has_error_model(table.candidate)
                rows.append(row | {"epsilon_shrinkage": 1 - rms if declared else None})
        return pa.Table.from_pylist(rows)

    def _record_table(self, k: int, table: Records, outcome: np.ndarray, more: Mapping[str, Any]) -> pa.Table:
        own = [table.roles.get("subject"), table.roles.get("time"), self._endpoints[k]]
        labels = {role: table.labels(c) for role, c in zip(("subject", "time", "endpoint"), own, strict=True) if c}
        labels |= {"subject": table.subjects()} if "subject" in table.roles else {}
        labels |= {c: table.labels(c) for c in (self._key.columns[k] if self._key else ()) if c not in own}
        results = {"observed": outcome}
        for target in self.targets:
            mean = rescaled(table.prediction(target), table.candidate.scale, self.scale)
            with np.errstate(invalid="ignore"):
                results |= {f"{target}_mean": mean, f"{target}_response_resid": outcome - mean}
            if not more and (found := normalised(table, target)):
                results[f"{target}_normalised_resid"] = found.values
        arrays = {name: pa.array(values, mask=~np.isfinite(values)) for name, values in results.items()}
        return beside({"model": table.name}, table.n, labels, arrays, more)

    @functools.cached_property
    def records(self) -> pa.Table:
        """One row for each candidate and compared record."""
        return stacked(
            [self._record_table(k, t, fits.observed, {}) for fits in self._fits for k, t in enumerate(fits.tables)]
        )

    @functools.cached_property
    def dropped(self) -> pa.Table:
        """The records that `match="common"` dropped, with their residuals and the candidates that lack them."""
        tables = []
        for k, (table, bits) in enumerate(zip(self._matched.dropped, self._matched.lacking, strict=True)):
            kinds, which = np.unique(bits, return_inverse=True)
            lacking = pa.array([names_in(kind, self._tables) for kind in kinds.tolist()], pa.string()).take(which)
            outcome = rescaled(table.outcome(), table.candidate.scale, self.scale)
            tables.append(self._record_table(k, table, outcome, {"missing_from": lacking}))
        return stacked(tables)

    @functools.cached_property
    def left_out(self) -> pa.Table:
        """How many of each candidate's rows were not compared, by reason."""
        rows = []
        for table, censored, dropped in zip(self._tables, self._matched.censored, self._matched.dropped, strict=True):
            counts = table.left_out() | {"censored in any candidate": censored, "not in every candidate": dropped.n}
            rows += [{"model": table.name, "reason": reason, "n_rows": n} for reason, n in counts.items() if n]
        return pa.Table.from_pylist(
            rows, pa.schema({"model": pa.string(), "reason": pa.string(), "n_rows": pa.int64()})
        )

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        """What was held constant."""
        first = self._fits[0]
        matched = f", the same for every candidate, matched on {self._key.words}" if self._key else ""
        subjects = "not identified, so records count as independent"
        if first.subject_table:
            table = self._matched.common[first.tables.index(first.subject_table)]
            count = first.subjects.count if len(self._fits) == 1 else Partition.of([table.subjects()], table.n).count
            subjects = f"{count:,}, by column {':'.join(name.strip() for name in table.subject_columns)}"
        targets, units = [], f", in {first.units}" if first.units else ""
        for target in self.targets:
            columns = ", ".join(names(table.roles[TARGETS[target]].strip() for table in self._tables))
            targets.append(f"{target}, {MEANINGS[TARGETS[target]]} ({columns})")
        return {
            "Records": f"{self._matched.common[0].n:,}{matched}",
            "Subjects": subjects,
            "Scale": ("natural log" if self.scale == "log" else "linear") + units,
            "Target": "; ".join(targets),
            "Residual": "observed minus predicted" + (", as proportions" if "trials" in first.tables[0].roles else ""),
        }

    def _unscored_endpoints(self) -> list[str]:
        """Those whose records are all censored or dropped."""
        seen: dict[str, None] = {}
        for table, common, column in zip(self._tables, self._matched.common, self._endpoints, strict=True):
            if column and common.n < table.n:
                seen |= dict.fromkeys(label_text(table.labels(column).unique().drop_null()).to_pylist())
        return [label for label in seen if all(label != fits.endpoint for fits in self._fits)]

    @functools.cached_property
    def notes(self) -> list[str]:
        """What a reader of the numbers must know."""
        notes = [note for rows in self._rows if (note := scores.ranking_change(rows))]
        individual = [target for target in self.targets if TARGETS[target] == "conditional"]
        if individual:
            notes.append(
                f"The {individual[0]} comparison is in-sample: each subject's effects were estimated from the records "
                "being scored, which favours the more flexible model."
            )
        for table in self._tables:
            counts = [f"{r['n_rows']:,} {r['reason']}" for r in self.left_out.to_pylist() if r["model"] == table.name]
            notes += ([f"Rows left out of {table.name}: {'; '.join(counts)}."] if counts else []) + table.notes
            if table.candidate.scale == "log" and self.scale == "linear":
                notes.append(f"{table.name} was exponentiated, which makes its predictions medians and not means.")
            if has_error_model(table.candidate) and not individual:
                notes.append(f"The error model of {table.name} is unused: it describes individual predictions only.")
        if unscored := self._unscored_endpoints():
            notes.append(f"No record of endpoint {listing(unscored)} is left to compare, so it has no scores.")
        return notes

    def shown(self) -> dict[str, pa.Table]:
        """The tables that a reader is shown, under their headings."""
        clustered = "clustered by subject" if self._fits[0].subject_table else "of independent records"
        return {
            "Summary (the subject_ columns weight each subject equally)": self.summary,
            f"Paired differences, model minus reference, with standard errors {clustered}": self.differences,
            "By stratum": self.strata,
            "Normalised residuals: each model's own yardstick, not for ranking": self.normalised,
            "Dropped records, with their residuals": self.dropped,
        }

    def plot(self, name: str, *, endpoint: object = None, **options: Any) -> "Figure":
        """A figure with a column for each candidate: residuals, observed, clusters, individuals or normalised."""
        fits = self._fits[pick_endpoint([fits.endpoint for fits in self._fits], endpoint)]
        return comparison.draw(fits, name, **options)

    def report(
        self, path: str | os.PathLike[str], covariates: str | Sequence[str] | None = None, **options: Any
    ) -> None:
        """Write one self-contained HTML page. Other options go to the individual fits."""
        comparison.write_page(
            path,
            self._fits,
            facts=self.facts,
            tables=self.shown(),
            notes=self.notes,
            covariates=names(covariates),
            options=options,
        )

    def __repr__(self) -> str:
        rows = (f"\n  {r['model']}, {r['target']}: RMSE {r['rmse']:.6g}" for r in self.summary.to_pylist())
        return f"Comparison on {self.facts['Records']}{''.join(rows)}"
