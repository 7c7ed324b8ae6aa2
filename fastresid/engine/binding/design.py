"""The values of a model's terms, from the columns of a batch."""

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from fastresid.engine.binding.cells import Cells
from fastresid.errors import FastresidError, listing, suggest
from fastresid.io.values.labels import comparable, label_text
from fastresid.io.values.partition import Partition
from fastresid.kernels.families.domains import FINITE
from fastresid.memory import pooled
from fastresid.model.glmm import GLMM
from fastresid.model.terms import Term, Variable

Levels = dict[str, dict[str, str | None]]  # column -> observed label -> the model's spelling of it, if it has one


def all_terms(model: GLMM) -> list[Term]:
    return [term for term, _ in model.coefficients] + [term for block in model.random for term in block.parsed_terms]


def named_levels(terms: Iterable[Term]) -> dict[str, list[str]]:
    levels: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for column, level in (part for term in terms for part in term):
        if level is not None:
            levels[column][level] = None
    return {column: list(names) for column, names in levels.items()}


def _main_effects(model: GLMM) -> dict[str, list[str]]:
    return named_levels(term for term, _ in model.coefficients if len(term) == 1)


def _uncovered(column: str, lacking: list[str]) -> str:
    return (
        f"Column {column!r} has levels {listing(map(repr, lacking))} with no coefficient, but only the reference level "
        f"may lack one. Add {column}[level] for the others, or correct the labels."
    )


def audit_levels(model: GLMM, seen: Levels, *, new: bool = False) -> None:
    """Refuse a level that occurs nowhere in the input, or a main effect with more than one reference level.

    `new` records need not have every level, so long as the model names all that they have: none is then misspelt.
    """
    for column, named in named_levels(all_terms(model)).items():
        observed = seen.get(column, {})
        unnamed = [label for label, level in observed.items() if level is None]
        for level in sorted(set(named) - set(observed.values())) if (unnamed if new else observed) else ():
            near = suggest(level, observed)
            if new:
                near += f" If {unnamed[0]!r} is the reference level, give {column}[{unnamed[0]}] a coefficient of 0."
            raise FastresidError(f"The model has {column}[{level}], but {level!r} occurs nowhere in {column!r}. {near}")
    for column, named in _main_effects(model).items():
        lacking = [label for label, level in seen.get(column, {}).items() if level not in named]
        if len(lacking) > 1:
            raise FastresidError(_uncovered(column, lacking))


class Design:
    def __init__(self, model: GLMM, cells: Cells) -> None:
        self.model, self.cells = model, cells
        self.levels: Levels = {}
        self._factors: dict[str, Partition] = {}
        self._codes: dict[Variable, int] = {}
        self._checked: dict[str, np.ndarray] = {}
        for column, named in named_levels(all_terms(model)).items():
            labels = cells.labels(column)
            factor = self._factors[column] = Partition.of([labels], cells.n)
            observed = label_text(labels.take(factor.first)).to_pylist()
            code = {label: k for k, label in enumerate(observed)}
            spellings = comparable(pa.array(named, pa.string()), labels.type).to_pylist()
            found = {text: level for level, text in zip(named, spellings, strict=True) if text in code}
            self._codes |= {Variable(column, level): code[text] for text, level in found.items()}
            self.levels[column] = {label: found.get(label) for label in observed if label is not None}

    def _part(self, part: Variable) -> np.ndarray:
        if part.level is not None:
            return self._factors[part.column].codes == self._codes.get(part, -1)
        if part.column not in self._checked:
            self._checked[part.column] = self.cells.numbers(part.column, "a predictor", FINITE)
        return self._checked[part.column]

    def values(self, term: Term, *, compact: bool = False) -> np.ndarray | None:
        """None for the intercept. If `compact`, an indicator is boolean."""
        if not term:
            return None
        values = functools.reduce(np.multiply, map(self._part, term))
        return values if compact else values.astype(np.float64, copy=False)

    def forget_levels_outside(self, rows: np.ndarray) -> None:
        """A label whose records are all left out, or have failed their group, must not count against the input."""
        for column, factor in self._factors.items():
            used = np.flatnonzero(np.bincount(factor.codes[rows], minlength=factor.count))
            kept = label_text(self.cells.table[column].take(factor.first[used])).to_pylist()
            self.levels[column] = {k: v for k, v in self.levels[column].items() if v is not None or k in kept}

    def forbid_uncovered(self, groups: Partition) -> None:
        """Note the records of a group that has a second level without a coefficient."""
        for column, named in _main_effects(self.model).items():
            lacking = [label for label, level in self.levels[column].items() if level not in named]
            if len(lacking) > 1:
                codes = self._factors[column].codes
                bare = ~np.isin(codes, [self._codes.get(Variable(column, level), -1) for level in named])
                bare &= self.cells.table[column].is_valid().to_numpy()
                bare &= True if self.cells.missing is None else ~self.cells.missing
                rows = bare & (codes != groups.spread(groups.max(np.where(bare, codes, -1))))
                self.cells.faults.append(
                    (rows, functools.partial(lambda words, *_: words, _uncovered(column, lacking)))
                )

    def fixed(self, groups: Partition, coefficients: Mapping[Term, Any]) -> np.ndarray:
        """The fixed predictor. Each coefficient is a number, or an array with one for each group."""
        if isinstance(self.model.fixed, str):
            return self.cells.for_kernels(self.model.fixed, "the linear predictor", FINITE)
        eta = pooled(self.cells.n)
        eta[:] = self.cells.numbers(self.model.offset, "an offset", FINITE) if self.model.offset else 0.0
        # The levels of one factor share a look-up table, so a factor costs the same however many it has.
        tables: dict[tuple[str, Term], dict[Variable, Any]] = collections.defaultdict(dict)
        for term, beta in coefficients.items():
            if level := next((part for part in term if part.level is not None), None):
                tables[level.column, tuple(part for part in term if part != level)][level] = beta
            else:
                _add(eta, groups.spread(beta) if np.ndim(beta) else beta, self.values(term))
        for (column, rest), betas in tables.items():
            factor, varies = self._factors[column], any(map(np.ndim, betas.values()))
            table = np.zeros((len(betas) + 1, groups.count if varies else 1))  # the last row is for the reference
            place = np.full(factor.count + 1, len(betas))  # the last entry takes levels that this batch lacks
            for k, (level, beta) in enumerate(betas.items()):
                table[k], place[self._codes.get(level, -1)] = beta, k
            values = table[factor.spread(place[:-1]), groups.codes] if varies else factor.spread(table[place[:-1], 0])
            _add(eta, values, self.values(rest))
        return eta


def _add(eta: np.ndarray, beta: Any, values: np.ndarray | None) -> None:
    eta += beta if values is None else beta * values
