"""Last stages of a block: the direct targets by record or as sums, and drawn outcomes likewise."""

import functools
import math
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fastresid.kernels.block import Scene
from fastresid.kernels.numerics import segments
from fastresid.kernels.residuals import Predictor, residuals

LOG_MAX = math.log(sys.float_info.max)


class Wanted(NamedTuple):
    target: str  # conditional, typical or marginal
    kinds: tuple[str, ...]


class TargetInputs(NamedTuple):
    """A part is None unless some target or kind needs it."""

    sd: Any = None  # of the predictor over new clusters
    approximation: Any = None
    v: Any = None  # uniforms, for quantile residuals


class TargetSums(NamedTuple):
    response: Any
    response_square: Any
    pearson_square: Any
    deviance_square: Any = None


def _predictor(scene: Scene, target: str, inputs: TargetInputs, *, strips: bool) -> Predictor:
    if target == "conditional":
        return scene.conditional(strips=strips)
    at = scene.typical(strips=strips)
    if target == "typical" or inputs.sd is None:
        return at
    return at._replace(sd=scene.in_strips(inputs.sd) if strips else inputs.sd, approximation=inputs.approximation)


def _troubled(scene: Scene, at: Predictor, real: Array) -> Array:
    """Whether some record's mean is invalid or overflows. Only then does the host look for it."""
    bad = scene.link.invalid(at.eta, at.sd, scene.family.means)
    if scene.link.name == "log" and at.exp_eta is None:  # an exponential is hoisted only where it cannot overflow
        too_large = at.eta + (0.0 if at.sd is None else at.sd * at.sd / 2) > LOG_MAX
        bad = too_large if bad is None else bad | too_large
    return jnp.bool_(False) if bad is None else segments.anywhere(bad & real)


def evaluate(scene: Scene, kinds: tuple[str, ...], d: Any, at: Predictor, v: Any) -> dict[str, Array]:
    """`residuals`, by tiles if it has loops, so that a slow record holds up only its own tile."""
    static = (scene.family, scene.link, kinds)
    if "quantile" not in kinds and (at.sd is None or at.approximation is not None or not scene.link.integrated):
        return residuals(*static, d, at, v)
    if at.eta.ndim == 1:
        return segments.tiled(residuals, scene.plan.tile, static, scene.count, d, at, v)
    flat = jax.tree.map(lambda x: jnp.where(scene.filled, x, x[0, 0]).ravel() if x.ndim else x, (d, at, v))
    values = segments.tiled(residuals, scene.plan.tile, static, jnp.int32(at.eta.size), *flat)
    return {kind: x.reshape(at.eta.shape) for kind, x in values.items()}


def target_records(wanted: tuple[Wanted, ...], scene: Scene, inputs: TargetInputs) -> tuple[list[Array], Array]:
    """Each kind of each target in turn, and whether each target is troubled."""
    columns, troubled = [], []
    for target, kinds in wanted:
        at = _predictor(scene, target, inputs, strips=False)
        values = evaluate(scene, kinds, scene.records.d, at, inputs.v)
        columns += [values[kind] for kind in kinds]
        troubled.append(_troubled(scene, at, scene.real))
    return columns, jnp.stack(troubled)


def summed_kinds(*, deviance: bool) -> tuple[str, ...]:
    return ("response", "pearson square", "deviance square") if deviance else ("response", "pearson square")


def target_sums(wanted: tuple[Wanted, ...], scene: Scene, inputs: TargetInputs) -> tuple[list[Array], Array]:
    """The fields of each target's `TargetSums` in turn, by cluster; and whether each target is troubled."""
    d, terms, troubled = scene.in_strips(scene.records.d), [], []
    d = jax.tree.map(functools.partial(segments.apart, never=scene.never), d)
    for target, kinds in wanted:
        at = _predictor(scene, target, inputs, strips=True)
        values = evaluate(scene, kinds, d, at, None)
        terms += [values["response"], values["response"] ** 2, *(values[kind] for kind in kinds[1:])]
        troubled.append(_troubled(scene, at, scene.filled))
    return scene.by_cluster(terms), jnp.stack(troubled)


def outcome_records(scene: Scene, _: None) -> tuple[list[Array], None]:
    return [scene.records.d.y], None


def outcome_sums(scene: Scene, _: None) -> tuple[list[Array], None]:
    return scene.by_cluster([scene.in_strips(scene.records.d.y)]), None
