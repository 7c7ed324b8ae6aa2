"""Turns a statsmodels fit into a model and records."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastresid.errors import FastresidError, FastresidWarning, listing, names, suggest
from fastresid.io.sources import open_source
from fastresid.io.values.columns import Role
from fastresid.model.glmm import GLMM, RandomEffect

Columns = dict[str, Any]

# By class name, since statsmodels derives unlike links from one another: Probit is a Logit.
_FAMILIES = {"Gaussian": "gaussian", "Binomial": "binomial", "Poisson": "poisson"}
_FAMILIES |= {"NegativeBinomial": "nbinom2", "Gamma": "gamma"}
_LINKS = ("log", "logit", "probit", "cloglog")
_POWERS = {1.0: "identity", -1.0: "inverse", 0.5: "sqrt"}
_LAST_STEP = 0.05  # standard errors: a fit whose next Newton step is shorter has converged
_WHOLE = 1e-6  # a proportion times its trials that is this close to a whole number is that number


def from_statsmodels(
    result: Any, *, keep: str | Sequence[str] | None = None, order: str | None = None, data: Any = None
) -> tuple[GLMM, pa.Table]:
    """The model and records of a fitted statsmodels MixedLM or GLM.

    The records are the rows that were fitted, with their index in `row_name`.
    keep: further columns of the data to copy. order: its column of time or position within a cluster.
    data: the data frame that holds them, if the fit does not.
    A fit that did not converge is converted with a warning.
    """
    model = getattr(result, "model", None)
    convert = {"MixedLM": _mixed, "GLM": _glm}.get(type(model).__name__)
    if model is None or convert is None or not hasattr(result, "scale"):
        given = type(result).__name__
        raise FastresidError(f"Cannot convert a {given}. Give what fit() returns for a statsmodels MixedLM or GLM.")
    if model.endog is None:
        raise FastresidError("The fit no longer holds its records. Convert it before calling remove_data().")
    index = model.data.row_labels
    columns: Columns = {"row_name": np.arange(len(model.endog)) if index is None else _labels(index)}
    keys = convert(result, columns)
    for name in names([*names(keep), *names(order)]):
        values = _original(model, getattr(model.data, "frame", None) if data is None else data, name)
        if name in columns and not np.array_equal(columns[name], values):
            raise FastresidError(f"The records already have another column {name!r}. Rename it in the data.")
        columns[name] = values
    records = open_source(columns).read(dict.fromkeys(columns, Role.VALUE))
    if not _converged(result):
        warnings.warn("The fit did not converge, and is converted as it stands.", FastresidWarning, stacklevel=2)
    return GLMM(outcome="outcome", fixed="fixed", order=order, **keys), records


def _converged(result: Any) -> bool:
    """Each way of fitting keeps its verdict in another place."""
    result = getattr(result, "results_constrained", result)  # a constrained fit is a shell round the real one
    if hasattr(result, "converged"):
        return bool(result.converged)
    if verdict := getattr(result, "mle_retvals", None):
        return bool(verdict["converged"])
    # With full_output=False the optimiser's verdict is lost.
    params = np.asarray(result.params)
    score, hessian = result.model.score(params), result.model.hessian(params, observed=False)
    return bool(np.isfinite(hessian).all() and score @ np.linalg.pinv(-hessian) @ score < _LAST_STEP**2)


def _labels(values: Any) -> np.ndarray:
    values = np.asarray(values)
    return np.array([str(value) for value in values]) if values.dtype == object else values


def _original(model: Any, frame: Any, name: str) -> Any:
    """A column of the data, at the rows that were fitted."""
    if not hasattr(frame, "loc"):
        raise FastresidError(f"The fit holds no column {name!r}. Pass the pandas data frame that was fitted as `data`.")
    if name not in frame:
        raise FastresidError(f"No column {name!r} in the data. {suggest(name, map(str, frame))} Or pass `data`.")
    rows = model.data.row_labels
    if len(frame) == len(model.endog) and (rows is None or frame.index.equals(rows)):
        return frame[name]
    if rows is None or not frame.index.is_unique or not rows.isin(frame.index).all():
        raise FastresidError(f"Cannot match {name!r} to the fitted rows. Fit a data frame whose index does not repeat.")
    return frame[name].loc[rows]


def _add(columns: Columns, wanted: str, values: Any) -> str:
    """Adds a column, under a name that is free and reads as one term."""
    name = re.sub(r"[^\w.]+", "_", wanted).strip("_")
    name = name if name[:1].isalpha() else f"z{name}"
    while name in columns:
        name += "_"
    columns[name] = values
    return name


def _term(columns: Columns, name: str, values: np.ndarray) -> str:
    return "1" if np.all(values == 1) else _add(columns, name, values)


def _mixed(result: Any, columns: Columns) -> dict[str, Any]:
    model = result.model
    if not hasattr(result, "freepat"):  # only fit() sets it
        raise FastresidError(
            "MixedLM.fit_regularized keeps the variances of another, unpenalised fit, and never reports a failure "
            "to converge. Refit the selected terms with fit()."
        )
    columns |= {"outcome": model.endog, "fixed": model.exog @ np.asarray(result.fe_params)}
    columns["group"] = _labels(model.groups)
    random = []
    if model.k_re:
        covariance = np.asarray(result.cov_re)
        sd = np.sqrt(np.diag(covariance))
        products = np.outer(sd, sd)
        correlation = np.divide(covariance, products, out=np.zeros_like(products), where=products > 0)
        terms = [_term(columns, name, z) for name, z in zip(model.data.exog_re_names, model.exog_re.T, strict=False)]
        random.append(RandomEffect("group", terms, list(sd), list(correlation[np.tril_indices(len(sd), -1)])))
    random += [_component(model, k, variance, columns) for k, variance in enumerate(result.vcomp)]
    keys = {"family": "gaussian", "sigma": np.sqrt(result.scale), "n_fixed": model.k_fe, "random": random}
    if result.freepat is not None:  # variances and covariances that `free` holds fixed were not estimated
        keys["n_parameters"] = model.k_fe + np.count_nonzero(result.freepat.get_packed(use_sqrt=False)) + 1
    return keys


def _component(model: Any, k: int, variance: float, columns: Columns) -> RandomEffect:
    """A variance component is a factor nested in the groups, if each record draws on one of its effects."""
    spec, n = model.exog_vc, len(model.endog)
    z, labels = np.zeros(n), np.full(n, "", object)
    for group, matrix, levels in zip(model.group_labels, spec.mats[k], spec.colnames[k], strict=True):
        rows, places = matrix.nonzero()
        if len(np.unique(rows)) < len(rows):
            raise FastresidError(
                f"The variance component {spec.names[k]!r} gives a record several effects. "
                "Write it as 0 + C(factor) or 0 + x, with one component for each term."
            )
        own = np.asarray(model.row_indices[group])
        labels[own] = levels[0]  # a record with no effect may belong anywhere
        labels[own[rows]] = np.array(levels, object)[places]
        z[own] = np.asarray(matrix.sum(axis=1)).ravel()
    nested = any(len(levels) > 1 for levels in spec.colnames[k])
    cluster = "group:" + _add(columns, spec.names[k], _labels(labels)) if nested else "group"
    return RandomEffect(cluster, _term(columns, spec.names[k], z), np.sqrt(variance))


def _glm(result: Any, columns: Columns) -> dict[str, Any]:
    model = result.model
    family_class, link_class = type(model.family).__name__, type(model.family.link).__name__
    if (family := _FAMILIES.get(family_class)) is None:
        raise FastresidError(f"The {family_class} family is not supported. Use {listing(_FAMILIES)}.")
    link = link_class.lower() if link_class.lower() in _LINKS else _POWERS.get(getattr(model.family.link, "power", 0))
    if link is None:
        raise FastresidError(f"The {link_class} link is not supported. Use {listing([*_LINKS, *_POWERS.values()])}.")
    if np.any(model.freq_weights != 1):
        raise FastresidError("freq_weights make one row stand for several records. Repeat the rows, and refit.")
    if family not in ("gaussian", "gamma") and result.scale != 1:
        raise FastresidError(
            f"A {family_class} fit with scale {result.scale:.4g} is a quasi-likelihood, which defines no distribution. "
            "Refit without `scale`."
        )
    keys: dict[str, Any] = {"family": family, "link": link, "n_fixed": round(len(model.endog) - result.df_resid)}
    if family == "nbinom2":
        keys["theta"] = 1 / model.family.alpha
    elif family in ("gaussian", "gamma"):
        keys |= {"sigma": np.sqrt(result.scale)} if family == "gaussian" else {"shape": 1 / result.scale}
    y, weights = model.endog, model.var_weights
    if family == "binomial":
        trials = np.broadcast_to(model.n_trials, y.shape)
        if np.all(trials == 1) and np.all(weights % 1 == 0):  # proportions, with their trials as weights
            trials, weights = weights, trials
        y = y * trials
        y = np.where(np.abs(y - np.round(y)) < _WHOLE, np.round(y), y)  # any other fraction is refused when it is read
        if np.any(trials != 1):
            keys["trials"] = _add(columns, "trials", np.array(trials))
    if np.any(weights != 1):
        keys["weights"] = _add(columns, "weights", weights)
    offsets = [getattr(model, name, None) for name in ("offset", "exposure")]  # the exposure is stored as its log
    fixed = sum((np.asarray(x) for x in offsets if x is not None), model.exog @ np.asarray(result.params))
    columns |= {"outcome": y, "fixed": fixed}
    return keys
