"""Which files a path, folder or glob names, and the reader for each."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from fastresid.errors import FastresidError
from fastresid.io.columns import Role, UnreadableFile
from fastresid.io.text import TextFile

PARQUET, ARROW = (".parquet", ".pq"), (".arrow", ".feather", ".ipc", ".arrows")
_TABLE_NAME = re.compile(r"\.(parquet|pq|arrows?|feather|ipc|(csv|tsv)(\.(gz|bz2|zst))?)$", re.IGNORECASE)
_FOREIGN = (".xlsx", ".xlsm", ".xls", ".ods", ".rds", ".rda", ".rdata", ".sas7bdat", ".xpt", ".sav", ".zip", ".xz")
_ROWS = 1 << 18


def _natural(path: Path) -> list[object]:
    """Sorts task2 before task10."""
    return [(int(piece), piece) if k % 2 else piece for k, piece in enumerate(re.split(r"([0-9]+)", str(path)))]


def _in_folder(folder: Path) -> list[Path]:
    # By Hive's and Arrow's convention, names that start with a dot or an underscore hold no data.
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=_raise):
        folders[:] = [name for name in folders if name[0] not in "._"]
        found += [Path(parent, name) for name in files if name[0] not in "._" and _TABLE_NAME.search(name)]
    if not found:
        raise FastresidError(
            f"The folder {folder} holds no Parquet, Arrow, CSV or TSV files. Name other files directly."
        )
    return sorted(found, key=_natural)


def _raise(error: OSError) -> None:
    raise FastresidError(f"Cannot list the folder {error.filename}: {error.strerror}.")


def list_files(places: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """The files named, each once: in the order given, and in natural order within a folder or glob."""
    files: dict[Path, Path] = {}
    for place in map(os.path.expanduser, places):
        matches = [place] if os.path.exists(place) else glob.glob(place, recursive=True)
        if not matches:
            raise FastresidError(f"No file or folder matches {place}. Check the path.")
        for path in sorted(map(Path, matches), key=_natural):
            if not (path.is_dir() or path.is_file()):
                raise FastresidError(f"{path} is not a regular file. Save the table to a file first.")
            for file in _in_folder(path) if path.is_dir() else [path]:
                files.setdefault(file.resolve(), file)
    return list(files.values())


def partitions(path: Path) -> dict[str, str | None]:
    """The columns that Hive-style folders such as `scenario=a` give a file."""
    pairs = (part.split("=", 1) for part in path.absolute().parent.parts if "=" in part)
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


class ParquetFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with pq.ParquetFile(path) as file:
            self.names: list[str] = file.schema_arrow.names
            self.rows: int = file.metadata.num_rows

    def tables(self, wanted: Mapping[str, Role], as_text: set[str]) -> Iterator[pa.Table]:
        with pq.ParquetFile(self.path, pre_buffer=False, buffer_size=1 << 20) as file:
            if not self.rows:
                yield file.schema_arrow.empty_table().select(list(wanted))
            for batch in file.iter_batches(_ROWS, columns=list(wanted)):
                yield pa.Table.from_batches([batch])


class ArrowFile:
    def __init__(self, path: Path, stream: bool) -> None:
        self.path, self._open = path, pa.ipc.open_stream if stream else pa.ipc.open_file
        with pa.memory_map(str(path)) as file:
            self._schema = self._open(file).schema
        self.names: list[str] = self._schema.names

    def tables(self, wanted: Mapping[str, Role], as_text: set[str]) -> Iterator[pa.Table]:
        options = pa.ipc.IpcReadOptions(included_fields=sorted(map(self.names.index, wanted)))
        yield self._schema.empty_table().select(list(wanted))
        with pa.OSFile(str(self.path)) as file:
            reader = self._open(file, options=options)
            stream = self._open is pa.ipc.open_stream
            for batch in reader if stream else map(reader.get_batch, range(reader.num_record_batches)):
                yield pa.Table.from_batches([batch])


Reader = ParquetFile | ArrowFile | TextFile


def open_file(path: Path, encoding: str | None) -> Reader:
    with path.open("rb") as file:
        magic = file.read(6)
    if magic.startswith(b"PAR1") or path.suffix.lower() in PARQUET:
        return ParquetFile(path)
    if magic == b"ARROW1" or path.suffix.lower() in ARROW:
        return ArrowFile(path, stream=magic != b"ARROW1")
    if path.suffix.lower() in _FOREIGN:
        raise UnreadableFile(f"Cannot read {path}: {path.suffix} files are not supported. Save it as CSV or Parquet.")
    return TextFile(path, encoding)
