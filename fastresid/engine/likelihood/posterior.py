"""The random effects of a sample given its outcomes, and the means of `kernels.likelihood.means` under them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fastresid.engine.device.runtime import per_record
from fastresid.engine.execution.blocks import Sums, finish, solve
from fastresid.engine.execution.layout import Block, Layout
from fastresid.engine.execution.modes import highest_modes
from fastresid.engine.likelihood import quadrature, rules
from fastresid.engine.likelihood.sample import Sample, Values
from fastresid.kernels.block import Stage
from fastresid.kernels.families.base import has_one_mode
from fastresid.kernels.likelihood.means import Pairs, Shapes, Terms, given_terms, pair_means, posterior_means, shapes_of
from fastresid.kernels.modes import Found, Solver
from fastresid.kernels.scene import Finished
from fastresid.memory import pooled


class _Means(Sums):
    """Keeps all that a stage gives, by record and by cluster. The sample is sorted by cluster."""

    def __init__(self, stage: Stage, inputs: Any, sample: Sample, columns: int) -> None:
        super().__init__(stage, inputs, sample.factors[0].clusters if sample.factors else sample.groups)
        self.sizes, self.values = (*quadrature.usual_sizes(sample.job), 0), [pooled(sample.n) for _ in range(columns)]

    def collect(self, layout: Layout | None, block: Block, finished: Finished) -> None:
        for whole, part in zip(self.values, finished.by_record, strict=True):
            whole[block.spans.records] = part[: block.n]
        clusters = block.spans.clusters[0]
        by_cluster = jax.tree.map(lambda x: x[: clusters.stop - clusters.start], finished.by_cluster)
        self._pieces[block.spans.records.start] = by_cluster

    def joined(self) -> Any:
        pieces = (self._pieces[start] for start in sorted(self._pieces))
        return self.values, jax.tree.map(lambda *x: np.concatenate(x), *pieces)


def _in_order(parts: list[Any], places: list[np.ndarray]) -> Any:
    order = np.argsort(np.concatenate(places))
    return jax.tree.map(lambda *x: np.concatenate(x)[order], *parts)


class Posterior:
    """The lead factor is integrated over, unless it is long. All other factors are held at their modes.

    The sample's offset is its whole fixed predictor, and its records are sorted by the lead factor's clusters.
    """

    def __init__(self, sample: Sample, roots: list[np.ndarray], lead: int) -> None:
        job, self.sample = sample.job, sample
        values = Values(np.empty((0, 0)), roots, {})
        self._inner = inner = dataclasses.replace(sample, x=[], factors=[])
        self.lead = lead if sample.factors and len(sample.factors[lead].z) in rules.LADDERS else None
        self._wide = self.lead is not None and len(roots) == 1 and not has_one_mode(job.family, job.link)
        self._effects, self._found = sample.effects(values), list[Found]()
        # The modes of the usual model are found in the same trip as its first means.
        if roots and (len(roots) > 1 or self.lead is None or self._wide):
            self._found = highest_modes(inner.load(values), self._effects, sample.groups, curvature=self._wide)[0]
        inner.offset = sum((self.shift(k) for k in range(len(roots)) if k != self.lead), sample.offset)
        inner.factors = [] if self.lead is None else [sample.factors[lead]]
        self._values = values._replace(roots=[] if self.lead is None else [roots[lead]])

    @property
    def u(self) -> list[np.ndarray]:
        """Each factor's standardised modes; NaN where they were not found."""
        return [np.where(found.converged, found.u, np.nan) for found in self._found]

    def shift(self, k: int) -> np.ndarray:
        """What factor k's modes add to each record's predictor."""
        return self.sample.factors[k].shift(self._effects[k].root.times(self._found[k].u))

    @property
    def eta(self) -> np.ndarray:
        """The predictor at the modes."""
        return self._inner.offset if self.lead is None else self._inner.offset + self.shift(self.lead)

    @property
    def held(self) -> np.ndarray:
        """The part of the predictor that is not integrated over."""
        return self._inner.offset

    def _means(self, stage: Stage, columns: int, nodes: int, inputs: Callable[[Any, Any], Any]) -> Any:
        """`inputs` takes a rule, and the records that it is for or else None."""
        sample, values = self._inner, self._values
        if self.lead is None:
            last = _Means(stage, inputs(None, None), sample, columns)
            finish(sample.load(values), last)
            return last.joined()
        if not self._found:
            last = _Means(stage, inputs(rules.normal(len(sample.factors[0].z), nodes), None), sample, columns)
            self._found = solve(sample.load(values), self._effects, sample.groups, Solver("climb"), last)[0]
            return last.joined()
        found, clusters = self._found[self.lead], sample.factors[0].clusters
        usual = [(rules.normal(len(found.u), nodes), np.ones(clusters.count, bool))]
        done, records, places = [], [], []
        for rule, chosen in quadrature.fitting_rules(found, nodes) if self._wide else usual:
            rows = None if chosen.all() else np.flatnonzero(clusters.spread(chosen))
            own = sample if rows is None else sample.only(rows)
            last = _Means(stage, inputs(rule, rows), own, columns)
            centred = own.effects(values)[0]._replace(start=found.u if rows is None else found.u[:, chosen])
            solve(own.load(values), [centred], own.groups, Solver("stay"), last)
            if rows is None:
                return last.joined()
            done.append(last.joined())
            records.append(rows)
            places.append(np.flatnonzero(chosen))
        by_record, by_cluster = zip(*done, strict=True)
        return _in_order(list(by_record), records), _in_order(list(by_cluster), places)

    def means(self, nodes: int, *, tails: bool) -> tuple[Terms, list[Shapes]]:
        """With so many nodes on each axis. A factor that is not integrated over has the shapes of its modes."""
        if self.lead is not None and len(self._effects) == 1 and not self._wide:
            self._found = []  # climbing again costs less than compiling a kernel that does not
        leaves, form = jax.tree.flatten(given_terms(self.sample.job.family, self.sample.d, tails=tails))
        columns, shapes = self._means(Stage(posterior_means, (tails,)), len(leaves), nodes, lambda rule, _: rule)
        terms = jax.tree.unflatten(form, columns)
        return terms, [shapes if k == self.lead else _shapes_at_modes(u) for k, u in enumerate(self.u)]

    def pairs(self, nodes: int, pairs: Pairs) -> np.ndarray:
        """As `pair_means`, for cells within the lead factor's clusters."""

        def inputs(rule: Any, rows: np.ndarray | None) -> Any:
            return rule, pairs if rows is None else per_record(lambda x: x[rows], pairs)

        return self._means(Stage(pair_means), 1, nodes, inputs)[0][0]


def _shapes_at_modes(u: np.ndarray) -> Shapes:
    """A long effect has too many parameters to allow for each, so its total variance stands for them all."""
    if len(u) in rules.LADDERS:
        return shapes_of(u, np.exp)
    bumps = np.reshape([shapes_of([row], np.exp).bumps for row in u], (len(u), 2, -1)).sum(axis=0) / len(u) ** 0.5
    return Shapes([(u * u - 1).sum(axis=0)], list(bumps))
