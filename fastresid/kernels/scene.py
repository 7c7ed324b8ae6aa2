"""A tile of records on the device, as the solver and a block's last stage see it."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.draws import Draws
from fastresid.kernels.families.base import Data, Family
from fastresid.kernels.links import Link
from fastresid.kernels.numerics import segments
from fastresid.kernels.numerics.elementary import exp, once
from fastresid.kernels.posterior import CanonicalPosterior, Factor, Posterior, exp_effects
from fastresid.kernels.residuals import Predictor


class Drawn(NamedTuple):
    """In place of outcomes: what they are to be drawn from."""

    keys: Any
    eta: Any


class Cargo(NamedTuple):
    d: Data
    eta: Any  # the fixed predictor
    conditional: Any = None  # the predictor at the modes, if the block has no factors to give them


class Finished(NamedTuple):
    """What a last stage sends back. Each field is a tree of arrays, or None."""

    by_record: Any = None
    by_cluster: Any = None  # of the factor that is cut into strips
    added: Any = None  # vectors that are summed over the block; flags are true if any tile's is


class Scene:
    """Its records can be taken in order, or in strips to be summed. The first `count` are real."""

    def __init__(
        self,
        family: Family,
        link: Link,
        records: Cargo,
        count: Array,
        strips: Any,
        factors: list[Factor],
        *,
        hoist: bool,
    ) -> None:
        self.family, self.link, self.strips, self.factors = family, link, strips, factors
        self.real, self.never = jnp.arange(len(records.eta), dtype=jnp.int32) < count, count < 0
        if isinstance(records.d.y, Drawn):
            records = records._replace(d=records.d._replace(y=self._draw(records.d)))
        self.records, self.exp_eta = records, segments.apart(exp(records.eta), self.never) if hoist else None
        self.u: list[Array] = []  # for each factor, (terms, clusters), once the modes are known
        self.effects: list[Array] = []  # likewise

    def _draw(self, d: Data) -> Array:
        m = self.link.mean(d.y.eta)
        # A group with an invalid mean has failed already, but its draws must still end.
        mu, comp = (jnp.clip(x, *self.family.means) for x in (m.mu, m.comp))
        return segments.apart(self.family.draw(mu, comp, d, Draws(d.y.keys, self.real)), self.never)

    def factors_in_strips(self) -> list[Factor]:
        def arranged(k: int, f: Factor) -> Factor:
            cluster = self.strips.arrange(f.of_record) if k and f.cluster is None else f.cluster
            return f._replace(cluster=cluster if k else self.strips.owners, z=self.strips.arrange_terms(f.z))

        return [arranged(k, factor) for k, factor in enumerate(self.factors)]

    @functools.cached_property
    def in_strips(self) -> tuple[Data, Predictor]:
        """The data, and the typical predictor."""
        return self.strips.arrange((self.records.d, Predictor(self.records.eta, self.exp_eta)))

    def typical(self, *, strips: bool) -> Predictor:
        return self.in_strips[1] if strips else Predictor(self.records.eta, self.exp_eta)

    def conditional(self, *, strips: bool) -> Predictor:
        if self.records.conditional is not None:
            return Predictor(self.strips.arrange(self.records.conditional) if strips else self.records.conditional)
        at = self.typical(strips=strips)
        if not self.factors:
            return at
        if strips:
            factors = self.factors_in_strips()
        else:
            clusters = [self.strips.of_records(len(at.eta)), *(f.of_record for f in self.factors[1:])]
            factors = [f._replace(cluster=cluster) for f, cluster in zip(self.factors, clusters, strict=True)]
        eta = at.eta + segments.apart(segments.spread([(f.z, f.cluster) for f in factors], self.effects), self.never)
        if at.exp_eta is None or len(factors) > 1 or not factors[0].is_intercept:
            return Predictor(eta)
        return Predictor(eta, once(at.exp_eta * exp_effects(self.effects[0][0], factors[0].cluster, self.never)))

    def posterior(self) -> Posterior:
        (d, at), factors = self.in_strips, self.factors_in_strips()
        post = Posterior(self.family, self.link, d, at.eta, at.exp_eta, self.strips.filled, factors)
        if post.exp_eta is None or self.family.canonical != self.link.name or d.weights is not None:
            return post
        return CanonicalPosterior(post)
