"""A model matched to a source of records: which columns are read, and where each parameter comes from."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from fastresid.engine.binding.design import all_terms
from fastresid.engine.binding.estimates import Estimates
from fastresid.engine.device.runtime import Runtime
from fastresid.errors import FastresidError, choose, names, suggest
from fastresid.io.sources import Source, open_source
from fastresid.io.values.columns import Role
from fastresid.kernels.families.base import Family
from fastresid.kernels.links import LINKS, Link
from fastresid.kernels.numerics.matrices import UNROLLED, is_long
from fastresid.model.files import ModelLike, resolve_inputs
from fastresid.model.glmm import GLMM
from fastresid.model.terms import computed
from fastresid.resources import whole_number
from fastresid.settings import Settings


def group_parameters(model: GLMM) -> list[str]:
    """The named parameters that are constant within a group."""
    values = [value for _, value in model.coefficients] + [model.n_fixed, model.n_parameters]
    values += [value for block in model.random for value in (*block.sd, *(block.correlation or ()))]
    return names(value for value in values if isinstance(value, str))


def record_parameters(model: GLMM) -> list[str]:
    """The named parameters that may differ between records."""
    return names(value for value in model.distribution_parameters.values() if isinstance(value, str))


def read_estimates(
    estimates: Any, model: GLMM, by: Sequence[str], encoding: str | None, also: Sequence[str] = ()
) -> Estimates | None:
    if estimates is None or isinstance(estimates, Estimates):
        return estimates
    source = open_source(estimates, "the estimates", encoding, gaps=True)
    found = [name for name in names([*group_parameters(model), *record_parameters(model), *also]) if source.has(name)]
    return Estimates(source, by, found)


@dataclasses.dataclass(frozen=True)
class Job:
    source: Source
    model: GLMM
    by: list[str]
    estimates: Estimates | None
    runtime: Runtime
    seed: int = 0
    keep: Sequence[str] = ()
    covariates: Sequence[str] = ()  # of the checks; they are among `keep`
    observed: bool = True  # whether the outcome is read
    tails: bool = False  # whether tail probabilities are needed
    design: bool = False  # whether the values of the fixed terms are kept
    variances: bool = False  # whether a family that has no variance is refused
    cuts: Sequence[str] = ("clusters", "groups", "nowhere")  # where batches may be cut, in order of preference
    ordered: bool = False  # whether the model's `order` column is needed
    direct: bool = False  # whether all work is done in blocks, so that the device can check the values
    lenient: bool = False  # whether a bad value fails its group alone, and does not refuse the input

    @staticmethod
    def open(
        records: Any,
        model: ModelLike | None,
        settings: Settings,
        *,
        by: str | Sequence[str] | None = None,
        estimates: Any = None,
        seed: int = 0,
    ) -> "Job":
        records, model, groups, estimates = resolve_inputs(records, model, by, estimates, settings.encoding)
        source = open_source(records, encoding=settings.encoding, as_records=True)
        table = read_estimates(estimates, model, groups, settings.encoding)
        return Job(source, model, groups, table, Runtime(settings), whole_number("seed", seed, 0, 2**64 - 1))

    @staticmethod
    def from_keywords(records: Any, model: ModelLike | None, keywords: dict[str, Any]) -> "Job":
        """For a public function that passes on its user's keywords unseen."""
        for keyword in keywords:
            choose("option", keyword, ("by", "estimates", "seed", *Settings._fields))
        own = {keyword: value for keyword, value in keywords.items() if keyword not in Settings._fields}
        return Job.open(records, model, Settings(*map(keywords.get, Settings._fields)), **own)

    @property
    def family(self) -> Family:
        return self.model.distribution

    @property
    def link(self) -> Link:
        return LINKS[self.model.link]

    @property
    def long_terms(self) -> int:
        """How many terms the model's long effects have."""
        return sum(filter(is_long, (sum(len(block.terms) for block in blocks) for blocks in self.model.factors)))

    def fewer(self, records: int) -> int:
        """The records to hold in place of so many, since those of long effects and wide designs take more memory."""
        width = self.long_terms + (len(self.model.fixed) if self.design else 0)
        return max(records * UNROLLED // max(width, UNROLLED), 1)

    def without_modes(self) -> "Job":
        """For work that does not use supplied modes, which then need not be there."""
        random = [block.replace(modes=None) for block in self.model.random]
        return dataclasses.replace(self, model=self.model.replace(random=random))

    def estimated(self, name: str) -> bool:
        return self.estimates is not None and name in self.estimates.numbers

    def columns(self) -> dict[str, Role]:
        """The columns of the records to read."""
        model = self.model
        parts = [part for term in all_terms(model) for part in term]
        for part in parts:
            self._refuse_r_spelling(self._stored(part.column))
        for name in record_parameters(model):
            if self.estimated(name) and self.source.has(name) and name not in self.by:
                raise FastresidError(f"{name!r} is a column of both the records and the estimates. Rename or drop one.")
        parameters = [name for name in group_parameters(model) + record_parameters(model) if not self.estimated(name)]
        for name in parameters:
            if self.source.has(name):
                continue
            if self.estimates:
                known = self.estimates.names + self.source.names
                raise FastresidError(f"No column {name!r} in the estimates or the records. {suggest(name, known)}")
            raise FastresidError(
                f"No column {name!r} in {self.source.description}. {suggest(name, self.source.names)} "
                "If it is in a table of estimates, give that with `estimates` (--estimates)."
            )
        if model.order and self.observed and not self.source.has(model.order):
            parameters.append(model.order)  # reading it names the fault, even where the order is not needed
        numbers = [model.outcome if self.observed else None, model.trials, model.weights, *parameters]
        numbers += [model.fixed] if isinstance(model.fixed, str) else []
        numbers += [name for block in model.random for name in block.modes or ()]
        numbers += map(
            self._stored, filter(None, [model.offset, *(part.column for part in parts if part.level is None)])
        )
        labels = [*self.by, *model.cluster_columns, *(part.column for part in parts if part.level is not None)]
        wanted = {name: Role.NUMBER for name in numbers if name}
        for name in names(self.keep):
            wanted[name] = Role.VALUE if name in self.covariates or name in wanted else Role.COPY
        order = model.order if self.ordered or model.order in self.keep else None
        if order:
            wanted[order] = Role.ORDER
        return wanted | {name: Role.ORDERED_LABEL if name == order else Role.LABEL for name in labels}

    def _stored(self, name: str) -> str:
        """The column that holds a term's values, or that they are computed from."""
        return name if (call := computed(name)) is None or self.source.has(name) else call[1]

    def _refuse_r_spelling(self, name: str) -> None:
        stems = [c for c in self.source.names if c and name.startswith(c) and name[len(c) :].strip()]
        if stems and not self.source.has(name):
            stem = max(stems, key=len)
            raise FastresidError(
                f"No column {name!r} in {self.source.description}. {suggest(name, self.source.names)} "
                f"If it is a level of a factor, as R prints them, write '{stem}[{name[len(stem) :]}]'."
            )
