"""Each record's distribution given other records of its cluster.

A lane holds a run of one cluster's records and a state that sums what the conditioning records say about its effects:
the log-likelihood on a grid, or for a linear Gaussian model the sufficient statistics. `condition` adds records to a
state, and `predict` walks a run, so the cost is linear in the records. Arrays are (lanes, nodes); records (run, lanes).
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fastresid.kernels.families.base import FLOOR, Data, Family, finite, has_one_mode, log_likelihood
from fastresid.kernels.links import UNIT, Link, Mean
from fastresid.kernels.numerics import matrices
from fastresid.kernels.numerics.elementary import exp, log, once
from fastresid.kernels.quantile import scaled_tails, shares_beside, zero_probability

COARSE, NARROW = 1, 2
_UNSEEN = 30.0  # a node this far below the highest, in logarithms, adds nothing to any integral
_STRICT, _LOOSE = (1e-5, 5e-7), (5e-5, 2e-5)  # on both faults: for moments, and for what only a quantile needs
_AT_A_KINK = 0.01  # beside a node of no weight: the error may then reach 1e-4, as a kink allows no better
_DENSITY = (1e-6, 1e-8)  # log densities are added up, and their errors with them


class Integrator(NamedTuple):
    family: Family
    link: Link
    nodes: int  # on each axis of the grid; 0 for the Gaussian closed form
    hoist: bool


class Frame(NamedTuple):
    """Each lane's grid: u = origin + axes @ (scale sinh(first + k step)), fine at the origin and coarser outwards."""

    root: Any  # (lanes, terms, terms): b = root @ u
    origin: Any = None
    axes: Any = None
    scale: Any = None
    first: Any = None
    step: Any = None
    log_volume: Any = None  # of a cell at the origin


class Record(NamedTuple):
    d: Data
    eta: Any
    z: tuple[Any, ...]  # None for an intercept
    v: Any = None  # uniform, to randomise a discrete outcome


def _combine(z: tuple[Any, ...], b: Any) -> Array:
    return functools.reduce(jnp.add, (part if x is None else x * part for x, part in zip(z, b, strict=True)))


class _Gaussian:
    def __init__(self, integrator: Integrator, frame: Frame) -> None:
        self.root, self.q = frame.root, frame.root.shape[1]
        self.size = self.q * (self.q + 1)

    def _loadings(self, r: Record) -> Array:
        return _combine(r.z, jnp.moveaxis(self.root, 1, 0))

    def evidence(self, r: Record) -> Array:
        a = self._loadings(r)
        both = jnp.concatenate([a, r.d.y - r.eta], axis=1) / r.d.parameters["sigma"] ** 2
        return (a[:, :, None] * both[:, None, :]).reshape(len(a), -1)

    def results(self, state: Array, own: Array, r: Record, wanted: tuple[str, ...]) -> dict[str, Array]:
        sums, a = jnp.moveaxis(state.reshape(-1, self.q, self.q + 1), 0, -1), self._loadings(r).T
        gain = matrices.times(matrices.inverse(matrices.plus_identity(sums[:, :-1])), a)
        sigma = jnp.ravel(r.d.parameters["sigma"])
        return {"mean": r.eta[:, 0] + matrices.dot(gain, sums[:, -1]), "variance": sigma**2 + matrices.dot(gain, a)}


class _Grid:
    def __init__(self, integrator: Integrator, frame: Frame) -> None:
        self.integrator, (lanes, q) = integrator, frame.origin.shape
        self.size, self.strides = integrator.nodes**q, [integrator.nodes**axis for axis in range(q)]
        index = np.indices((integrator.nodes,) * q).reshape(q, -1)
        self.faces = ((index == 0) | (index == integrator.nodes - 1)).any(axis=0)
        rise = exp(frame.first[..., None] + frame.step[..., None] * np.arange(integrator.nodes))

        def along(axis: int, values: Array) -> Array:
            shaped = values[:, axis].reshape(lanes, *(integrator.nodes if k == axis else 1 for k in range(q)))
            return jnp.broadcast_to(shaped, (lanes, *(integrator.nodes,) * q)).reshape(lanes, -1)

        def apply(matrix: Array, x: list[Array]) -> list[Array]:
            return [_combine(tuple(matrix[:, i, k, None] for k in range(q)), x) for i in range(q)]

        offsets, stretch = frame.scale[..., None] * (rise - 1 / rise) / 2, log((rise + 1 / rise) / 2)
        u = apply(frame.axes, [along(axis, offsets) for axis in range(q)])
        u = [part + frame.origin[:, i, None] for i, part in enumerate(u)]
        self.prior = sum((along(i, stretch) - u[i] * u[i] / 2 for i in range(q)), frame.log_volume[:, None])
        self.b = apply(frame.root, u)
        self.subtracts = False  # whether nodes may have been dropped, which leaves a jump
        self.exp_b = exp(jnp.clip(self.b[0], -400, 400)) if integrator.hoist else None

    def _mean(self, r: Record) -> tuple[Array, Mean]:
        eta = r.eta + _combine(r.z, self.b)
        return eta, self.integrator.link.mean(eta, None if self.exp_b is None else exp(r.eta) * self.exp_b)

    def evidence(self, r: Record) -> Array:
        (eta, m), (family, link, *_) = self._mean(r), self.integrator
        value, margin = finite(log_likelihood(family, m, r.d)), link.margin(eta, family.means)
        return value if margin is None else jnp.where(margin > 0, value, FLOOR)

    def _coarseness(self, log_weight: Array, eta: Array) -> Array:
        """For each node off the faces, a bound on the trapezoid rule's relative error there.

        A bump whose logarithm has second difference c is summed with error 2 exp(-2 pi^2 / c), which (c / 6)^7
        exceeds. Where the link bends, the squared step in eta counts as curvature too. Where there may be several
        modes, a node higher than its neighbours may stand on the flank of a far higher peak, and its error is raised
        to match.
        """
        edge, worst = self.strides[-1], jnp.zeros((), log_weight.dtype)
        # Lanes laid end to end make one long loop. Only on a face do neighbours then belong to another lane or row.
        log_weight, eta = (jnp.concatenate([x[0, :edge], x.ravel(), x[0, :edge]]) for x in (log_weight, eta))
        is_peak, hidden = jnp.bool_(True), jnp.zeros_like(worst)
        for stride in self.strides:
            back, here, on = (slice(edge + k, len(eta) - edge + k) for k in (-stride, 0, stride))
            c = jnp.abs(log_weight[back] + log_weight[on] - 2 * log_weight[here])
            is_peak &= (log_weight[here] > log_weight[back]) & (log_weight[here] > log_weight[on])
            hidden += c / 4
            if self.integrator.link.bends:
                step = jnp.abs(eta[on] - eta[back]) / 2
                c = jnp.where((jnp.abs(eta[here]) < 12 + step) & (step * step > c), step * step, c)
            worst = jnp.where(c > worst, c, worst)
        error = jnp.where(worst < 6, worst * (1 / 6), 1.0) ** 7
        if self.integrator.family.core.fades and not self.subtracts:
            error = jnp.where(worst > 1e20, _AT_A_KINK, error)
        if not has_one_mode(self.integrator.family, self.integrator.link):
            # Such a node's own weight may have underflowed. Infinity times zero is no number, and so a fault too.
            grave = is_peak & (worst >= 6) & (log_weight[here] + hidden > -_UNSEEN) & (log_weight[here] < -_UNSEEN)
            error = jnp.where(grave, jnp.inf, error * exp(jnp.where(is_peak, jnp.minimum(hidden, _UNSEEN), 0.0)))
            error = jnp.where(self.faces, 0.0, error.reshape(-1, self.size))
        return once(error).reshape(-1, self.size)

    def _faults(self, integrand: Array, total: Array, coarseness: Array, tolerance: tuple[float, float]) -> Array:
        """COARSE if the rule's error may be too large, and NARROW if too much of the integral lies on the faces."""
        inner = (integrand * coarseness) @ (~self.faces).astype(integrand.dtype)
        faces = integrand @ self.faces.astype(integrand.dtype)
        faces *= max(
            self.integrator.nodes / 32, 1
        )  # a finer grid puts less on its faces, but leaves as much beyond them
        coarse, narrow = (~(x <= limit * total) for x, limit in zip((inner, faces), tolerance, strict=True))
        return (COARSE * coarse + NARROW * narrow).astype(jnp.uint8)

    def results(self, state: Array, own: Array, r: Record, wanted: tuple[str, ...]) -> dict[str, Array]:
        family, (eta, m) = self.integrator.family, self._mean(r)
        log_weight = self.prior + state
        joint, top = log_weight + own, log_weight.max(axis=1)
        # Once the large logarithms have cancelled, a count's quantile needs only float32, which is twice as fast.
        strict = "moments" in wanted or "density" in wanted
        dtype = jnp.float32 if family.discrete and not strict else jnp.float64
        centred = once(jnp.maximum(log_weight - top[:, None], -1e30).astype(dtype))
        weight, rough_eta = exp(centred), eta.astype(dtype)
        total = weight.sum(axis=1, dtype=top.dtype)  # in float32 the order of a sum, and so the block, would show
        coarseness, tolerance = (
            self._coarseness(centred, rough_eta),
            _DENSITY if "density" in wanted else _STRICT if strict else _LOOSE,
        )
        out = {"log_total": top + log(total), "faults": self._faults(weight, total, coarseness, tolerance)}
        margin = self.integrator.link.margin(eta, family.means)
        usable = weight > 0 if margin is None else (weight > 0) & (margin > 0)

        def average(values: Array) -> Array:
            return jnp.where(usable, weight * values, 0.0).sum(axis=1, dtype=top.dtype) / total

        if "moments" in wanted:
            at_nodes = family.moments(m.mu, m.comp, r.d)
            out["mean"] = average(at_nodes.mean)
            change = at_nodes.mean - out["mean"][:, None]
            if family.means == UNIT:
                out["comp"] = average(at_nodes.comp)
                change = jnp.where(out["mean"][:, None] > 0.5, at_nodes.comp - out["comp"][:, None], change)
            squares = jnp.where(usable, weight * change * change, 0.0)
            spread = squares.sum(axis=1)
            out["variance"] = average(at_nodes.variance) + spread / total
            rounding = 1e-24 * total * out["mean"] ** 2  # where nothing varies, the squares are noise
            out["faults"] |= self._faults(squares, spread + rounding, coarseness, tolerance)
        if "zero" in wanted:
            out["zero"] = average(zero_probability(family, m, r.d, dtype)).astype(top.dtype)
        if "tail" in wanted:
            if (shares := shares_beside(family, m, r.d)) is not None:
                out |= {key: average(share) for key, share in shares._asdict().items()}
            shift = joint.max(axis=1, keepdims=True)
            lower, upper = scaled_tails(family, m, r.d, r.v, log_weight - shift, dtype)
            if margin is not None:
                lower, upper = jnp.where(margin > 0, lower, 0.0), jnp.where(margin > 0, upper, 0.0)
            below, above = lower.sum(axis=1, dtype=top.dtype), upper.sum(axis=1, dtype=top.dtype)
            out["is_lower"], smaller = below < above, jnp.minimum(below, above)
            out["log_tail"] = log(smaller) + (shift + family.log_constant(r.d))[:, 0]
            tail = jnp.where(out["is_lower"][:, None], lower, upper)
            # Halfway down a step, the logarithm of a CDF bends only 2 / pi as sharply as the step is steep.
            # Far below the step it is steep but smooth, and is flattened so that uneven nodes do not see a bend.
            log_tail = jnp.maximum(log(tail), -1e30)
            log_cdf = jnp.minimum(
                log_tail - centred + (shift + family.log_constant(r.d) - top[:, None]).astype(dtype), 0
            )
            sharpened = log_tail + 0.85 * log_cdf / (1 - log_cdf * (1 / 60))
            faults = self._faults(tail, smaller, self._coarseness(sharpened, rough_eta), _LOOSE)
            out["tail_faults"] = jnp.where(jnp.abs(out["log_tail"]) < -FLOOR / 2, faults, COARSE | NARROW)
        if "density" in wanted:  # like the tail, it lies near the later mode, and may need a grid of its own
            peak = joint.max(axis=1)
            log_share = jnp.maximum(joint - peak[:, None], -1e30)
            mass = exp(log_share).sum(axis=1)
            out["log_joint"] = peak + log(mass) + jnp.ravel(family.log_constant(r.d))
            faults = self._faults(exp(log_share), mass, self._coarseness(log_share, eta), _DENSITY)
            out["tail_faults"] = out.get("tail_faults", 0) | jnp.where(peak > FLOOR / 2, faults, COARSE | NARROW)
        return out


def _posterior(integrator: Integrator, frame: Frame) -> _Gaussian | _Grid:
    return _Grid(integrator, frame) if integrator.nodes else _Gaussian(integrator, frame)


def _record(records: Record, t: Any) -> Record:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, t, keepdims=False)[:, None] if x.ndim else x, records)


def condition(integrator: Integrator, frame: Frame, records: Record, lengths: Array) -> Array:
    """The state that each lane's records add."""
    posterior = _posterior(integrator, frame)

    def add(t: Array, state: Array) -> Array:
        return state + jnp.where(t < lengths[:, None], posterior.evidence(_record(records, t)), 0.0)

    return lax.fori_loop(0, lengths.max(), add, jnp.zeros((len(lengths), posterior.size)))


def predict(
    integrator: Integrator,
    wanted: tuple[str, ...],
    frame: Frame,
    records: Record,
    lengths: Array,
    leave_out: Any,
    state: Array,
) -> dict[str, Array]:
    """Results for each record given `state` and the run so far, or in a `leave_out` lane, `state` less the record."""
    posterior = _posterior(integrator, frame)
    if isinstance(posterior, _Grid):
        posterior.subtracts = leave_out is not None

    def advance(state: Array, t: Array) -> tuple[Array, dict[str, Array]]:
        record = _record(records, t)
        own = posterior.evidence(record)
        if leave_out is None:
            return state + own, posterior.results(state, own, record, wanted)
        rest, out = state - own, leave_out[:, None]
        if integrator.nodes:
            # Where the record's own term swamps the others', the difference is rounding. Such a node is dropped,
            # which the error estimate notices if it mattered.
            rest = jnp.where(own > 1e5 * jnp.where(rest < 0, rest, 0.0) - 1e8, rest, FLOOR)
        results = posterior.results(jnp.where(out, rest, state), own, record, wanted)
        return jnp.where(out, state, state + own), results

    def step(t: Array, carry: Any) -> Any:
        state, out = traced(carry[0], t)
        return state, {key: lax.dynamic_update_index_in_dim(carry[1][key], out[key], t, 0) for key in out}

    traced = jax.jit(advance)  # so that finding the shapes does not trace it a second time
    shapes = traced.eval_shape(state, jnp.int32(0))[1]
    empty = {key: jnp.zeros((len(records.eta), *x.shape), x.dtype) for key, x in shapes.items()}
    return lax.fori_loop(jnp.int32(0), lengths.max(), step, (state, empty))[1]
