"""`from_gpboost`: GPBoost's grouped random effects, with linear fixed effects or boosted trees."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import special

from fastresid.errors import FastresidError, listing, suggest
from fastresid.model.fitters.draft import Draft, Linear
from fastresid.model.glmm import GLMM, RandomEffect

# For each likelihood: the family, the link, and the model's key for each parameter whose name differs.
_LIKELIHOODS: dict[str, tuple[str, str, dict[str, str]]] = {
    "gaussian": ("gaussian", "identity", {"Error_var": "variance", "error_variance": "variance", "scale": "variance"}),
    "t": ("t", "identity", {"scale": "sigma"}),
    "bernoulli_logit": ("binomial", "logit", {}),
    "bernoulli_probit": ("binomial", "probit", {}),
    "binomial_logit": ("binomial", "logit", {}),
    "binomial_probit": ("binomial", "probit", {}),
    "beta_binomial": ("betabinomial", "logit", {}),
    "beta": ("beta", "logit", {}),
    "poisson": ("poisson", "log", {}),
    "negative_binomial": ("nbinom2", "log", {"shape": "theta"}),
    "negative_binomial_1": ("nbinom1", "log", {"dispersion": "alpha"}),
    "gamma": ("gamma", "log", {}),
    "tweedie": ("tweedie", "log", {"dispersion": "phi"}),
}
_WITH_TRIALS = ("binomial_logit", "binomial_probit", "beta_binomial")
_ZERO_PARAMETERS = {"p0": "zero_inflation", "zero": "zero_inflation"}
# Parts of a likelihood's name that only add a parameter, or say how one is estimated.
_VARIANTS = re.compile(
    r"^(hurdle|zero_inflated)_(regression_)?|_varying_(shape|dispersion)|_(heteroscedastic|latent|fixed_p)$"
)


def from_gpboost(
    fit: Any,
    *,
    fixed: Any = None,
    outcome: Any = None,
    keep: str | Sequence[str] | None = None,
    order: str | None = None,
    data: Any = None,
) -> tuple[GLMM, pa.Table]:
    """The model and records of a fitted GPModel with grouped random effects, or of a Booster that has one.

    fixed, outcome: for each fitted row, the whole fixed predictor on the link scale, and the outcome as GPBoost takes
        it. By default they come from the fit, but a Booster that was loaded from a file holds neither.
    keep: further columns of `data` to copy. order: its column of time or position within a cluster.
    data: a table of the fitted rows, in their order.
    A fit that did not converge is converted with a warning.
    """
    booster = fit if type(fit).__name__ == "Booster" else None
    model: Any = getattr(booster, "gp_model", None) if booster else fit
    _refuse_unless_grouped(model, fit)
    state, n = model.model_to_dict(), model.num_data
    likelihood = _VARIANTS.sub("", state["likelihood"])
    if likelihood not in _LIKELIHOODS:
        raise FastresidError(_unsupported(state["likelihood"], likelihood))
    if booster and model.num_sets_fe > 1:
        raise FastresidError(f"The {state['likelihood']} likelihood has several predictors, which must not be boosted.")

    draft = Draft(np.arange(n))
    if outcome is None:
        outcome = _training(booster, "label", "outcome") if booster else state["y"]
    _set_outcome(draft, _by_row("outcome", outcome, n), likelihood, state)
    main, *others = _predictors(model, state)
    if booster or fixed is not None:
        draft.set_fixed(_by_row("fixed", _boosted(booster) if fixed is None else fixed, n), None)
    else:
        draft.set_fixed(main, len(main.coefficients))
        draft.keys["n_parameters"] = _n_parameters(model, state)
    _set_family(draft, model, likelihood, others)
    draft.keys["random"] = [] if model.iid_model else _random_effects(draft, model)

    def original(name: str) -> Any:
        if data is None:
            raise FastresidError(f"The fit holds no column {name!r}. Pass the table that was fitted as `data`.")
        known = list(getattr(data, "column_names", None) or getattr(data, "columns", data))
        if name not in known:
            raise FastresidError(f"No column {name!r} in the data. {suggest(name, map(str, known))}")
        if len(data[name]) != n:
            raise FastresidError(f"The data have {len(data[name]):,} rows, but {n:,} were fitted. Pass just those.")
        return data[name]

    # Boosting and loading both leave the verdict of an optimiser that was never meant to finish.
    converged = bool(booster) or model.model_has_been_loaded_from_saved_file or model._get_convergence_status() == 0
    return draft.finish(keep, order, original, converged=converged)


def _refuse_unless_grouped(model: Any, fit: Any) -> None:
    if type(model).__name__ != "GPModel":
        raise FastresidError(f"Cannot convert a {type(fit).__name__}. Give a fitted GPModel, or a Booster with one.")
    if model is fit and model.used_in_gpboost_algorithm:
        raise FastresidError("This GPModel was trained with a Booster, which holds its fixed part. Give the Booster.")
    if model is fit and not model.model_fitted:
        raise FastresidError("The GPModel has not been fitted. Call its fit() first.")
    if model.num_gp:
        raise FastresidError("A Gaussian process (gp_coords) cannot be converted. Only grouped random effects can.")
    if model.free_raw_data:
        raise FastresidError("The GPModel no longer holds its groups. Refit it with free_raw_data=False.")
    if (rate := model.likelihood_learning_rate) != 1:
        raise FastresidError(f"A likelihood_learning_rate of {rate:g} defines no distribution. Refit without it.")


def _unsupported(name: str, likelihood: str) -> str:
    if likelihood == "lognormal":
        return (
            f"GPBoost's {name} likelihood has a constant sd on the log scale, and fastresid's lognormal family on the "
            "outcome's own. Refit the logarithm of the outcome as gaussian."
        )
    return f"The {name} likelihood is not supported. Use {listing(_LIKELIHOODS, len(_LIKELIHOODS))}."


def _by_row(what: str, values: Any, n: int) -> np.ndarray:
    values = np.asarray(values)
    if values.shape != (n,) or values.dtype.kind not in "biuf":
        raise FastresidError(
            f"`{what}` has shape {values.shape} and type {values.dtype}. Give a number for each of the {n:,} rows."
        )
    return values.astype(np.float64)


def _training(booster: Any, part: str, argument: str) -> Any:
    values = getattr(getattr(booster, "train_set", None), part, None)
    if values is None:
        raise FastresidError(f"The Booster no longer holds its training {part}. Pass `{argument}`.")
    return values


def _boosted(booster: Any) -> np.ndarray:
    trees = booster.predict(_training(booster, "data", "fixed"), pred_latent=True, ignore_gp_model=True)
    return trees if booster.train_set.init_score is None else trees + booster.train_set.init_score


def _set_outcome(draft: Draft, y: np.ndarray, likelihood: str, state: dict[str, Any]) -> None:
    weights = state["weights"]
    if likelihood in _WITH_TRIALS:
        return draft.set_outcome(y, trials=weights)
    if state["likelihood"] != "gaussian" and weights is not None and np.any(weights != 1):
        raise FastresidError(
            f"The weights of a {state['likelihood']} fit multiply its log-likelihood, and define no distribution. "
            "Refit without them."
        )
    draft.set_outcome(y, weights=weights)


def _predictors(model: Any, state: dict[str, Any]) -> list[Linear]:
    """Of the mean, and then of each parameter that the likelihood regresses on the same design."""
    sets, design = model.num_sets_fe, state.get("X", np.empty((model.num_data, 0)))
    coefficients = np.split(state.get("coefs", np.empty(0)), sets)
    offsets = np.split(state["offset"], sets) if state["has_offset"] else [None] * sets
    names = (model.coef_names or [])[: design.shape[1]]
    return [Linear(names, design, *own) for own in zip(coefficients, offsets, strict=True)]


def _auxiliary(model: Any) -> dict[str, float]:
    table = model.get_aux_pars()
    return {} if table is None else table.iloc[0].to_dict()


def _set_family(draft: Draft, model: Any, likelihood: str, predictors: list[Linear]) -> None:
    family, link, keys = _LIKELIHOODS[likelihood]
    values: dict[str, Any] = _auxiliary(model)
    if likelihood == "gaussian" and not values and not predictors:  # it is then the first of the covariance's
        values["Error_var"] = model.get_cov_pars(format_pandas=False)[0]
    for suffix, predictor in zip(model.extra_fe_block_suffixes, predictors, strict=True):
        values[suffix.lstrip("_")] = (special.expit if suffix == "_zero" else np.exp)(predictor.values())
    values = {(keys | _ZERO_PARAMETERS).get(name, name): value for name, value in values.items()}
    draft.keys |= {"family": family, "link": link}
    draft.set_parameters(**({"sigma": np.sqrt(values["variance"])} if family == "gaussian" else values))


def _n_parameters(model: Any, state: dict[str, Any]) -> int:
    """Those that were estimated. A t's df or a Tweedie's power that is held shows only in its value."""
    options, held = state["params"], state["likelihood_additional_param"] or 2
    auxiliary = [name for name, value in _auxiliary(model).items() if name not in ("df", "power") or value != held]
    covariances = len(state["cov_pars"]) - np.sum(np.equal(options["estimate_cov_par_index"], 0)) - model.iid_model
    return int(state.get("num_coef", 0) + covariances + (len(auxiliary) if options["estimate_aux_pars"] else 0))


def _add_labels(draft: Draft, name: str, values: np.ndarray) -> str:
    labels = values.tolist()
    if any(label is None or label != label for label in labels):
        raise FastresidError(f"{name!r} has missing labels, which GPBoost takes for one group. Drop or label them.")
    return draft.add(name, np.array(labels))  # columns of unlike types are stored together, as objects


def _random_effects(draft: Draft, model: Any) -> list[RandomEffect]:
    """GPBoost lists the intercepts that were not dropped, and then the slopes. All are independent."""
    dropped = model.drop_intercept_group_rand_effect
    owners = [k for k in range(model.num_group_re) if dropped is None or not dropped[k]]
    terms, names = ["1"] * len(owners), dict(zip(owners, map(str, model.re_comp_names), strict=False))
    for k, full_name in enumerate(model.re_comp_names[len(owners) :]):
        owner = model.ind_effect_group_rand_coef[k] - 1
        names[owner], _, slope = full_name.rpartition("_rand_coef_")
        owners.append(owner)
        terms.append(draft.term(slope, model.group_rand_coef_data[:, k], share=True))
    sds = np.sqrt(model.get_cov_pars(format_pandas=False)[-len(terms) :])
    outer = "" if model.cluster_ids is None else _add_labels(draft, "cluster_ids", model.cluster_ids) + ":"
    random = []
    for factor, name in sorted(names.items()):
        own = [k for k, owner in enumerate(owners) if owner == factor]
        cluster = outer + _add_labels(draft, name, model.group_data[:, factor])
        random.append(RandomEffect(cluster, [terms[k] for k in own], [sds[k] for k in own]))
    return random
