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
    "Candidate": "predictions.compare",
    "compare": "predictions.compare",
    "from_statsmodels": "model.statsmodels",
    "marginal_mean": "glmm.arrays",
    "marginal_variance": "glmm.arrays",
    "residual": "glmm.arrays",
    "check": "glmm.checks.check",
    "outliers": "glmm.checks.check",
    "simulate": "glmm.simulate",
    "study": "studies.study",
    "npde": "predictions.npde",
    "plot": "plotting",
    "vpc": "predictions.vpc",
    "load_model": "model.files",
    "residuals": "glmm.residuals",
    "summarize": "glmm.summarize",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastresid' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fastresid.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
