"""Model files, in TOML or JSON."""

import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastresid.errors import FastresidError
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
    raise FastresidError(f"The model must be a GLMM or a model file, not a {type(model).__name__}.")
