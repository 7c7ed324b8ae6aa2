"""Compares the factor levels in a study's records with those that the model names."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.binding.design import Levels, all_terms, named_levels
from fastresid.errors import FastresidError, FastresidWarning, listing, suggest
from fastresid.io.values.labels import label_text
from fastresid.io.values.partition import Partition
from fastresid.model.glmm import GLMM


class Reference(NamedTuple):
    """The level of a factor that has no coefficient, in one replicate."""

    label: str | None  # None if the replicate has no such level
    certain: bool  # whether the replicate has every named level too, so that this cannot be one of them misspelt


References = dict[str, list[Reference]]  # for each factor, one for each replicate


def _main_effects(model: GLMM) -> dict[str, list[str]]:
    return named_levels(term for term, _ in model.coefficients if len(term) == 1)


def references_of(batch: Batch) -> References:
    found: References = {}
    for column, named in _main_effects(batch.job.model).items():
        pairs = Partition.of([batch.table[column]], len(batch.table), batch.all_groups)  # of a replicate and a level
        rows = (
            pairs.first if batch.rows is None else batch.rows[np.unique(pairs.codes[batch.rows], return_index=True)[1]]
        )
        labels: list[str | None] = [None] * len(batch.status)
        counts = np.zeros(len(batch.status), int)
        texts = label_text(batch.table[column].take(rows)).to_pylist()
        for group, label in zip(batch.all_groups.at(rows).tolist(), texts, strict=True):
            if batch.levels[column].get(label) in named:
                counts[group] += 1
            else:
                labels[group] = label
        found[column] = list(map(Reference, labels, (counts == len(named)).tolist()))
    return found


def joined(lots: Sequence[References]) -> References:
    return {column: [one for lot in lots for one in lot[column]] for column in (lots[0] if lots else ())}


def judge_references(status: np.ndarray, references: References) -> None:
    """Fail a replicate whose reference level may be a named level misspelt. Each of the others stands by itself."""
    for column, found in references.items():
        certain = {one.label for one in found if one.certain and one.label is not None}
        for k, (label, _) in enumerate(found):
            if certain and label is not None and label not in certain and status[k] == OK:
                status[k] = (
                    f"invalid records: Column {column!r} has {label!r}, which has no coefficient and is not the "
                    f"reference level of other replicates. Add {column}[{label}] to the model, or correct the label."
                )
        used = dict.fromkeys(one.label for one, s in zip(found, status, strict=True) if s == OK)
        if len(labels := [repr(label) for label in used if label is not None]) > 1:
            warnings.warn(
                f"Replicates differ in the reference level of {column!r} ({listing(labels)}), and each was analysed "
                f"with its own. If these are not all reference levels, add {column}[level] or correct the labels.",
                FastresidWarning,
                stacklevel=2,
            )


def audit_named_levels(model: GLMM, files: Sequence[Levels], *, records_lost: bool) -> None:
    """Refuse a level of the model that no replicate has, unless it may have been in records that were lost."""
    # Beside an intercept, a misspelt main effect leaves two levels without a coefficient, which fails each replicate.
    has_intercept = any(not term for term, _ in model.coefficients)
    excused = _main_effects(model) if records_lost and has_intercept else {}
    for column, named in named_levels(all_terms(model)).items():
        seen = [pair for levels in files for pair in levels.get(column, {}).items()]
        for level in sorted(set(named) - {spelling for _, spelling in seen}) if seen else ():
            words = f"The model has {column}[{level}], but {level!r} occurs nowhere in {column!r}."
            if level not in excused.get(column, ()):
                raise FastresidError(f"{words} {suggest(level, dict(seen))}")
            warnings.warn(f"{words} It may be in the records that are missing.", FastresidWarning, stacklevel=2)
