"""statsmodels' linear mixed model."""

from typing import Any

import numpy as np

from fastresid.errors import FastresidError
from fastresid.model.fitters.draft import Draft, Linear, labels
from fastresid.model.glmm import RandomEffect


def convert(result: Any, draft: Draft) -> None:
    model = result.model
    if not hasattr(result, "freepat"):  # only fit() sets it
        raise FastresidError(
            "MixedLM.fit_regularized keeps the variances of another, unpenalised fit, and never reports a failure "
            "to converge. Refit the selected terms with fit()."
        )
    draft.set_outcome(model.endog)
    draft.set_fixed(Linear(model.exog_names[: model.k_fe], model.exog, np.asarray(result.fe_params)), model.k_fe)
    draft.columns["group"] = labels(model.groups)
    random = []
    if model.k_re:
        covariance = np.asarray(result.cov_re)
        sd = np.sqrt(np.diag(covariance))
        products = np.outer(sd, sd)
        correlation = np.divide(covariance, products, out=np.zeros_like(products), where=products > 0)
        terms = [draft.term(name, z) for name, z in zip(model.data.exog_re_names, model.exog_re.T, strict=False)]
        random.append(RandomEffect("group", terms, list(sd), list(correlation[np.tril_indices(len(sd), -1)])))
    random += [_component(model, k, variance, draft) for k, variance in enumerate(result.vcomp)]
    draft.keys |= {"family": "gaussian", "sigma": np.sqrt(result.scale), "random": random}
    if result.freepat is not None:  # variances and covariances that `free` holds fixed were not estimated
        draft.keys["n_parameters"] = model.k_fe + np.count_nonzero(result.freepat.get_packed(use_sqrt=False)) + 1


def _component(model: Any, k: int, variance: float, draft: Draft) -> RandomEffect:
    """A variance component is a factor nested in the groups, if each record draws on one of its effects."""
    spec, n = model.exog_vc, len(model.endog)
    z, level_of = np.zeros(n), np.full(n, "", object)
    for group, matrix, levels in zip(model.group_labels, spec.mats[k], spec.colnames[k], strict=True):
        rows, places = matrix.nonzero()
        if len(np.unique(rows)) < len(rows):
            raise FastresidError(
                f"The variance component {spec.names[k]!r} gives a record several effects. "
                "Write it as 0 + C(factor) or 0 + x, with one component for each term."
            )
        own = np.asarray(model.row_indices[group])
        level_of[own] = levels[0]  # a record with no effect may belong anywhere
        level_of[own[rows]] = np.array(levels, object)[places]
        z[own] = np.asarray(matrix.sum(axis=1)).ravel()
    nested = any(len(levels) > 1 for levels in spec.colnames[k])
    cluster = "group:" + draft.add(spec.names[k], labels(level_of)) if nested else "group"
    return RandomEffect(cluster, draft.term(spec.names[k], z), np.sqrt(variance))
