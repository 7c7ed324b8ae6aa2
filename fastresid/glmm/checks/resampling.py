"""Turns observed and simulated outcomes into quantile residuals, and those into the checks' sums.

For a model with no sequential target, a block's outcomes are drawn, their modes solved and their terms summed in one
trip. The draws of a lot are laid end to end as further groups, so many small ones share a block.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.execution import sampling
from fastresid.engine.execution.blocks import Columns, Effect, Finisher, Load, Sums, finish
from fastresid.engine.execution.direct import load_of
from fastresid.engine.execution.modes import highest_modes, report_unconverged
from fastresid.engine.targets import evaluate
from fastresid.glmm.checks.evidence import Check, Findings, Residuals
from fastresid.kernels.block import Stage
from fastresid.kernels.draws import Draws
from fastresid.kernels.numerics.segments import apart
from fastresid.kernels.residuals import residuals
from fastresid.kernels.scene import Finished, Scene


class _Inputs(NamedTuple):
    """One of the first three says how the residuals are had."""

    known: Residuals | None = None
    v: Any = None  # uniforms that place discrete outcomes in their steps
    keys: Any = None  # to draw those
    terms: Any = None  # each check's own inputs


def _kinds(*, zeros: bool) -> tuple[str, ...]:
    return ("quantile", "zero") if zeros else ("quantile",)


def _on_device(kinds: tuple[str, ...], scene: Scene, inputs: _Inputs) -> Residuals:
    if inputs.known is not None:
        return inputs.known
    d, v = scene.records.d, inputs.v if inputs.keys is None else Draws(inputs.keys, scene.real).uniform()
    values = residuals(scene.family, scene.link, kinds, d, scene.conditional(strips=False), v)
    return Residuals(d.y, *(apart(values[kind], scene.never) for kind in kinds))


def residual_records(kinds: tuple[str, ...], scene: Scene, inputs: _Inputs) -> Finished:
    return Finished(by_record=jax.tree.leaves(_on_device(kinds, scene, inputs)))


def term_sums(kinds: tuple[str, ...], terms: tuple[Callable[..., Any], ...], scene: Scene, inputs: _Inputs) -> Finished:
    """The first sum is that of the residuals themselves, which is finite only if all of them are."""
    found, own = scene.strips.arrange((_on_device(kinds, scene, inputs), inputs.terms))
    return Finished(by_cluster=scene.strips.sums([found.z, *(f(found, x) for f, x in zip(terms, own, strict=True))]))


def _at_modes(batch: Batch, load: Load, last: Finisher) -> None:
    """Solves the modes of each draw in the load, and runs the last stage at them."""
    times, roots = len(load.records.eta) // batch.n, [batch.cluster_roots(factor) for factor in batch.factors]
    effects = [
        Effect(factor.clusters.repeated(times), sampling.repeated(factor.z, times), root.repeated(times))
        for factor, root in zip(batch.factors, roots, strict=True)
    ]
    found, finished = highest_modes(load, effects, batch.groups.repeated(times), last)
    for factor, own in zip(batch.factors, found, strict=True):
        report_unconverged(batch, factor, own.converged.reshape(times, -1).all(axis=0))
    if not finished:
        eta = load.records.eta.reshape(times, -1)
        for factor, root, own in zip(batch.factors, roots, found, strict=True):
            eta = eta + factor.shift(root.times(own.u.reshape(len(own.u), times, -1)))
        finish(load._replace(records=load.records._replace(conditional=eta.ravel())), last)


def _conditional(batch: Batch, load: Load, inputs: _Inputs, kinds: tuple[str, ...]) -> Residuals:
    """Each part is (draws, records)."""
    last = Columns(Stage(residual_records, (kinds,)), inputs, 1 + len(kinds), len(load.records.eta))
    _at_modes(batch, load, last)
    found = Residuals(*(values.reshape(-1, batch.n) for values in last.values))
    batch.fail_inexact("conditional", ~np.isfinite(found.z).all(axis=0))
    return found


def observed_residuals(batch: Batch, *, exact: bool, zeros: bool) -> Residuals:
    """Sequential if `exact`, and otherwise conditional. Each part is (1, records)."""
    kinds = _kinds(zeros=zeros)
    if not exact:
        inputs = _Inputs(v=batch.keys.uniforms("randomising"))
        return _conditional(batch, load_of(batch, as_distribution=True), inputs, kinds)
    values, invalid = evaluate(batch, ["sequential"], kinds)["sequential"]
    batch.fail(invalid)
    return Residuals(batch.data.y[None], *(values[kind][None] for kind in kinds))


def _simulated(batch: Batch, draws: int, work: Callable[[Load, _Inputs], Any]) -> Iterator[Any]:
    """`work` on each lot of outcomes in new clusters."""
    runtime, hoist = batch.job.runtime, load_of(batch).hoist
    new, keys = sampling.NewClusters(batch, "checking"), batch.keys.records("checking, randomising")

    def one(lot: range) -> Any:
        records = new.load(lot).records._replace(eta=sampling.repeated(batch.eta, len(lot)))
        return work(Load(batch.job, records, hoist), _Inputs(keys=sampling.draw_keys(keys, lot)))

    return runtime.stream(one, sampling.lots(draws, batch.n, batch.job))


def simulated_residuals(batch: Batch, draws: int) -> Iterator[Residuals]:
    return _simulated(batch, draws, lambda load, inputs: _conditional(batch, load, inputs, _kinds(zeros=False)))


class _Reducer:
    """From one batch's residuals to each check's sums."""

    def __init__(self, batch: Batch, checks: Sequence[Check], kinds: tuple[str, ...]) -> None:
        self._batch, self._kinds, self.prepared = batch, kinds, [check.prepare(batch) for check in checks]
        on_device = [(c.terms, own.inputs) for c, own in zip(checks, self.prepared, strict=True) if not own.on_host]
        self._stage = Stage(term_sums, (kinds, tuple(terms for terms, _ in on_device)))
        self._inputs = [inputs for _, inputs in on_device]

    def _last(self, inputs: _Inputs, times: int) -> Sums:
        inputs = inputs._replace(terms=sampling.repeated(self._inputs, times))
        return Sums(self._stage, inputs, self._batch.groups.repeated(times), needs_order=True)

    def _totals(self, last: Sums) -> list[Any]:
        return jax.tree.map(lambda x: self._batch.by_group(x.reshape(-1, self._batch.groups.count)), last.totals())

    def of_residuals(self, found: Residuals) -> list[Any]:
        totals, times = iter(list[Any]()), len(found.z)
        if self._inputs:
            load, last = load_of(self._batch), self._last(_Inputs(known=jax.tree.map(np.ravel, found)), times)
            finish(load._replace(records=sampling.repeated(load.records, times)), last)
            totals = iter(self._totals(last)[1:])
        return [own.on_host(found.z) if own.on_host else next(totals) for own in self.prepared]

    def of_outcomes(self, load: Load, inputs: _Inputs) -> list[Any]:
        """Residuals come back only for a check that needs them, or to find one that is not finite."""
        batch = self._batch
        if len(self._inputs) == len(self.prepared):
            last = self._last(inputs, len(load.records.eta) // batch.n)
            _at_modes(batch, load, last)
            total, *sums = self._totals(last)
            if np.isfinite(total[:, batch.status == OK]).all():
                return sums
        return self.of_residuals(_conditional(batch, load, inputs, self._kinds))


def findings(batch: Batch, checks: Sequence[Check], observed: Residuals, draws: int) -> Findings:
    reducer = _Reducer(batch, checks, _kinds(zeros=observed.zero is not None))
    simulated = _simulated(batch, draws, reducer.of_outcomes) if draws else ()
    lots = itertools.chain([reducer.of_residuals(observed)], simulated)
    return Findings(checks, [own.design for own in reducer.prepared], lots)
