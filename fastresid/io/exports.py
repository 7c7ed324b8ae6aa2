"""The folders that the R exporter and `fastresid fit` write: one fit, or many."""

import os
from pathlib import Path
from typing import NamedTuple

from fastresid.errors import FastresidError
from fastresid.io.files import list_files, open_file
from fastresid.io.write import same_file

_RECORDS = ("records.parquet", "records.csv", "records")
_PARAMETERS = ("parameters.parquet", "parameters.csv")


class Export(NamedTuple):
    """Its parts go by name, so any other file in the folder, such as a result, is never read."""

    folder: Path

    def _present(self, names: tuple[str, ...]) -> list[Path]:
        return [self.folder / name for name in names if (self.folder / name).exists()]

    @property
    def model(self) -> Path:
        return self.folder / "model.toml"

    @property
    def records(self) -> Path:
        first, *others = self._present(_RECORDS)
        if others:
            raise FastresidError(f"{self.folder} holds both {first.name} and {others[0].name}. Remove the stale one.")
        return first

    @property
    def estimates(self) -> Path | None:
        return next(iter(self._present(("estimates",))), None)

    @property
    def parts(self) -> list[Path]:
        return self._present((self.model.name, *_RECORDS, *_PARAMETERS, "estimates"))

    def by(self, encoding: str | None) -> list[str]:
        """A task's labels, which its estimates have before `converged`."""
        names = open_file(list_files([self.estimates])[0], encoding).names if self.estimates else []
        return names[: names.index("converged")] if "converged" in names else []

    def refuse_as_output(self, path: Path) -> None:
        """Refuse a new table that the next command would take for a part of the export."""
        real = Path(os.path.realpath(path))
        inside = any(real.is_relative_to(part.resolve()) for part in self.parts if part.is_dir())
        if inside or any(same_file(path, self.folder / name) for name in (*_RECORDS, *_PARAMETERS)):
            raise FastresidError(f"{path} would be read as part of the fit in {self.folder}. Choose another name.")


def sole_place(records: object) -> Path | None:
    """The path, if one is all that `records` names. The command line gives a list."""
    place = records[0] if isinstance(records, list | tuple) and len(records) == 1 else records
    return Path(os.path.expanduser(place)) if isinstance(place, str | os.PathLike) and place else None


def find_export(records: object, *, model_given: bool = False) -> Export | None:
    """Beside a model, a folder stands for all its tables, unless it has parts that cannot be records."""
    if (folder := sole_place(records)) is None or not os.path.isdir(folder):
        return None
    export = Export(folder)
    held = {part.name for part in export.parts}
    if export.model.name not in held or held.isdisjoint(_RECORDS):
        return None
    return None if model_given and held.isdisjoint((*_PARAMETERS, "estimates")) else export
