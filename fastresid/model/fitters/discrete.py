"""statsmodels' models of binary outcomes and of counts: plain, truncated, zero-inflated and hurdle."""

from typing import Any

import numpy as np

from fastresid.errors import FastresidError
from fastresid.model.fitters.draft import Draft, Linear
from fastresid.model.fitters.regression import linear


def used_rows(model: Any) -> np.ndarray:
    """Of those that a model was given. A truncated model drops some without a word."""
    if hasattr(model, "truncation"):
        return np.ravel(model.data.endog) > model.truncation
    return np.ones(len(model.endog), bool)


def _count_family(main: Any, alpha: float, mu: np.ndarray) -> tuple[str, dict[str, Any]]:
    """The family and its parameter. Where the variance has another power of the mean, that differs by record."""
    kind, method = type(main).__name__, getattr(main, "loglike_method", None)
    if kind == "Poisson":
        return "poisson", {}
    if kind == "GeneralizedPoisson":
        root = 1 + alpha * mu**main.parameterization
        if np.any(root <= 0):
            raise FastresidError(f"With alpha {alpha:.4g}, the fit gives some records no distribution. Refit it.")
        return "genpois", {"phi": root**2}
    if method == "geometric":
        return "nbinom2", {"theta": 1.0}
    if not alpha > 0:
        raise FastresidError(f"The negative binomial's alpha is {alpha:.4g}, but must be positive. Refit as Poisson.")
    power = {"nb1": 1, "nb2": 2}[method] if kind == "NegativeBinomial" and method else main.parameterization
    return ("nbinom1", {"alpha": alpha}) if power == 1 else ("nbinom2", {"theta": mu ** (2 - power) / alpha})


def _set_design(result: Any, draft: Draft, predictor: Linear) -> None:
    if type(getattr(result, "_results", result)).__name__.startswith("L1"):
        raise FastresidError("fit_regularized gives penalised estimates. Refit the selected terms with fit().")
    k = len(predictor.coefficients)
    n_fixed = int(np.linalg.matrix_rank(predictor.design)) - getattr(result, "k_constr", 0)
    draft.set_outcome(result.model.endog)
    draft.set_fixed(predictor, n_fixed)
    draft.keys["n_parameters"] = len(result.params) - k + n_fixed


def _binary(result: Any, draft: Draft) -> None:
    _set_design(result, draft, linear(result.model, result.params))
    draft.keys |= {"family": "binomial", "link": type(result.model).__name__.lower()}


def _set_counts(result: Any, draft: Draft, main: Any, start: int = 0, *, truncated: bool = False) -> None:
    """`main` is the plain model of the counts, whose parameters begin at `start`."""
    model, params = result.model, np.asarray(result.params)[start:]
    names = getattr(model.data.orig_exog, "columns", model.exog_names[start:])  # a hurdle's fit overwrites the latter
    _set_design(result, draft, linear(model, params, list(names)))
    family, parameters = _count_family(main, params[-1], np.exp(draft.columns["fixed"]))
    draft.keys |= {"family": f"truncated_{family}" if truncated else family, "link": "log"}
    draft.set_parameters(**parameters)


def _plain(result: Any, draft: Draft) -> None:
    _set_counts(result, draft, result.model)


def _truncated(result: Any, draft: Draft) -> None:
    model = result.model
    if model.truncation > 0:
        raise FastresidError(f"The fit has truncation={model.truncation}, but only truncation at 0 is supported.")
    if not np.array_equal(getattr(model, "exposure", 0), getattr(model.model_main, "exposure", 0)):
        raise FastresidError(
            f"{type(model).__name__} fits the logarithm of `exposure` in its place. Refit with offset=np.log(exposure)."
        )
    _set_counts(result, draft, model.model_main, truncated=model.truncation == 0)


def _inflated(result: Any, draft: Draft) -> None:
    model = result.model
    _set_counts(result, draft, model.model_main, model.k_inflate)
    draft.set_parameters(zero_inflation=model.model_infl.predict(np.asarray(result.params)[: model.k_inflate]))


def _hurdle(result: Any, draft: Draft) -> None:
    model = result.model
    main, params = model.model2.model_main, np.asarray(result.params)
    start = len(params) - model.exog.shape[1] - getattr(main, "k_extra", 0)
    _set_counts(result, draft, main, start, truncated=True)
    zero = model.model1.model_main.predict(params[:start], which="prob", y_values=np.zeros(1))
    draft.set_parameters(zero_inflation=np.ravel(zero))


_WRAPPED = ("Poisson", "NegativeBinomialP", "GeneralizedPoisson")
CONVERTERS = {
    **dict.fromkeys(("Logit", "Probit"), _binary),
    **dict.fromkeys(("NegativeBinomial", *_WRAPPED), _plain),
    **{f"TruncatedLF{name}": _truncated for name in _WRAPPED},
    **{f"ZeroInflated{name}": _inflated for name in _WRAPPED},
    "HurdleCountModel": _hurdle,
}
