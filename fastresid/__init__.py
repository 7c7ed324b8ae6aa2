"""Fast, exact diagnostics for fitted mixed models."""

import importlib
from typing import TYPE_CHECKING, Any

from fastresid.version import __version__ as __version__

# Names load on first use, so that `fastresid --help` and the verbs that need no JAX do not import it.
_HOMES = {
    "FailedGroupsWarning": "errors",
    "FastresidError": "errors",
    "FastresidWarning": "errors",
    "GLMM": "model.glmm",
    "RandomEffect": "model.glmm",
    "Candidate": "predictions.reading.candidate",
    "compare": "predictions.compare",
    "from_gpboost": "model.fitters.gpboost",
    "from_statsmodels": "model.fitters.statsmodels",
    "marginal_mean": "glmm.arrays",
    "marginal_variance": "glmm.arrays",
    "residual": "glmm.arrays",
    "check": "glmm.checks.verbs",
    "outliers": "glmm.checks.verbs",
    "Fit": "model.fit",
    "fit": "glmm.fitting.fit",
    "loglik": "glmm.fitting.loglik",
    "simulate": "glmm.simulate",
    "study": "studies.study",
    "npde": "predictions.npde",
    "plot": "plotting",
    "vpc": "predictions.vpc",
    "load_model": "model.files",
    "residuals": "glmm.residuals",
    "summarize": "glmm.summarize",
}

# Type checkers see only the imports. They must not see `__getattr__`, which would make any misspelt name an `Any`.
if TYPE_CHECKING:
    from fastresid.errors import FailedGroupsWarning as FailedGroupsWarning
    from fastresid.errors import FastresidError as FastresidError
    from fastresid.errors import FastresidWarning as FastresidWarning
    from fastresid.glmm.arrays import marginal_mean as marginal_mean
    from fastresid.glmm.arrays import marginal_variance as marginal_variance
    from fastresid.glmm.arrays import residual as residual
    from fastresid.glmm.checks.verbs import check as check
    from fastresid.glmm.checks.verbs import outliers as outliers
    from fastresid.glmm.fitting.fit import fit as fit
    from fastresid.glmm.fitting.loglik import loglik as loglik
    from fastresid.glmm.residuals import residuals as residuals
    from fastresid.glmm.simulate import simulate as simulate
    from fastresid.glmm.summarize import summarize as summarize
    from fastresid.model.files import load_model as load_model
    from fastresid.model.fit import Fit as Fit
    from fastresid.model.fitters.gpboost import from_gpboost as from_gpboost
    from fastresid.model.fitters.statsmodels import from_statsmodels as from_statsmodels
    from fastresid.model.glmm import GLMM as GLMM
    from fastresid.model.glmm import RandomEffect as RandomEffect
    from fastresid.plotting import plot as plot
    from fastresid.predictions.compare import compare as compare
    from fastresid.predictions.npde import npde as npde
    from fastresid.predictions.reading.candidate import Candidate as Candidate
    from fastresid.predictions.vpc import vpc as vpc
    from fastresid.studies.study import study as study
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'fastresid' has no attribute {name!r}")
        return getattr(importlib.import_module(f"fastresid.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
