"""`from_statsmodels`: which converter a fit takes, which rows it used, and whether it converged."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastresid.errors import FastresidError, listing, suggest
from fastresid.model.fitters import discrete, mixedlm, regression
from fastresid.model.fitters.draft import Draft, labels
from fastresid.model.glmm import GLMM

# By class name, since statsmodels derives unlike models from one another: GEE is a GLM.
_CONVERTERS = {"MixedLM": mixedlm.convert} | regression.CONVERTERS | discrete.CONVERTERS
_LAST_STEP = 0.05  # standard errors: a fit whose next Newton step is shorter has converged


def from_statsmodels(
    result: Any, *, keep: str | Sequence[str] | None = None, order: str | None = None, data: Any = None
) -> tuple[GLMM, pa.Table]:
    """The model and records of a statsmodels fit: MixedLM, GLM, OLS, WLS, BetaModel, or a binary or count model.

    The records are the rows that were fitted, with their index in `row_name`.
    keep: further columns of the data to copy. order: its column of time or position within a cluster.
    data: the data frame that holds them, if the fit does not.
    A fit that did not converge is converted with a warning.
    """
    model = getattr(result, "model", None)
    convert = _CONVERTERS.get(type(model).__name__)
    if model is None or convert is None or not hasattr(result, "scale"):
        raise FastresidError(
            f"Cannot convert a {type(result).__name__}. Give what fit() returns for one of statsmodels' "
            f"{listing(_CONVERTERS, len(_CONVERTERS))}."
        )
    if model.endog is None:
        raise FastresidError("The fit no longer holds its records. Convert it before calling remove_data().")
    used, index = discrete.used_rows(model), model.data.row_labels
    draft = Draft((np.arange(len(used)) if index is None else labels(index))[used])
    convert(result, draft)
    frame = getattr(model.data, "frame", None) if data is None else data
    return draft.finish(keep, order, lambda name: _original(frame, name, index, used), converged=_converged(result))


def _converged(result: Any) -> bool:
    """Each way of fitting keeps its verdict in another place."""
    kind = type(result.model).__name__
    if kind in ("OLS", "WLS"):
        return True
    result = getattr(result, "results_constrained", result)  # a constrained fit is a shell round the real one
    if hasattr(result, "converged"):
        return bool(np.all(result.converged))  # a hurdle model has a verdict for each part
    if verdict := getattr(result, "mle_retvals", None):
        return bool(np.all(verdict["converged"]))
    # With full_output=False the optimiser's verdict is lost.
    params, expected = np.asarray(result.params), {"observed": False} if kind == "GLM" else {}
    score, hessian = result.model.score(params), result.model.hessian(params, **expected)
    return bool(np.isfinite(hessian).all() and score @ np.linalg.pinv(-hessian) @ score < _LAST_STEP**2)


def _original(frame: Any, name: str, index: Any, used: np.ndarray) -> Any:
    """A column of the data, at the `used` rows among those that the model was given."""
    if not hasattr(frame, "loc"):
        raise FastresidError(f"The fit holds no column {name!r}. Pass the pandas data frame that was fitted as `data`.")
    if name not in frame:
        raise FastresidError(f"No column {name!r} in the data. {suggest(name, map(str, frame))} Or pass `data`.")
    if len(frame) == len(used) and (index is None or frame.index.equals(index)):
        return frame[name][used]
    if index is None or not frame.index.is_unique or not index.isin(frame.index).all():
        raise FastresidError(f"Cannot match {name!r} to the fitted rows. Fit a data frame whose index does not repeat.")
    return frame[name].loc[index[used]]
