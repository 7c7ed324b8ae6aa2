"""Last stages of a block: the direct targets by record or as sums, and drawn outcomes likewise."""

import math
import sys
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from fastresid.kernels.marginal import out_of_reach
from fastresid.kernels.numerics import segments
from fastresid.kernels.residuals import Predictor, residuals
from fastresid.kernels.scene import Finished, Scene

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
    return at._replace(sd=scene.strips.arrange(inputs.sd) if strips else inputs.sd, approximation=inputs.approximation)


def _troubled(scene: Scene, at: Predictor, real: Array) -> Array:
    """Whether some record's mean is invalid or overflows. Only then does the host look for it."""
    bad = scene.link.invalid(at.eta, at.sd, scene.family.means)
    if scene.link.name == "log" and at.exp_eta is None:  # an exponential is hoisted only where it cannot overflow
        too_large = at.eta + (0.0 if at.sd is None else at.sd * at.sd / 2) > LOG_MAX
        bad = too_large if bad is None else bad | too_large
    if (lost := out_of_reach(scene.family, scene.link, at.eta, at.sd)) is not None:
        bad = lost if bad is None else bad | lost
    return jnp.bool_(False) if bad is None else segments.anywhere(bad & real)


def target_records(wanted: tuple[Wanted, ...], scene: Scene, inputs: TargetInputs) -> Finished:
    """Each kind of each target in turn, and whether each target is troubled."""
    columns, troubled = [], []
    for target, kinds in wanted:
        at = _predictor(scene, target, inputs, strips=False)
        values = residuals(scene.family, scene.link, kinds, scene.records.d, at, inputs.v)
        columns += [values[kind] for kind in kinds]
        troubled.append(_troubled(scene, at, scene.real))
    return Finished(by_record=columns, added=jnp.stack(troubled))


def summed_kinds(*, deviance: bool) -> tuple[str, ...]:
    return ("response", "pearson square", "deviance square") if deviance else ("response", "pearson square")


def target_sums(wanted: tuple[Wanted, ...], scene: Scene, inputs: TargetInputs) -> Finished:
    """Each target's `TargetSums` by cluster, and whether each target is troubled."""
    d, terms, troubled = scene.in_strips[0], [], []
    for target, kinds in wanted:
        at = _predictor(scene, target, inputs, strips=True)
        values = residuals(scene.family, scene.link, kinds, d, at, None)
        if "deviance square" in values:  # its logarithm would not vectorise within the sum
            values["deviance square"] = segments.apart(values["deviance square"], scene.never)
        terms.append(TargetSums(values["response"], values["response"] ** 2, *(values[kind] for kind in kinds[1:])))
        troubled.append(_troubled(scene, at, scene.strips.filled))
    return Finished(by_cluster=scene.strips.sums(terms), added=jnp.stack(troubled))


def outcome_records(scene: Scene, _: None) -> Finished:
    return Finished(by_record=[scene.records.d.y])


def outcome_sums(scene: Scene, _: None) -> Finished:
    return Finished(by_cluster=scene.strips.sums(scene.in_strips[0].y))
