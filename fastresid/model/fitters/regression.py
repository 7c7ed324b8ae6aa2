"""statsmodels' least squares, GLM and beta regression."""

from typing import Any

import numpy as np

from fastresid.errors import FastresidError, listing
from fastresid.model.fitters.draft import Draft, Linear

# By class name, since statsmodels derives unlike links from one another: Probit is a Logit.
_FAMILIES = {"Gaussian": "gaussian", "Binomial": "binomial", "Poisson": "poisson"}
_FAMILIES |= {"NegativeBinomial": "nbinom2", "Gamma": "gamma", "Tweedie": "tweedie"}
_LINKS = ("log", "logit", "probit", "cloglog")
_POWERS = {1.0: "identity", -1.0: "inverse", 0.5: "sqrt"}


def linear(model: Any, params: Any, names: Any = None) -> Linear:
    """The model's predictor. Its coefficients, and their names, come first among those of all the parameters."""
    k = model.exog.shape[1]
    offsets = [getattr(model, name, None) for name in ("offset", "exposure")]  # the exposure is stored as its log
    given = [np.broadcast_to(offset, len(model.endog)) for offset in offsets if offset is not None]
    offset = np.sum(given, axis=0) if np.any(given) else None
    return Linear((names or model.exog_names)[:k], model.exog, np.asarray(params)[:k], offset)


def _link(link: Any) -> str:
    kind = type(link).__name__
    name = kind.lower() if kind.lower() in _LINKS else _POWERS.get(getattr(link, "power", 0))
    if name is None:
        raise FastresidError(f"The {kind} link is not supported. Use {listing([*_LINKS, *_POWERS.values()])}.")
    return name


def _n_fixed(result: Any) -> int:
    return round(len(result.model.endog) - result.df_resid)


def _least_squares(result: Any, draft: Draft) -> None:
    model = result.model
    draft.keys |= {"family": "gaussian", "sigma": np.sqrt(result.scale)}
    draft.set_outcome(model.endog, weights=model.weights)
    draft.set_fixed(linear(model, result.params)._replace(offset=None), _n_fixed(result))  # fit() ignores an offset


def _family_keys(result: Any) -> dict[str, Any]:
    given, kind = result.model.family, type(result.model.family).__name__
    family = _FAMILIES.get(kind)
    if family is None:
        raise FastresidError(f"The {kind} family is not supported. Use {listing(_FAMILIES)}.")
    keys: dict[str, Any] = {"family": family, "link": _link(given.link)}
    if family == "gaussian":
        return keys | {"sigma": np.sqrt(result.scale)}
    if family == "gamma":
        return keys | {"shape": 1 / result.scale}
    if family == "tweedie":
        if not 1 < given.var_power < 2:
            raise FastresidError(
                f"The Tweedie family's var_power is {given.var_power:g}, but must be strictly between 1 and 2. "
                "For 0, 1 or 2, refit with the Gaussian, Poisson or Gamma family."
            )
        return keys | {"phi": result.scale, "power": given.var_power, "n_parameters": _n_fixed(result) + 1}
    if result.scale != 1:
        raise FastresidError(
            f"A {kind} fit with scale {result.scale:.4g} is a quasi-likelihood, which defines no distribution. "
            "Refit without `scale`."
        )
    return keys | ({"theta": 1 / given.alpha} if family == "nbinom2" else {})


def _glm(result: Any, draft: Draft) -> None:
    model = result.model
    draft.keys |= _family_keys(result)
    if np.any(model.freq_weights != 1):
        raise FastresidError("freq_weights make one row stand for several records. Repeat the rows, and refit.")
    trials, weights = None, model.var_weights
    if draft.keys["family"] == "binomial":
        trials = np.broadcast_to(model.n_trials, model.endog.shape)
        if np.all(trials == 1) and np.all(weights % 1 == 0):  # proportions, with their trials as weights
            trials, weights = weights, trials
    draft.set_outcome(model.endog, trials=trials, weights=weights)
    draft.set_fixed(linear(model, result.params), _n_fixed(result))


def _beta(result: Any, draft: Draft) -> None:
    model = result.model
    draft.keys |= {"family": "beta", "link": _link(model.link), "n_parameters": len(result.params)}
    draft.set_outcome(model.endog)
    draft.set_fixed(linear(model, result.params)._replace(offset=None), model.exog.shape[1])  # it too ignores one
    draft.set_parameters(precision=np.asarray(model.predict(np.asarray(result.params), which="precision")))


CONVERTERS = {"GLM": _glm, "OLS": _least_squares, "WLS": _least_squares, "BetaModel": _beta}
