"""The tables of a comparison. All follow from three sums per subject or stratum."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastresid.io.values.partition import Partition
from fastresid.predictions.endpoints import EndpointFits
from fastresid.predictions.tables import beside
from fastresid.threads import in_threads


class ErrorSums(NamedTuple):
    """Sums of residuals, for each subject or stratum."""

    squared: np.ndarray
    absolute: np.ndarray
    plain: np.ndarray


Sums = dict[tuple[str, str], ErrorSums]  # by target and model


def sums_by(fits: EndpointFits, parts: Partition) -> Sums:
    def add(pair: tuple[str, str]) -> ErrorSums:
        residual = fits.residual(*pair)  # overwritten twice below, to spare two copies
        plain = parts.sum(residual)
        absolute = parts.sum(np.abs(residual, out=residual))
        return ErrorSums(squared=parts.sum(np.square(residual, out=residual)), absolute=absolute, plain=plain)

    return dict(zip(fits.predicted, in_threads(add, fits.predicted), strict=True))


def measures(means: Iterable[Any], prefix: str = "") -> dict[str, Any]:
    """From the means that the fields of `ErrorSums` give, in their order."""
    squared, absolute, plain = means
    return {f"{prefix}rmse": np.sqrt(squared), f"{prefix}mae": absolute, f"{prefix}mean_resid": plain}


def heading(fits: EndpointFits, target: str, model: str) -> dict[str, Any]:
    endpoint = {} if fits.endpoint is None else {"endpoint": fits.endpoint}
    return {"model": model, "target": target, **endpoint, "scale": fits.scale}


def summary_rows(fits: EndpointFits, sums: Sums, dropped: Mapping[str, int]) -> list[dict[str, Any]]:
    rows, known = [], fits.subject_table is not None
    for (target, model), totals in sums.items():
        counts = {"n_records": fits.n, "n_dropped": dropped[model]}
        row = heading(fits, target, model) | counts | measures(total.sum() / fits.n for total in totals)
        if known:
            equally = measures(((total / fits.subjects.sizes).mean() for total in totals), "subject_")
            row |= {"n_subjects": fits.subjects.count} | equally
        rows.append(row)
    return rows


def part_tables(fits: EndpointFits, sums: Sums, parts: Partition, labels: Mapping[str, pa.Array]) -> list[pa.Table]:
    """One row for each subject or stratum."""
    first = {name: values.take(parts.first) for name, values in labels.items()}
    return [
        beside(
            heading(fits, *pair),
            parts.count,
            first,
            {"n_records": parts.sizes} | measures(t / parts.sizes for t in totals),
        )
        for pair, totals in sums.items()
    ]


def difference_rows(fits: EndpointFits, sums: Sums) -> list[dict[str, Any]]:
    """Model minus reference, with the sandwich standard error of a mean over G independent subjects.

    Its square is G / (G - 1) * sum((D_g - n_g * mean)²) / n², where D_g is subject g's total difference.
    """
    rows, sizes, count = [], fits.subjects.sizes, fits.subjects.count
    for target, (reference, model) in itertools.product(fits.targets, itertools.combinations(fits.names, 2)):
        row = {"model": model, "reference": reference} | heading(fits, target, model)
        ours, theirs = sums[target, model], sums[target, reference]
        for name, totals in (("mse", ours.squared - theirs.squared), ("mae", ours.absolute - theirs.absolute)):
            mean = totals.sum() / fits.n
            deviations = (totals - sizes * mean) / fits.n
            error = np.sqrt(count / (count - 1)) * np.hypot.reduce(deviations) if count > 1 else None
            row |= {f"{name}_difference": mean, f"{name}_se": error}
        rows.append(row)
    return rows


def ranking_change(rows: Sequence[Mapping[str, Any]]) -> str | None:
    """From one endpoint's summary rows, a sentence if two models swap places between targets."""
    scores: dict[str, dict[str, float]] = {}
    for row in rows:
        scores.setdefault(row["target"], {})[row["model"]] = row["rmse"]
    signs = np.array([np.sign(np.subtract.outer(*[list(by_model.values())] * 2)) for by_model in scores.values()])
    if not np.any((signs > 0).any(axis=0) & (signs < 0).any(axis=0)):
        return None
    orders = (f"{target}: {' < '.join(sorted(rmse, key=rmse.__getitem__))}" for target, rmse in scores.items())
    where = f" for endpoint {rows[0]['endpoint']}" if "endpoint" in rows[0] else ""
    return f"The ranking by RMSE changes with the target{where} ({'; '.join(orders)})."
