"""From what a user gives `fit` to a model with placeholders, and from estimates back to a model."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fastresid.engine.likelihood.space import Space
from fastresid.errors import FastresidError, FastresidWarning, choose
from fastresid.io.sources import Source
from fastresid.io.values.columns import Role
from fastresid.io.values.numbers import as_numbers
from fastresid.kernels.families import FAMILIES
from fastresid.model.formula import model_keys
from fastresid.model.glmm import GLMM, Value
from fastresid.model.terms import parse_term, term_name


def from_formula(formula: str, source: Source, by: list[str], keys: dict[str, Any]) -> GLMM:
    """`keys` are those of a model that a formula does not give."""
    if "family" not in keys:
        raise FastresidError(f"A formula needs a `family` (--family): {', '.join(FAMILIES)}.")
    family = FAMILIES[choose("family", str(keys["family"]).lower(), FAMILIES)]
    own = model_keys(formula, source, [*by, *(keys[key] for key in ("trials", "weights") if key in keys)])
    if "trials" in own and keys.get("trials", own["trials"]) != own["trials"]:
        raise FastresidError(
            f"The formula has the trials in {own['trials']!r}, not {keys['trials']!r}. Give them once."
        )
    numbers: dict[str, Any] = {key: domain.start(1.0, 1.0) for key, domain in family.parameters.items()}
    numbers |= {"zero_inflation": 0.5} if keys.get("zero_inflation") else {}
    return GLMM(**keys | own | numbers)


def with_design(model: GLMM, source: Source) -> GLMM:
    """A model whose fixed part is only a column takes that column as its covariate."""
    if not isinstance(model.fixed, str):
        return model
    model = model.replace(n_parameters=None)  # the column's own coefficients are not refitted
    assert isinstance(model.fixed, str)
    values = as_numbers(source.read({model.fixed: Role.NUMBER})[model.fixed])[0]
    if np.fmin.reduce(values, initial=np.inf) == np.fmax.reduce(values, initial=-np.inf):
        return model.replace(fixed={model.fixed: 1.0} if np.nanmax(values) else {"1": 0.0})
    warnings.warn(
        f"The model has no fixed terms, only the column {model.fixed!r}. It is fitted as one covariate beside an "
        "intercept. To refit each coefficient, export the fit again or give a formula.",
        FastresidWarning,
        stacklevel=4,
    )
    return model.replace(fixed={"1": 0.0, model.fixed: 1.0})


def template(model: GLMM, source: Source) -> GLMM:
    """With placeholders. A family's parameter that a column of the records gives stays as it is."""
    random = [
        effect.replace(sd=[1.0] * len(effect.sd), correlation=[0.0] * len(effect.correlation or ()), modes=None)
        for effect in model.random
    ]
    own = {
        key: value
        if isinstance(value, str) and source.has(value)
        else model.distribution.parameters[key].start(1.0, 1.0)
        for key, value in model.distribution_parameters.items()
    }
    unknown = dict.fromkeys(("n_fixed", "n_parameters", "conditional_only", "zero_inflation"))
    return model.replace(fixed=dict.fromkeys(model.terms, 0.0), random=random, **unknown | own)


def _random_names(space: Space, sd: str, correlation: str, intercept: str) -> Iterator[str]:
    for root in space.roots:
        cluster = root.effect.cluster
        terms = [term_name(term) if term else intercept for term in root.effect.parsed_terms]
        yield from (sd.format(term, cluster) for term in terms)
        pairs = zip(*np.tril_indices(len(terms), -1), strict=True) if root.effect.correlation else ()
        yield from (correlation.format(terms[k], terms[j], cluster) for j, k in pairs)


def parameter_names(model: GLMM, space: Space) -> list[str]:
    fixed = [term_name(term) if term else "1" for term, _ in model.coefficients]
    return _distinct([*fixed, *_random_names(space, "sd({}|{})", "cor({},{}|{})", "1"), *space.free.keys], ())


def estimate_columns(model: GLMM, space: Space, taken: Sequence[str]) -> list[str]:
    """As the R exporter names them, and apart from the records' columns."""
    fixed = [f"b_{term_name(parse_term(term))}" for term in model.terms]
    random = _random_names(space, "sd_{1}_{0}", "cor_{2}_{0}_{1}", "intercept")
    return _distinct([*fixed, *random, *space.free.keys], taken, fold=True)


def _distinct(wanted: list[str], taken: Sequence[str], *, fold: bool = False) -> list[str]:
    seen, out = {name.strip().casefold() for name in taken}, []
    for name in wanted:
        while (name.casefold() if fold else name) in seen:
            name += "_"
        seen.add(name.casefold() if fold else name)
        out.append(name)
    return out


def numbers_of(model: GLMM, space: Space) -> np.ndarray:
    """In the order of `Space.reported`; NaN where the model names a column. Coefficients come all or none."""
    fixed = [value for _, value in model.coefficients]
    values = ["" for _ in fixed] if any(isinstance(value, str) for value in fixed) else fixed
    values += [x for factor in model.factors for effect in factor for x in (*effect.sd, *(effect.correlation or ()))]
    values += [model.distribution_parameters[key] for key in space.free.keys]
    return np.array([np.nan if isinstance(value, str) else value for value in values])


def filled(model: GLMM, space: Space, values: Sequence[Value]) -> GLMM:
    """The template with these numbers or names, in the order of `Space.reported`."""
    random = []
    for root in space.roots:
        own, q = [values[place] for place in root.places], len(root.effect.terms)
        random.append(root.effect.replace(sd=own[:q], correlation=own[q:]))
    fixed = dict(zip(model.terms, values, strict=False))
    return model.replace(fixed=fixed, random=random, **dict(zip(space.free.keys, values[space.own], strict=True)))
