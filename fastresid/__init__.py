"""Fast, exact diagnostics for fitted mixed models."""

import importlib
from typing import Any

__version__ = "0.2.0.dev0"

# Names load on first use, so that `fastresid --help` and the verbs that need no JAX do not import it.
_HOMES = {
    "FailedGroupsWarning": "errors",
    "FastresidError": "errors",
    "FastresidWarning": "errors",
    "GLMM": "model.glmm",
    "RandomEffect": "model.glmm",
    "Candidate": "diagnostics.compare",
    "compare": "diagnostics.compare",
    "from_statsmodels": "diagnostics.statsmodels",
    "marginal_mean": "diagnostics.arrays",
    "marginal_variance": "diagnostics.arrays",
    "residual": "diagnostics.arrays",
    "check": "diagnostics.check",
    "outliers": "diagnostics.check",
    "simulate": "diagnostics.simulate",
    "study": "diagnostics.study",
    "npde": "diagnostics.npde",
    "plot": "plots",
    "vpc": "diagnostics.vpc",
    "load_model": "model.files",
    "residuals": "diagnostics.residuals",
    "summarize": "diagnostics.summarize",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastresid' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fastresid.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
