"""A batch's results under each target, by record or as sums."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastresid.engine.binding.batch import OK, Batch
from fastresid.engine.execution import direct
from fastresid.engine.execution.direct import Invalid
from fastresid.engine.execution.modes import Modes
from fastresid.engine.heldout.records import integrated
from fastresid.errors import FastresidError
from fastresid.io.values.partition import Partition
from fastresid.kernels.stages import TargetSums, Wanted, summed_kinds
from fastresid.model.glmm import GLMM

HELD_OUT = ("loo", "sequential")


class Evaluated(NamedTuple):
    values: dict[str, np.ndarray]  # by kind, for the records in use
    invalid: Invalid


def is_direct(model: GLMM, target: str, kind: str) -> bool:
    """Whether a kind can be had in a block's one trip. The others need grids that the host refines."""
    if target in ("conditional", "typical") or not model.random:
        return True
    return target == "marginal" and kind not in ("quantile", "log_density")


def evaluate(
    batch: Batch, targets: Sequence[str], kinds: Sequence[str], modes: Modes | None = None
) -> dict[str, Evaluated]:
    """Besides the public kinds there is "zero", the probability of a zero."""
    if not batch.n:
        return {target: Evaluated({kind: np.empty(0) for kind in kinds}, {}) for target in targets}
    wanted = [Wanted(t, tuple(kind for kind in kinds if is_direct(batch.job.model, t, kind))) for t in targets]
    wanted = [each for each in wanted if each.kinds]
    columns = direct.columns(batch, wanted, modes) if wanted else []
    found = {each.target: Evaluated(*own) for each, own in zip(wanted, columns, strict=True)}
    for target in targets:
        values, invalid = found.get(target) or Evaluated({}, direct.invalid_groups(batch, target))
        if "quantile" in values:
            exists = batch.groups.spread(~np.isin(batch.live, list(invalid))) if invalid else True
            batch.fail_inexact(target, ~np.isfinite(values["quantile"]) & exists)
        if rest := [kind for kind in kinds if kind not in values]:
            values |= integrated(batch, target, rest, invalid)
        found[target] = Evaluated(values, invalid)
    return found


def sum_up(
    batch: Batch, deviance: dict[str, bool], parts: Sequence[Partition], modes: Modes | None = None
) -> dict[str, tuple[list[TargetSums], Invalid]]:
    """The sums over each partition, for each target that is a key of `deviance`. Only groups need no `modes`."""
    wanted = [Wanted(target, summed_kinds(deviance=has)) for target, has in deviance.items()]
    wanted = [each for each in wanted if batch.n and is_direct(batch.job.model, each.target, "pearson")]
    found = [direct.sums(batch, wanted, own, modes) for own in parts] if wanted else []
    out = {each.target: ([own[k][0] for own in found], found[0][k][1]) for k, each in enumerate(wanted)}
    for target in (target for target in deviance if target not in out):
        values, invalid = evaluate(batch, [target], summed_kinds(deviance=deviance[target]))[target]
        response, *squares = (values[kind] for kind in summed_kinds(deviance=deviance[target]))
        out[target] = [TargetSums(*map(own.sum, [response, response**2, *squares])) for own in parts], invalid
    return out


def refuse_alone(batch: Batch, target: str, invalid: Invalid) -> None:
    """Without groups there is nothing to go on with, so a target that does not exist refuses the input."""
    if invalid and not batch.job.by and batch.status[0] == OK:
        remedy = "Check the model's link" if target == "conditional" else "Use the conditional target"
        raise FastresidError(f"Cannot compute the {target} target ({invalid[0]}). {remedy}.")
