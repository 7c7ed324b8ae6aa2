"""A study's folder: its finished parts, its tables, and the record of how they were made."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastresid.engine.binding.estimates import Estimates
from fastresid.engine.binding.job import group_parameters, record_parameters
from fastresid.errors import FastresidError
from fastresid.io.files import partitions
from fastresid.io.write import atomic
from fastresid.studies.levels import Reference
from fastresid.studies.parts import Part, Plan, digest_of, stamp_of
from fastresid.version import __version__

FORMAT = 1
TABLES = ("summary", "checks", "overview")
MANIFEST = "study.json"


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _meaning(file: Path) -> list[Any]:
    """What a path adds to its file's bytes: the columns that its folders supply, and the format that it names."""
    return [partitions(file), file.suffixes]


def owns(folder: Path, path: Path) -> bool:
    """Whether a study in `folder` wrote this file, which must then not be read as records."""
    folder, path = folder.resolve(), path.resolve()
    ours = path.parent == folder / "parts" or (path.parent == folder and path.name in [f"{t}.parquet" for t in TABLES])
    return ours and (folder / MANIFEST).exists()


class Folder:
    def __init__(self, path: Path, plan: Plan, estimates: Estimates | None) -> None:
        self.path, self.plan, self.estimates = path, plan, estimates
        self._made = {"format": FORMAT, "fastresid": __version__, "settings": plan.to_dict()}
        theirs = [name for name in (*(f"{t}.parquet" for t in TABLES), "parts") if (path / name).exists()]
        try:
            # Another shard writes the manifest before its parts. Looking in the opposite order never finds parts alone.
            if (path / MANIFEST).exists():
                self._refuse_other_formats()
            elif theirs:
                raise FastresidError(f"{path} holds a {theirs[0]} that no study wrote. Choose another folder.")
            else:
                path.mkdir(parents=True, exist_ok=True)
                self._write_manifest({})
            (path / "parts").mkdir(exist_ok=True)
        except OSError as error:
            raise FastresidError(f"Cannot use {path} as the study's folder: {error.strerror}.") from None

    def _refuse_other_formats(self) -> None:
        try:
            found = json.loads((self.path / MANIFEST).read_bytes())["format"]
        except (ValueError, KeyError, TypeError):
            raise FastresidError(f"{self.path / MANIFEST} is not a study's record. Choose another folder.") from None
        if found != FORMAT:
            raise FastresidError(
                f"{self.path} is in study format {found}, not {FORMAT}. Upgrade, or choose another folder."
            )

    def _write_manifest(self, more: dict[str, Any]) -> None:
        with atomic(self.path / MANIFEST) as temporary:
            temporary.write_text(json.dumps(self._made | more, indent=1) + "\n")

    def _place(self, file: Path) -> Path:
        """Parts made with other settings have other names, so they are neither mixed in nor lost."""
        return self.path / "parts" / f"{_hash(self._made)}-{_hash(str(file.resolve()))}.parquet"

    def _estimates_digest(self, summary: pa.Table | None) -> str:
        """Of this part's replicates only, so that rows added for others leave it standing."""
        if self.estimates is None or summary is None:
            return ""
        rows, model = self.estimates.rows(summary.select(self.plan.by)), self.plan.model
        wanted = [*group_parameters(model), *record_parameters(model), "n_records"]  # see `written_twice`
        used = [name for name in wanted if name in self.estimates.numbers]
        values = np.array([np.minimum(rows, 0), *(self.estimates.values(name, rows) for name in used)], float)
        return _hash([used, hashlib.sha256(np.where(np.isnan(values), np.nan, values).tobytes()).hexdigest()])

    def save(self, file: Path, part: Part) -> None:
        """A file that could not be read leaves no part, so it is tried again."""
        if part.error is not None:
            return
        tables = [table for table in (part.summary, part.checks) if table is not None]
        about = {
            "file": str(file),
            "meaning": _meaning(file),
            "stamp": part.stamp,
            "digest": part.digest,
            "levels": part.levels,
            "references": part.references,
            "estimates": self._estimates_digest(part.summary),
            "tables": [[len(t), t.column_names] for t in tables],
        }
        both = pa.concat_tables(tables, promote_options="default") if tables else pa.table({"status": pa.nulls(0)})
        with atomic(self._place(file)) as temporary:
            pq.write_table(
                both.replace_schema_metadata({"fastresid": json.dumps(about)}), temporary, write_page_checksum=True
            )

    def load(self, file: Path) -> Part | None:
        """The file's part, if there is one that is whole and still true."""
        try:
            with pq.ParquetFile(self._place(file), page_checksum_verification=True) as stored:
                both = stored.read()
            about = json.loads(both.schema.metadata[b"fastresid"])
            if about["meaning"] != _meaning(file):
                return None
            if about["stamp"] != stamp_of(file) and about["digest"] != digest_of(file):
                return None
        except (OSError, pa.ArrowException, KeyError, TypeError, ValueError):
            return None
        summary = checks = None
        if about["tables"]:
            (rows, first), (_, second) = about["tables"]
            both = both.replace_schema_metadata()
            summary, checks = both.slice(0, rows).select(first), both.slice(rows).select(second)
        if about["estimates"] != self._estimates_digest(summary):
            return None
        references = {column: [Reference(*one) for one in found] for column, found in about["references"].items()}
        part = Part(
            summary, checks, levels=about["levels"], references=references, stamp=about["stamp"], digest=about["digest"]
        )
        return None if about["file"] != str(file) and part.mentions(about["file"]) else part

    def publish(self, tables: tuple[pa.Table, ...], inputs: dict[str, Any]) -> None:
        """No table is replaced until all are written."""
        with contextlib.ExitStack() as stack:
            for name, table in zip(TABLES, tables, strict=True):
                pq.write_table(table, stack.enter_context(atomic(self.path / f"{name}.parquet")))
        self._write_manifest(inputs)
