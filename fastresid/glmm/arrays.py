"""The array functions: NumPy in and out, or JAX arrays under the caller's jit, vmap and grad."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fastresid.engine.device.runtime import Runtime
from fastresid.errors import FastresidError, choose
from fastresid.glmm.requests import KINDS, lacks
from fastresid.kernels.families.base import Data
from fastresid.kernels.families.domains import FINITE, NOT_NEGATIVE, POSITIVE
from fastresid.kernels.links import LINKS
from fastresid.kernels.marginal import out_of_reach
from fastresid.kernels.numerics.elementary import forwards
from fastresid.kernels.residuals import Predictor, residuals
from fastresid.model.glmm import GLMM
from fastresid.settings import Settings


def marginal_mean(eta: Any, sd: Any, link: str = "logit") -> Any:
    """The mean of the inverse link of a normal predictor with mean `eta` and standard deviation `sd`."""
    return _compute("mean", 0.0, eta, sd, "gaussian", link, sigma=1.0)


def marginal_variance(eta: Any, sd: Any, family: str, link: str | None = None, **keys: Any) -> Any:
    """The variance of an outcome over a normal predictor, by the law of total variance.

    `keys` are as in a model, but hold numbers or arrays: trials, weights, zero_inflation and the family's parameters.
    """
    return _compute("variance", None, eta, sd, family, link, **keys)


def residual(
    y: Any, eta: Any, family: str, link: str | None = None, kind: str = "pearson", sd: Any = None, **keys: Any
) -> Any:
    """One kind of residual at the linear predictor `eta`, or with `sd` the marginal one. `keys` are as above."""
    if y is None:
        raise FastresidError("A residual needs the outcome y.")
    return _compute(
        choose("kind", kind, [name for name in KINDS if name not in ("quantile", "log_density")]),
        y,
        eta,
        sd,
        family,
        link,
        **keys,
    )


def _kind(model: GLMM, kind: str, arrays: dict[str, Any]) -> tuple[Any, Any]:
    """Its values, and where the mean is invalid. Parameters, trials and weights are named as in the model."""
    family, link = model.distribution, LINKS[model.link]
    parameters = {key: arrays[key] for key in family.parameters}
    d = Data(arrays["y"], parameters, arrays.get("trials"), arrays.get("weights"))
    at = Predictor(arrays["eta"], sd=arrays.get("sd"))
    faults = [link.invalid(at.eta, at.sd, family.means), out_of_reach(family, link, at.eta, at.sd)]
    faults = [fault for fault in faults if fault is not None]
    return residuals(family, link, (kind,), d, at)[kind], functools.reduce(jnp.logical_or, faults) if faults else None


def _compute(kind: str, y: Any, eta: Any, sd: Any, family: str, link: str | None, **keys: Any) -> Any:
    keys = {key: value for key, value in keys.items() if value is not None}
    names: dict[str, Any] = {key: key for key in keys}
    model = GLMM(family, "y", "eta", link=link, **names)
    if reason := lacks(model, "typical" if sd is None else "marginal", kind):
        raise FastresidError(f"There is no such {kind} residual: {reason}.")
    arrays = {"y": 0.0 if y is None else y, **keys, "eta": eta} | ({} if sd is None else {"sd": sd})
    if any(isinstance(value, jax.core.Tracer) for value in arrays.values()):
        return _traced(model, kind, arrays)

    arrays = {key: np.ma.filled(np.ma.asarray(value, np.float64), np.nan) for key, value in arrays.items()}
    try:
        shape = np.broadcast_shapes(*(values.shape for values in arrays.values()))
    except ValueError as error:
        raise FastresidError(f"The arrays must broadcast to one shape: {error}") from None
    _refuse_outside_domains(model, arrays if y is not None else arrays | {"y": np.array(np.nan)})
    for rule in model.rules(variance=kind in ("variance", "pearson")):
        if np.any(rule.broken(arrays)):
            raise FastresidError(f"{rule.key} must be {rule.words}.")
    if not (n := int(np.prod(shape))):
        return np.empty(shape)
    arrays = {
        key: np.broadcast_to(x, shape).ravel() if x.ndim or key in ("y", "eta") else x for key, x in arrays.items()
    }
    values, invalid = Runtime(Settings()).over_records(_kind, (model, kind), n, arrays)
    missing = functools.reduce(np.logical_or, map(np.isnan, arrays.values()))
    if invalid is not None and (invalid := invalid & ~missing).any():
        raise FastresidError(
            f"At eta = {arrays['eta'][invalid][0]:g} the {model.link} link can give an invalid mean, or overflow."
        )
    values[missing] = np.nan
    return values.reshape(shape)[()]


def _refuse_outside_domains(model: GLMM, arrays: dict[str, np.ndarray]) -> None:
    domains = {"y": model.support, "trials": POSITIVE, "weights": POSITIVE, "eta": FINITE, "sd": NOT_NEGATIVE}
    for name, domain in {**domains, **model.distribution.parameters}.items():
        if name in arrays and (bad := ~domain.holds(arrays[name]) & ~np.isnan(arrays[name])).any():
            raise FastresidError(f"{name} has the value {arrays[name][bad][0]:g}, but must be {domain.words}.")
    if "trials" in arrays and np.any(arrays["y"] > arrays["trials"]):
        raise FastresidError("y has more successes than there are trials.")


def _traced(model: GLMM, kind: str, arrays: dict[str, Any]) -> Any:
    """In the caller's precision. An invalid mean gives NaN."""
    dtype = jnp.result_type(float, *map(jnp.asarray, arrays.values()))

    def function(*values: Any) -> Any:
        out, invalid = _kind(model, kind, dict(zip(arrays, values, strict=True)))
        return out if invalid is None else jnp.where(invalid, jnp.nan, out)

    return forwards(function)(*jnp.broadcast_arrays(*(jnp.asarray(value, dtype) for value in arrays.values())))
