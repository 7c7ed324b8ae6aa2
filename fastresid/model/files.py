"""Model files, in TOML or JSON, and fits that come as one argument."""

import json
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastresid.errors import FastresidError, names
from fastresid.io.exports import find_export, sole_place
from fastresid.io.files import list_files
from fastresid.model.fit import Fit
from fastresid.model.glmm import GLMM

ModelLike = GLMM | Mapping[str, Any] | str | os.PathLike[str]


def load_model(path: str | os.PathLike[str]) -> GLMM:
    """Read a model from a TOML file, or from JSON if its name ends in .json."""
    path = Path(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
        keys = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
        if not isinstance(keys, dict):
            raise FastresidError("It must hold a table of model keys.")
        return GLMM(**keys)
    except OSError as error:
        raise FastresidError(f"Cannot read the model file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise FastresidError(f"The model file {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise FastresidError(f"{path}: {error}") from None


def as_model(model: ModelLike) -> GLMM:
    if isinstance(model, GLMM):
        return model
    if isinstance(model, Mapping):
        return GLMM(**model)
    if isinstance(model, str | os.PathLike):
        return load_model(model)
    if isinstance(model, Fit):
        raise FastresidError("A fit goes in the first place, alone. For other records, give its .model and .estimates.")
    raise FastresidError(f"The model must be a GLMM or a model file, not a {type(model).__name__}.")


class Inputs(NamedTuple):
    """What a verb works on."""

    records: Any
    model: GLMM
    by: list[str]
    estimates: Any


def resolve_inputs(
    records: Any, model: ModelLike | None, by: str | Sequence[str] | None, estimates: Any, encoding: str | None
) -> Inputs:
    """`records` may be a whole fit, which then supplies each of the others that is None."""
    if isinstance(fit := records, Fit):
        records, by = fit.records, fit.by if by is None else by
        model, estimates = (
            (fit.model, fit.estimates if estimates is None else estimates) if model is None else (model, estimates)
        )
    elif export := find_export(records, model_given=model is not None):
        records, model = export.records, export.model if model is None else model
        by, estimates = export.by(encoding) if by is None else by, export.estimates if estimates is None else estimates
    if model is None:
        place, cause = sole_place(records), "There is no model"
        if place and place.is_dir():
            cause = f"{place} is not an exported fit, which holds model.toml and records"
        elif place:
            list_files([place])  # a mistyped path is the likelier fault, and is refused as that
        raise FastresidError(f"{cause}. Give `model` (--model), or a folder that `fit` or the R exporter wrote.")
    return Inputs(records, as_model(model), names(by), estimates)
