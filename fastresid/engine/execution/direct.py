"""The targets that need no integral over a posterior: conditional, typical, and the marginal moments."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastresid.engine.binding.batch import Batch
from fastresid.engine.execution.approximations import Approximation, approximate, tabulate
from fastresid.engine.execution.blocks import Columns, Finisher, Load, Sums, finish
from fastresid.engine.execution.modes import Modes, conditional_modes
from fastresid.io.values.partition import Partition
from fastresid.kernels import stages
from fastresid.kernels.block import Stage
from fastresid.kernels.families.base import Data
from fastresid.kernels.marginal import out_of_reach
from fastresid.kernels.posterior import EFFECT_LIMIT, HOIST_LIMIT
from fastresid.kernels.residuals import needs_spread
from fastresid.kernels.scene import Cargo
from fastresid.kernels.stages import LOG_MAX, TargetInputs, TargetSums, Wanted

Invalid = dict[int, str]  # the groups for which a target does not exist, and why


def load_of(batch: Batch, *, as_distribution: bool = False) -> Load:
    """The batch's records. As a distribution, their weights are absorbed."""
    records, uses_exp = (
        Cargo(batch.distribution if as_distribution else batch.data, batch.eta),
        batch.job.link.uses_exp,
    )
    if batch.trusted:
        limit = HOIST_LIMIT if uses_exp else np.inf
        return Load(batch.job, records, uses_exp, (-limit, limit))
    return Load(batch.job, records, uses_exp and bool(np.abs(batch.eta_range).max() < HOIST_LIMIT))


def uniforms(batch: Batch, kinds: Sequence[str]) -> np.ndarray | None:
    return batch.keys.uniforms("randomising") if "quantile" in kinds and batch.job.family.has_steps else None


def _approximation(batch: Batch, d: Data, kinds: Sequence[str]) -> Approximation | None:
    """Of the marginal moments, if they are dear and many records share all but their predictor."""
    job, core = batch.job, batch.job.family.core
    if np.ndim(batch.sd) or job.runtime.block_for(batch.n) < job.runtime.block:
        return None
    if core.quadratic:
        spread = needs_spread(job.family, d, kinds)
        return approximate(job.runtime, job.link, float(batch.sd), spread) if job.link.integrated else None
    parameters = [d.parameters[key] for key in core.parameters]
    if not job.link.bends or d.weights is not None or any(map(np.ndim, parameters)):
        return None
    return tabulate(job.runtime, core, job.link, float(batch.sd), tuple(map(float, parameters)))


def _prepared(batch: Batch, wanted: Sequence[Wanted]) -> tuple[Load, TargetInputs]:
    job, kinds = batch.job, [kind for each in wanted for kind in each.kinds]
    load, inputs = (
        load_of(batch, as_distribution="quantile" in kinds or "log_density" in kinds),
        TargetInputs(v=uniforms(batch, kinds)),
    )
    if not (batch.factors and any(each.target == "marginal" for each in wanted)):
        return load, inputs
    sd = batch.sd
    if job.link.name == "log":
        load = load._replace(hoist=load.hoist and bool(np.max(sd) ** 2 / 2 < EFFECT_LIMIT))
    if (approximation := _approximation(batch, load.records.d, kinds)) is None:
        return load, inputs._replace(sd=sd)
    form, low, high = approximation
    if batch.trusted:
        load = load._replace(limits=(max(low, load.limits[0]), min(high, load.limits[1])))
    holds = batch.trusted or (low < batch.eta_range[0] and batch.eta_range[1] < high)
    return load, inputs._replace(sd=sd, approximation=form if holds else None)


def _run(batch: Batch, load: Load, wanted: Sequence[Wanted], last: Finisher, modes: Modes | None) -> list[Invalid]:
    """Runs the last stage, with the modes in the same trip if they are needed and not yet known."""
    if not any(each.target == "conditional" for each in wanted) or not batch.factors:
        finish(load, last)
    elif modes is not None or not (modes := conditional_modes(batch, load, last)).finished:
        finish(load._replace(records=load.records._replace(conditional=modes.eta)), last)
    troubled = np.any(last.flags, axis=0)
    return [
        invalid_groups(batch, each.target, modes) if bad else {} for each, bad in zip(wanted, troubled, strict=True)
    ]


def columns(
    batch: Batch, wanted: Sequence[Wanted], modes: Modes | None = None
) -> list[tuple[dict[str, np.ndarray], Invalid]]:
    """For each target, its kinds by record."""
    load, inputs = _prepared(batch, wanted)
    last = Columns(Stage(stages.target_records, (tuple(wanted),)), inputs, sum(len(x.kinds) for x in wanted), batch.n)
    invalid, values = _run(batch, load, wanted, last, modes), iter(last.values)
    return [({kind: next(values) for kind in each.kinds}, own) for each, own in zip(wanted, invalid, strict=True)]


def sums(
    batch: Batch, wanted: Sequence[Wanted], parts: Partition, modes: Modes | None = None
) -> list[tuple[TargetSums, Invalid]]:
    """For each target, its sums over `parts`. Without `modes`, those must be the groups."""
    load, inputs = _prepared(batch, wanted)
    last = Sums(Stage(stages.target_sums, (tuple(wanted),)), inputs, parts)
    invalid = _run(batch, load, wanted, last, modes)
    return list(zip(last.totals(), invalid, strict=True))


def invalid_groups(batch: Batch, target: str, modes: Modes | None = None) -> Invalid:
    """Finds the records whose mean does not exist, on the host. A group whose mean overflows fails."""
    job, sd = batch.job, batch.sd if batch.factors and target not in ("conditional", "typical") else None
    eta = modes.eta if modes is not None and target == "conditional" else batch.eta

    def words(record: int) -> str:
        where = f"the predictor is {eta[record]:g} in {batch.locate(record)}"
        if sd is None:
            return f"invalid mean: {where}, which gives no {job.family} mean under the {job.link} link"
        return (
            f"no {target} expectation: {where} with sd {np.broadcast_to(sd, batch.n)[record]:g}, so over 1e-10 of the "
            f"random effects give no {job.family} mean under the {job.link} link"
        )

    if job.link.name == "log" and (too_large := eta + (0 if sd is None else sd * sd / 2) > LOG_MAX).any():
        overflow = f"overflow: the {target} mean in {{}} is over 1e308"
        batch.fail(batch.reasons(too_large, lambda record: overflow.format(batch.locate(record))))
    if (lost := out_of_reach(job.family, job.link, eta, sd)) is not None:
        batch.fail(
            batch.reasons(
                lost, lambda record: f"overflow: the sd is too large to integrate over in {batch.locate(record)}"
            )
        )
    invalid: Any = job.link.invalid(eta, sd, job.family.means)
    return {} if invalid is None else batch.reasons(invalid, words)
