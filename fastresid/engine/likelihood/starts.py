"""Where a fit starts, and the scale on which its steps are measured."""

from typing import Any, NamedTuple

import numpy as np

from fastresid.engine.binding.job import Job
from fastresid.engine.likelihood.sample import Sample
from fastresid.engine.likelihood.space import Space, triangular
from fastresid.kernels.links import REAL

_DEPENDENT = 1e-12  # of a term's sum of squares: if earlier terms leave no more, it adds nothing to them
_START_WITHIN = 7.0
_FIRST_SD, _WIDEST_SD = 0.8, 50.0  # of an effect, in units of the predictor


class Survey(NamedTuple):
    """Sums by group."""

    fixed: Any  # of products of the fixed terms, a rough predictor, a constant one, the outcome and 1
    random: list[Any]  # of products of each factor's terms

    @staticmethod
    def of(sample: Sample, count: int) -> "Survey":
        family, link, y = sample.job.family, sample.job.link, sample.d.y / sample.d.n
        # The added half keeps a mean off the ends of its range.
        mean = sample.groups.spread(
            (sample.groups.sum(y) + 0.5 * family.has_steps) / (sample.groups.sizes + family.has_steps)
        )
        constant = np.nan_to_num(link.of_mean(mean), posinf=0, neginf=0)
        rough = link.of_mean(y if family.means == REAL else 0.75 * y + 0.25 * mean)
        columns = [
            *sample.x,
            np.where(np.isfinite(rough), rough, constant) - sample.offset,
            constant - sample.offset,
            y,
            None,
        ]
        return Survey(sample.gram(columns, columns, count), [sample.gram(z, z, count) for _, z in sample.factors])


def whitening_of(gram: np.ndarray, least: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Upper triangular matrices that turn the terms into orthonormal ones; and which terms add nothing to earlier ones.

    least: for each term, the sum of squares that it must have left.
    """
    count, size, _ = gram.shape
    least = _DEPENDENT * gram.diagonal(0, 1, 2) if least is None else least
    left, whitening, dependent = gram.copy(), np.tile(np.eye(size), (count, 1, 1)), np.zeros((count, size), bool)
    for k in range(size):
        sound = left[:, k, k] > least[:, k]
        dependent[:, k] = ~sound
        pivot = np.where(sound, left[:, k, k], np.inf)[:, None]
        shares = left[:, k, k + 1 :] / pivot
        left[:, k + 1 :, k + 1 :] -= shares[:, :, None] * left[:, None, k, k + 1 :]
        whitening[:, :, k + 1 :] -= whitening[:, :, k, None] * shares[:, None]
        whitening[:, :, k] /= np.sqrt(np.where(sound[:, None], pivot, 1.0))
    return whitening, dependent


def _first_of(dependent: np.ndarray, terms: list[str]) -> dict[int, str]:
    return {group: terms[dependent[group].argmax()] for group in np.flatnonzero(dependent.any(axis=1)).tolist()}


class Ground:
    """For each group. A step of 1 along a column of `axes` changes the predictor by about one of its units."""

    def __init__(self, job: Job, space: Space, survey: Survey) -> None:
        self._job, self._space, p = job, space, space.p
        means = survey.fixed / np.maximum(survey.fixed[:, -1:, -1:], 1)
        whitening, self.redundant = whitening_of(means[:, :p, :p])
        self.dependent = _first_of(self.redundant, job.model.terms)
        self.dependent_effects: dict[int, str] = {}
        projected = whitening.transpose(0, 2, 1) @ means[:, :p, p : p + 2]
        self._coefficients = whitening @ projected
        scatter = np.maximum(means[:, p, p] - (projected[:, :, 0] ** 2).sum(axis=1), 1e-15 * means[:, p, p] + 1e-300)
        self.perfect = scatter <= 1e-13 * means[:, p, p] + 1e-300
        self.unit = np.ones(len(means)) if job.link.bends else np.sqrt(scatter)
        self._mean = means[:, -2, -1]
        spread = np.maximum(means[:, -2, -2] - self._mean**2, 1e-15 * self._mean**2 + 1e-300)
        self._variance = (scatter if job.link.name == "identity" else spread) / (2 if space.roots else 1)
        self.records = survey.fixed[:, -1, -1]
        self.sizes = np.sqrt(means.diagonal(0, 1, 2)[:, :p])  # of the fixed terms

        self.axes = np.tile(np.eye(space.size), (len(means), 1, 1))
        self.axes[:, :p, :p] = whitening * self.unit[:, None, None]
        for root in space.roots:
            gram = survey.random[root.factor][:, root.terms, root.terms] / np.maximum(survey.fixed[:, -1:, -1:], 1)
            gram = gram if root.effect.correlation else gram * np.eye(gram.shape[1])
            upper, dependent = whitening_of(gram[:, ::-1, ::-1])  # from the last term, so roots stay lower triangular
            names = [f"{term}|{root.effect.cluster}" for term in root.effect.terms[::-1]]
            self.dependent_effects = _first_of(dependent, names) | self.dependent_effects
            lower = upper[:, ::-1, ::-1] * self.unit[:, None, None]
            same_column = root.columns[:, None] == root.columns
            self.axes[:, root.places[:, None], root.places] = lower[:, root.rows[:, None], root.rows] * same_column

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        space, high = self._space, np.full(self.axes.shape[:2], np.inf)
        for root in space.roots if self._job.link.bends else ():
            high[:, root.places] = _WIDEST_SD * np.abs(self.axes[:, root.places]).sum(axis=2)
        low = -high
        own = np.reshape([domain.limits for domain in space.domains], (-1, 2))
        low[:, space.own], high[:, space.own] = space.encoded(own.T)
        return low, high

    def start(self, *, flat: bool = False, sd: float = _FIRST_SD) -> np.ndarray:
        """From a rough predictor, or else a `flat` one, which gives a valid mean under any link."""
        space, steps = self._space, np.zeros(self._space.size)
        for root in space.roots:
            steps[root.places[root.rows == root.columns]] = sd / np.sqrt(len(root.effect.terms))
        theta = self.axes @ steps
        theta[:, : space.p] = self._coefficients[:, :, int(flat)]
        own = [np.broadcast_to(domain.start(self._mean, self._variance), len(theta)) for domain in space.domains]
        theta[:, space.own] = space.encoded(np.reshape(own, (-1, len(theta))).T)
        return theta

    def start_at(self, given: np.ndarray) -> np.ndarray:
        """From vectors with NaN where nothing is given. A fit cannot leave a variance of 0, so those are widened."""
        space, usual = self._space, self.start()
        theta = np.where(np.isnan(given), usual, given)
        for root in space.roots:
            own, least = root.matrices(theta), root.matrices(usual) / 20
            narrow = (np.abs(own.diagonal(0, 1, 2)) < 2 * np.abs(least.diagonal(0, 1, 2))).any(axis=1)
            lower = triangular(np.concatenate([own, least * narrow[:, None, None]], axis=2))
            theta[:, root.places] = lower[:, root.rows, root.columns]
        low, high = (x[:, space.own] for x in self.limits())
        # Towards a distant limit the likelihood is too flat to lead back from it.
        inner = (np.where(np.isfinite(x), np.clip(x, -_START_WITHIN, _START_WITHIN), x) for x in (low, high))
        theta[:, space.own] = np.clip(theta[:, space.own], *inner)
        return np.clip(theta, *self.limits())
