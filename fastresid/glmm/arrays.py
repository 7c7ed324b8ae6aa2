"""The array functions: NumPy in and out, or JAX arrays under the caller's jit, vmap and grad."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fastresid.engine.device.runtime import Runtime
from fastresid.errors import FastresidError, choose
from fastresid.glmm.requests import KINDS, lacks
from fastresid.kernels.families import FAMILIES, Data
from fastresid.kernels.links import LINKS
from fastresid.kernels.residuals import residuals
from fastresid.model.glmm import GLMM, NOT_NEGATIVE, POSITIVE, PROBABILITY, outcome_rule


def marginal_mean(eta: Any, sd: Any, link: str = "logit") -> Any:
    """The mean of the inverse link of a normal predictor with mean `eta` and standard deviation `sd`."""
    return _compute("mean", 0.0, eta, sd, "gaussian", link, sigma=1.0)


def marginal_variance(eta: Any, sd: Any, family: str, link: str | None = None, **keys: Any) -> Any:
    """The variance of an outcome over a normal predictor, by the law of total variance.

    `keys` are as in a model, but hold numbers or arrays: trials, weights, zero_inflation and the family's parameter.
    """
    return _compute("variance", None, eta, sd, family, link, **keys)


def residual(
    y: Any, eta: Any, family: str, link: str | None = None, kind: str = "pearson", sd: Any = None, **keys: Any
) -> Any:
    """One kind of residual at the linear predictor `eta`, or with `sd` the marginal one. `keys` are as above."""
    if y is None:
        raise FastresidError("A residual needs the outcome y.")
    return _compute(
        choose("kind", kind, [name for name in KINDS if name != "quantile"]), y, eta, sd, family, link, **keys
    )


def _compute(kind: str, y: Any, eta: Any, sd: Any, family: str, link: str | None, **keys: Any) -> Any:
    keys = {key: value for key, value in keys.items() if value is not None}
    names: dict[str, Any] = {key: key for key in keys}
    model = GLMM(family, "y", "eta", link=link, **names)
    if reason := lacks(model, "typical" if sd is None else "marginal", kind):
        raise FastresidError(f"There is no such {kind} residual: {reason}.")
    static = (FAMILIES[model.family], LINKS[model.link], (kind,))
    parts = [keys.get(key) for key in ("trials", str(model.scale), "weights", "zero_inflation")]
    given: list[Any] = [0.0 if y is None else y, *parts, eta, sd]
    if any(isinstance(value, jax.core.Tracer) for value in given):
        return _traced(static, given)

    given = [None if value is None else np.ma.filled(np.ma.asarray(value, np.float64), np.nan) for value in given]
    try:
        shape = np.broadcast_shapes(*(values.shape for values in given if values is not None))
    except ValueError as error:
        raise FastresidError(f"The arrays must broadcast to one shape: {error}") from None
    rules = {"y": None if y is None else outcome_rule(model), "trials": POSITIVE, model.scale: POSITIVE}
    rules |= {"weights": POSITIVE, "zero_inflation": PROBABILITY, "eta": ("finite", np.isfinite), "sd": NOT_NEGATIVE}
    for (name, rule), values in zip(rules.items(), given, strict=True):
        if rule and values is not None and (bad := ~rule[1](values) & ~np.isnan(values)).any():
            raise FastresidError(f"{name} has the value {values[bad][0]:g}, but must be {rule[0]}.")
    if given[1] is not None and np.any(given[0] > given[1]):
        raise FastresidError("y has more successes than there are trials.")
    if not (n := int(np.prod(shape))):
        return np.empty(shape)
    *data, eta, sd = (
        v if v is None or (not v.ndim and k not in (0, 5)) else np.broadcast_to(v, shape).ravel()
        for k, v in enumerate(given)
    )
    values, invalid = Runtime().over_records(residuals, static, n, Data(*data), eta, sd)
    missing = functools.reduce(np.logical_or, (np.isnan(v) for v in (*data, eta, sd) if v is not None))
    if invalid is not None and (invalid := invalid & ~missing).any():
        raise FastresidError(f"At eta = {eta[invalid][0]:g} the {model.link} link can give an invalid mean.")
    values[kind][missing] = np.nan
    return values[kind].reshape(shape)[()]


def _traced(static: tuple[Any, ...], given: list[Any]) -> Any:
    """In the caller's precision. An invalid mean gives NaN."""
    present = [jnp.asarray(value) for value in given if value is not None]
    dtype = jnp.result_type(float, *present)

    def function(*values: Any) -> Any:
        supply = iter(values)
        filled: list[Any] = [None if value is None else next(supply) for value in given]
        *data, eta, sd = filled
        out, invalid = residuals(static[0], static[1], static[2], Data(*data), eta, sd)
        return jnp.where(False if invalid is None else invalid, jnp.nan, out[static[2][0]])

    return _elementwise(function)(*jnp.broadcast_arrays(*(jnp.asarray(value, dtype) for value in present)))


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with its slopes taken forwards, since reverse mode cannot pass through the quadrature's loops."""

    def slope(k: int, *values: Any) -> Any:
        return jax.jvp(lambda x: function(*values[:k], x, *values[k + 1 :]), [values[k]], [jnp.ones_like(values[k])])[1]

    def rule(values: Any, tangents: Any) -> Any:
        moving = [k for k, t in enumerate(tangents) if not isinstance(t, jax.custom_derivatives.SymbolicZero)]
        return call(*values), sum(_elementwise(functools.partial(slope, k))(*values) * tangents[k] for k in moving)

    call: Any = jax.custom_jvp(lambda *values: function(*values))
    call.defjvp(rule, symbolic_zeros=True)
    return call
