"""The values that a model is judged at: its maximum-likelihood fit, and how far the supplied ones lie from that."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.binding.job import Job
from fastresid.engine.likelihood.laplace import crowded
from fastresid.engine.likelihood.maximum import Fitted, Task, maximise
from fastresid.engine.likelihood.sample import Sample, Values
from fastresid.engine.likelihood.space import Space
from fastresid.glmm.checks.faults.base import Verdict, skipped
from fastresid.glmm.fitting import templates
from fastresid.glmm.fitting.fit import MAX_PARAMETERS
from fastresid.glmm.fitting.groups import Part, Parts, summed
from fastresid.glmm.fitting.methods import takes_quadrature


class Supplied(NamedTuple):
    """What one part says of its groups."""

    rows: np.ndarray
    theta: np.ndarray
    stated: np.ndarray  # how many parameters the model says were estimated
    crowded: list[int]  # groups with too many crossed effects to fit


class Judged(NamedTuple):
    """With a row for each group."""

    theta: np.ndarray  # the coefficients are what is to be added to the supplied ones
    unseen: np.ndarray  # how many more parameters were estimated than can be allowed for
    distances: list[Verdict]


class Refit:
    """The supplied predictor serves as an offset, so a model needs neither numbers nor terms of its own."""

    def __init__(self, job: Job, *, known: bool) -> None:
        model, self.known = job.model, known
        self._column = model.fixed if isinstance(model.fixed, str) else None
        model = model.replace(
            fixed={} if known else {"1": 0, "x": 0} if self._column else dict.fromkeys(model.terms, 0)
        )
        self._job = dataclasses.replace(job, model=templates.template(model, job.source))
        self.space = Space(self._job)
        self._names = templates.parameter_names(self._job.model, self.space)
        if self._column and not known:
            self._names[:2] = "an intercept", f"the coefficient of {self._column}"

    def _design(self, batch: Batch) -> list[np.ndarray | None]:
        return [] if self.known else [None, batch.eta] if self._column else batch.x

    def sample(self, batch: Batch) -> Sample:
        return Sample.of(dataclasses.replace(batch, x=self._design(batch)))

    def supplied(self, part: Part) -> Supplied:
        sample, count = part.sample, len(part.groups)
        roots = [factor.root[part.groups if len(factor.root) > 1 else [0] * count] for factor in part.batch.factors]
        own = {key: np.broadcast_to(x, sample.n)[sample.groups.first] for key, x in sample.d.parameters.items()}
        theta = self.space.vector(Values(np.zeros((count, self.space.p)), roots, own))
        counts, stated = part.batch.counts, np.full(count, float(self.space.size))
        if "n_parameters" in counts:
            stated = counts["n_parameters"][part.groups]
        elif "n_fixed" in counts:
            stated += np.maximum(counts["n_fixed"][part.groups] - self.space.p, 0)
        return Supplied(sample.index, theta, stated, list(crowded(sample)) if len(sample.factors) > 1 else [])

    def _hindrances(self, given: Supplied) -> np.ndarray:
        """Why each group cannot be refitted, or else OK."""
        reasons = np.full(len(given.rows), OK, object)
        reasons[given.crowded] = "it has too many crossed effects"
        # A coefficient that is no term's may stand in the count too.
        reasons[given.stated < self.space.size - 2 * bool(self._column)] = "it has fewer parameters than a refit would"
        if self.space.size > MAX_PARAMETERS or self._job.long_terms:
            reasons[:] = "it has a long random effect, or too many parameters"
        return reasons

    def run(self, parts: Parts[Any], surveyed: list[Supplied], status: np.ndarray) -> Judged:
        count, space = len(status), self.space
        given = Supplied(np.arange(count), np.zeros((count, space.size)), np.zeros(count), [])
        for rows, theta, stated, too_many in surveyed:
            given.theta[rows], given.stated[rows] = theta, stated
            given.crowded.extend(too_many)
        if self.known or not space.size:
            return Judged(given.theta, np.zeros(count), [skipped("the parameters are known")] * count)
        status = np.where(status == OK, self._hindrances(given), status)
        task = Task(self._job, space, given.theta, laplace=not takes_quadrature(self._job.model), lenient=True)
        fitted = maximise(task, summed(parts), status) if OK in status else Fitted.none(status, space.size)
        theta = np.where((fitted.status == OK)[:, None], space.unreported(np.nan_to_num(fitted.estimates)), given.theta)
        each = zip(fitted.status, space.reported(given.theta), fitted.estimates, fitted.std_errors, strict=True)
        return Judged(theta, np.maximum(given.stated - space.size, 0), [self._distance(*row) for row in each])

    def applied(self, batch: Batch, theta: np.ndarray) -> Batch:
        """The batch at other values, which have a row for each of its groups."""
        values, x = self.space.values(theta), self._design(batch)
        d, eta, _ = Sample.of(dataclasses.replace(batch, x=x), sort=False).load(values).records
        factors = [dataclasses.replace(own, root=root) for own, root in zip(batch.factors, values.roots, strict=True)]
        return dataclasses.replace(batch, data=d, eta=eta, factors=factors, status=batch.status.copy())

    def _distance(self, status: str, supplied: np.ndarray, best: np.ndarray, errors: np.ndarray) -> Verdict:
        if status != OK:
            return skipped(f"the model is judged as supplied, since it cannot be refitted ({status})")
        gaps = np.nan_to_num((supplied - best) / errors, posinf=0, neginf=0).round(3)  # the fit is no finer
        at_edge = np.flatnonzero(np.isnan(errors) & ~np.isclose(supplied, best, atol=1e-3) & ~np.isnan(supplied + best))
        k = int(np.abs(gaps).argmax())

        def words(k: int) -> str:
            if k < self.space.p:
                return f"the fit adds {best[k]:.4g} to {'' if self._column else 'the coefficient of '}{self._names[k]}"
            return f"{self._names[k]} is {supplied[k]:.4g}, and {best[k]:.4g} in the fit"

        size, edges = abs(gaps[k]), [f"{words(j)}, with no standard error" for j in at_edge[:1]]
        detail = "; ".join([words(k), *edges] if size else edges) or None
        return Verdict(size, 0.0, size, detail=detail, side="low" if gaps[k] <= 0 else "high")
