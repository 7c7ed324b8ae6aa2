"""Per-group totals, gathered across the batches that a group was split over."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa

from fastresid.engine.binding.batch import OK, Batch
from fastresid.io.values.labels import describe
from fastresid.io.values.partition import Partition
from fastresid.model.glmm import GLMM

NO_RECORDS = "missing records: none has all the values that the model needs"
SKIPPED = "skipped: "


class Totals(NamedTuple):
    """Arrays with a row for each group. Sums add across batches; of the statuses, the first fault stands."""

    labels: pa.Table
    sums: dict[str, Any]  # arrays, or named tuples of them
    constants: dict[str, np.ndarray]
    statuses: dict[str, np.ndarray]

    @staticmethod
    def of(batch: Batch, sums: dict[str, Any], statuses: dict[str, np.ndarray]) -> "Totals":
        sums = sums | {"n_missing": batch.n_missing, "n_records": batch.all_groups.sizes - batch.n_missing}
        constants = {key: values for key, values in parameter_counts(batch).items() if values is not None}
        return Totals(batch.labels, sums, constants, statuses | {"group": batch.status.copy()})

    def status(self, key: str) -> np.ndarray:
        """The group's own fault, or else its lack of records, or else the status under `key`."""
        group = np.where(
            (self.statuses["group"] == OK) & (self.sums["n_records"] == 0), NO_RECORDS, self.statuses["group"]
        )
        return np.where(group == OK, self.statuses.get(key, OK), group)


def merge(pieces: Iterable[Totals]) -> Totals:
    parts = list(pieces)
    labels = pa.concat_tables([part.labels for part in parts])
    fields = ((part.sums, part.constants, part.statuses) for part in parts)
    sums, constants, statuses = jax.tree.map(lambda *pieces: np.concatenate(pieces), *fields)
    groups = Partition.of(labels.columns, len(statuses["group"]))
    if groups.count == groups.n:
        return Totals(labels, sums, constants, statuses)
    merged = {}
    for key, status in statuses.items():
        merged[key] = status[groups.first]
        for group, row in groups.first_where(status != OK).items():
            merged[key][group] = status[row]
    return Totals(
        labels.take(groups.first) if labels.num_columns else labels,
        jax.tree.map(lambda values: np.add.reduceat(values, groups.first), sums),
        {key: values[groups.first] for key, values in constants.items()},
        merged,
    )


def other_parameters(model: GLMM) -> int:
    """One for each sd, correlation, family parameter and zero inflation."""
    covariances = sum(len(block.sd) + len(block.correlation or ()) for block in model.random)
    return covariances + len(model.parameters) + (model.zero_inflation is not None)


def parameter_counts(batch: Batch) -> dict[str, np.ndarray | None]:
    """What each df rule subtracts from a group's records; None where the model does not say."""
    model, none = batch.job.model, np.zeros(len(batch.status))
    fixed = batch.counts.get("n_fixed", None if isinstance(model.fixed, str) else none + len(model.fixed))
    every = batch.counts.get("n_parameters", None if fixed is None else fixed + other_parameters(model))
    return {"records": none, "fixed": fixed, "parameters": every}


def failed(status: str) -> bool:
    return status != OK and not status.startswith(SKIPPED)


def failed_groups(table: pa.Table, by: list[str]) -> dict[str, str]:
    """From a result's `status`: the name of each group that failed, and why."""
    if not any(map(failed, table["status"].unique().to_pylist())):
        return {}
    labels = table.select(by)
    return {describe(labels, row): status for row, status in enumerate(table["status"].to_pylist()) if failed(status)}


def long_table(labels: pa.Table, blocks: list[dict[str, np.ndarray | str]]) -> pa.Table:
    """One row for each group and block, a group's rows together. NaN becomes null, and counts become integers."""
    groups = max(len(labels), 1)
    columns = {name: labels[name].take(np.arange(groups).repeat(len(blocks))) for name in labels.column_names}
    for name in blocks[0]:
        values = np.stack([np.broadcast_to(block[name], groups) for block in blocks], axis=1).ravel()
        if values.dtype.kind in "OU":
            columns[name] = pa.array(values.astype(object), pa.string())
        else:
            numbers = pa.array(values, mask=np.isnan(values))
            columns[name] = numbers.cast(pa.int64()) if name == "df" or name.startswith("n_") else numbers
    return pa.table(columns)
