"""Writes a fit as a folder that every verb takes as one argument."""

import contextlib
import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastresid.engine.binding.job import Job
from fastresid.errors import FastresidError
from fastresid.io.exports import Export
from fastresid.io.values.columns import Reread, Role
from fastresid.io.write import atomic, refuse_replacing, write_tables
from fastresid.model.fit import Fit
from fastresid.model.glmm import GLMM
from fastresid.settings import Settings

_ESTIMATES = "estimates/estimates.parquet"
_FILES = ("summary.parquet", "parameters.parquet", "records.parquet", _ESTIMATES, "model.toml")


def _holds_a_fit(folder: Path) -> bool:
    with contextlib.suppress(OSError, pa.ArrowException):
        return "aic" in pq.read_schema(folder / _FILES[0]).names
    return False


def check_folder(folder: Path, inputs: list[Path]) -> None:
    """Refuse, before any work, a folder where a fit would replace anything but an earlier fit."""
    if not folder.is_dir() and (folder.exists() or not folder.resolve().parent.is_dir()):
        raise FastresidError(f"Cannot make the folder {folder}: it is a file, or its parent does not exist.")
    held = [path for part in Export(folder).parts for path in (sorted(part.iterdir()) if part.is_dir() else [part])]
    ours = [folder / name for name in _FILES] if _holds_a_fit(folder) else []
    for path in (path for path in (*held, folder / _FILES[0]) if path.exists() and path not in ours):
        raise FastresidError(
            f"{path} is not part of an earlier fit, and would be lost or misread. Choose another folder."
        )
    for name in _FILES:
        refuse_replacing(folder / name, inputs)


def _toml(model: GLMM) -> str:
    def lines(keys: dict[str, Any], *, quoted: bool = False) -> list[str]:
        # JSON's strings, numbers and lists are TOML's too.
        return [
            f"{json.dumps(k, ensure_ascii=False) if quoted else k} = {json.dumps(v, ensure_ascii=False)}"
            for k, v in keys.items()
        ]

    keys = model.to_dict()
    fixed, random = keys.pop("fixed"), keys.pop("random")
    text = [*lines(keys), "", "[fixed]", *lines(fixed, quoted=True)]
    return "\n".join([*text, *(line for effect in random for line in ("", "[[random]]", *lines(effect))), ""])


def write_fit(folder: Path, fit: Fit, settings: Settings) -> None:
    """With a copy of all the records' columns, so that any can serve as a covariate. No file changes unless all do."""
    job = Job.open(fit, None, settings)
    own = job.columns() | (
        {job.model.order: Role.ORDER} if job.model.order and job.model.order not in job.columns() else {}
    )
    folded = [name.strip().casefold() for name in (*job.source.names, *own)]
    wanted = own | {
        name: Role.COPY for name in job.source.names if name.strip() and folded.count(name.strip().casefold()) == 1
    }
    try:
        (folder / _ESTIMATES if fit.by else folder / _FILES[0]).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FastresidError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    tables = {"summary.parquet": fit.summary, "parameters.parquet": fit.parameters, _ESTIMATES: fit.estimates}
    with contextlib.ExitStack() as stack:
        stack.enter_context(atomic(folder / "model.toml")).write_text(_toml(fit.model), encoding="utf-8")
        for name, table in tables.items():
            if table is not None:
                write_tables(stack.enter_context(atomic(folder / name)), [table], ".parquet")
        while True:
            with contextlib.suppress(Reread):
                write_tables(folder / "records.parquet", job.source.tables(wanted))
                break
    if not fit.by and (folder / _ESTIMATES).exists():
        (folder / _ESTIMATES).unlink()
        (folder / _ESTIMATES).parent.rmdir()
