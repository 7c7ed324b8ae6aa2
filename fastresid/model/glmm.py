"""The description of a fitted model."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from fastresid.errors import FastresidError, choose, listing
from fastresid.kernels.families import FAMILIES, ZERO_INFLATED
from fastresid.kernels.families.base import Family
from fastresid.kernels.families.domains import COUNT, FINITE, NOT_NEGATIVE, PROBABILITY, Domain, Rule
from fastresid.kernels.links import LINKS
from fastresid.model.covariance import covariance_root
from fastresid.model.terms import Term, parse_term

Value = float | str  # a number, or the name of a column in the records or the estimates
MAX_TERMS = 64
_SHORT_BLOCK = 16  # terms: a factor may have any number of blocks that are no longer


def _value(key: str, value: object, domain: Domain | None) -> Value:
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise FastresidError(f"{key} must be a number or the name of a column, not {value!r}.")
    if domain and not (-1e308 < cast(float, value) < 1e308 and domain.holds(float(value))):
        raise FastresidError(f"{key} is {value}, but must be {domain.words}.")
    return float(value)


def _column(key: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise FastresidError(f"{key} must be the name of a column, not {value!r}.")
    return value


def _several(value: Any) -> list[Any]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


def _distinct_terms(key: str, texts: Iterable[object]) -> None:
    seen: dict[tuple[str, ...], object] = {}
    for text in texts:
        parts = tuple(sorted(map(repr, parse_term(text))))
        if parts in seen:
            raise FastresidError(f"{key} has the same term twice, as {seen[parts]!r} and {text!r}. Keep one.")
        seen[parts] = text


class _Description:
    """A frozen record whose constructor takes the keys of the model file."""

    def _freeze(self, **values: Any) -> None:
        for key, value in values.items():
            object.__setattr__(self, key, value)

    def to_dict(self) -> dict[str, Any]:
        """The keys that are set, as a model file holds them."""
        return {key: list(v) if isinstance(v, tuple) else v for key, v in vars(self).items() if v is not None}

    def replace(self, **keys: Any) -> Any:
        """A copy with some keys changed."""
        return type(self)(**self.to_dict() | keys)


@dataclasses.dataclass(frozen=True, init=False)
class RandomEffect(_Description):
    """The random effects of one grouping factor.

    cluster: a column, or columns joined by `:`. terms: what varies between clusters, by default the intercept.
    sd: one for each term. correlation: the lower triangle by rows, by default zero.
    modes: columns that hold the fitter's own estimates; without them the modes are solved for.
    """

    cluster: str
    terms: tuple[str, ...]
    sd: tuple[Value, ...]
    correlation: tuple[Value, ...] | None
    modes: tuple[str, ...] | None

    def __init__(
        self,
        /,
        cluster: str | None = None,
        terms: str | Sequence[str] = ("1",),
        sd: Value | Sequence[Value] | None = None,
        correlation: Value | Sequence[Value] | None = None,
        modes: str | Sequence[str] | None = None,
        **unknown: Any,
    ) -> None:
        for key in unknown:
            choose("key of a random effect", key, [field.name for field in dataclasses.fields(self)])
        cluster, texts = _column("cluster", cluster), _several(terms)
        for part in cluster.split(":"):
            _column(f"Each part of cluster {cluster!r}", part)
        q = len(texts)
        if not 1 <= q <= MAX_TERMS:
            raise FastresidError(f"The random effect of {cluster!r} has {q} terms; give from 1 to {MAX_TERMS}.")
        _distinct_terms(f"The random effect of {cluster!r}", texts)

        def sized(key: str, given: Any, size: int) -> list[Any]:
            values = [] if given is None else _several(given)
            if len(values) != size:
                raise FastresidError(
                    f"{key} of {cluster!r} has {len(values)} values, but its terms ({listing(texts)}) need {size}."
                )
            return values

        sds = tuple(_value(f"sd of {cluster!r}", v, NOT_NEGATIVE) for v in sized("sd", sd, q))
        pairs = None
        if correlation is not None and _several(correlation):
            given = sized("correlation", correlation, q * (q - 1) // 2)
            pairs = tuple(_value(f"correlation of {cluster!r}", v, None) for v in given)
            known = not any(isinstance(v, str) for v in pairs)
            varies = np.array([[1.0 if v else 0.0 for v in sds]])
            if known and not covariance_root(varies, np.array([pairs]))[1][0]:
                raise FastresidError(
                    f"correlation of {cluster!r} is [{listing(pairs)}], which no correlation matrix has. "
                    "Give the lower triangle by rows, with all its digits."
                )
        columns = None if modes is None else tuple(_column("modes", v) for v in sized("modes", modes, q))
        self._freeze(cluster=cluster, terms=tuple(map(str, texts)), sd=sds, correlation=pairs, modes=columns)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns whose labels together name a cluster."""
        return tuple(dict.fromkeys(part.strip() for part in self.cluster.split(":")))

    @property
    def parsed_terms(self) -> list[Term]:
        return [parse_term(text) for text in self.terms]


@dataclasses.dataclass(frozen=True, init=False)
class GLMM(_Description):
    """A fitted generalised linear mixed model. The keys are those of a model file; see docs/models.md.

    The family's own parameters go by their names: `GLMM(family="nbinom2", theta=1.5, ...)`.
    Any parameter may be a number, or the name of a column in the records or the estimates.
    """

    family: str
    link: str
    outcome: str
    trials: str | None
    order: str | None
    weights: str | None
    offset: str | None
    zero_inflation: Value | None
    n_fixed: Value | None
    n_parameters: Value | None
    conditional_only: bool | None  # the sds give the fitter's modes, but do not describe the population
    fixed: str | tuple[tuple[str, Value], ...]
    random: tuple[RandomEffect, ...]
    parameters: tuple[tuple[str, Value], ...]  # the family's own, by name

    def __init__(
        self,
        /,
        family: str | None = None,
        outcome: str | None = None,
        fixed: str | Mapping[str, Value] | None = None,
        random: RandomEffect | Sequence[RandomEffect | Mapping[str, Any]] = (),
        *,
        link: str | None = None,
        trials: str | None = None,
        order: str | None = None,
        weights: str | None = None,
        offset: str | None = None,
        zero_inflation: Value | None = None,
        n_fixed: Value | None = None,
        n_parameters: Value | None = None,
        conditional_only: bool | None = None,
        **parameter: Value,
    ) -> None:
        keys = [f.name for f in dataclasses.fields(self)[:-1]] + [
            key for f in FAMILIES.values() for key in f.parameters
        ]
        for key in parameter:
            choose("model key", key, keys)
        for key, given in {"family": family, "outcome": outcome, "fixed": fixed}.items():
            if given is None:
                raise FastresidError(f"The model has no {key!r}. It needs family, outcome and fixed.")
        kind = FAMILIES[choose("family", family.lower() if isinstance(family, str) else family, FAMILIES)]
        if link is None and kind.link is None:
            raise FastresidError(
                f"A {kind} model must name its link, as packages disagree on the default. Set it to log or inverse."
            )
        if kind.only_link and link not in (None, kind.only_link):
            raise FastresidError(f"The {kind} family is defined for the {kind.only_link} link only, not {link!r}.")
        takes = dict.fromkeys(kind.parameters, True) | {
            "trials": kind.has_trials,
            "zero_inflation": kind.name in ZERO_INFLATED,
        }
        for key, extra in (parameter | {"trials": trials, "zero_inflation": zero_inflation}).items():
            if extra is not None and not takes.get(key):
                own = "parameter is" if len(kind.parameters) == 1 else "parameters are"
                instead = f" Its {own} {listing(kind.parameters)}." if key in parameter and kind.parameters else ""
                raise FastresidError(f"The {kind} family takes no {key!r}; remove it.{instead}")
        for key in kind.parameters:
            if parameter.get(key) is None:
                raise FastresidError(f"The {kind} family needs {key!r}, as a number or the name of a column.")
        if not isinstance(conditional_only, bool | None):
            raise FastresidError(f"conditional_only must be true or false, not {conditional_only!r}.")
        columns = {"outcome": outcome, "trials": trials, "order": order, "weights": weights, "offset": offset}
        values = {
            "zero_inflation": (zero_inflation, PROBABILITY),
            "n_fixed": (n_fixed, COUNT),
            "n_parameters": (n_parameters, COUNT),
        }
        self._freeze(
            family=kind.name,
            link=choose("link", kind.link if link is None else link, LINKS),
            **{key: None if name is None else _column(key, name) for key, name in columns.items()},
            **{key: None if v is None else _value(key, v, domain) for key, (v, domain) in values.items()},
            conditional_only=conditional_only or None,
            fixed=_fixed(fixed, offset),
            random=tuple(_random_effect(block) for block in _several(random)),
            parameters=tuple((key, _value(key, parameter[key], domain)) for key, domain in kind.parameters.items()),
        )
        for blocks in self.factors:
            sizes = [len(block.terms) for block in blocks]
            if sum(sizes) > MAX_TERMS and max(sizes) > _SHORT_BLOCK:
                raise FastresidError(
                    f"The random effects of {blocks[0].cluster!r} have {sum(sizes)} terms together; "
                    f"give at most {MAX_TERMS}."
                )

    def to_dict(self) -> dict[str, Any]:
        keys = super().to_dict()
        keys.update(keys.pop("parameters"))
        fixed = self.fixed if isinstance(self.fixed, str) else dict(self.fixed)
        return keys | {"fixed": fixed, "random": [block.to_dict() for block in self.random]}

    @property
    def distribution(self) -> Family:
        """The family, with any zero inflation wrapped around it."""
        return ZERO_INFLATED[self.family] if self.zero_inflation else FAMILIES[self.family]

    @property
    def distribution_parameters(self) -> dict[str, Value]:
        """The value of each parameter of `distribution`."""
        return dict(self.parameters) | ({"zero_inflation": self.zero_inflation} if self.zero_inflation else {})

    def rules(self, *, variance: bool) -> tuple[Rule, ...]:
        """That the family's parameters must obey together, and if need be those under which it has a `variance`."""
        family = FAMILIES[self.family]
        return family.rules + (family.variance_rules if variance else ())

    @property
    def support(self) -> Domain:
        return self.distribution.outcomes(trials=self.trials is not None)

    @property
    def coefficients(self) -> list[tuple[Term, Value]]:
        """The fixed terms with their coefficients; empty if a column holds the fixed predictor."""
        return [] if isinstance(self.fixed, str) else [(parse_term(text), value) for text, value in self.fixed]

    @property
    def terms(self) -> list[str]:
        """The fixed terms as they are written; empty if a column holds the fixed predictor."""
        return [] if isinstance(self.fixed, str) else [text for text, _ in self.fixed]

    @property
    def factors(self) -> list[list[RandomEffect]]:
        """The random effects by grouping factor. Blocks on the same clusters, as from lme4's `||`, share one."""
        factors: dict[frozenset[str], list[RandomEffect]] = {}
        for block in self.random:
            factors.setdefault(frozenset(block.columns), []).append(block)
        return list(factors.values())

    @property
    def cluster_columns(self) -> list[str]:
        return list(dict.fromkeys(column for block in self.random for column in block.columns))


def _fixed(fixed: object, offset: str | None) -> str | tuple[tuple[str, Value], ...]:
    if isinstance(fixed, str):
        if offset is not None:
            raise FastresidError(
                f"offset {offset!r} would count twice: {fixed!r} holds the whole fixed predictor. Remove offset."
            )
        return _column("fixed", fixed)
    if not hasattr(fixed, "items"):
        raise FastresidError(f"fixed must be a column's name or a table from term to coefficient, not {fixed!r}.")
    pairs = list(fixed.items())
    _distinct_terms("fixed", [term for term, _ in pairs])
    for term, value in pairs:
        if isinstance(value, Mapping):
            raise FastresidError(
                f"The coefficient of {term!r} is a table. In TOML, put quotes round a term with a dot."
            )
    return tuple((str(term), _value(f"The coefficient of {term!r}", value, FINITE)) for term, value in pairs)


def _random_effect(block: object) -> RandomEffect:
    if isinstance(block, Mapping):
        return RandomEffect(**block)
    if not isinstance(block, RandomEffect):
        raise FastresidError(f"random must hold random effects, each with cluster and sd, not {block!r}.")
    return block
