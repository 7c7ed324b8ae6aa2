"""Which files a path, folder or glob names, and the reader for each."""

import glob
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from fastresid.errors import FastresidError
from fastresid.io.stored import Stored
from fastresid.io.text import TextFile
from fastresid.io.values.columns import Role, UnreadableFile
from fastresid.io.values.factors import order_is_lost

PARQUET, ARROW = (".parquet", ".pq"), (".arrow", ".feather", ".ipc", ".arrows")
_TABLE_NAME = re.compile(r"\.(parquet|pq|arrows?|feather|ipc|(csv|tsv)(\.(gz|bz2|zst|zip))?)$", re.IGNORECASE)
_FOREIGN = (".xlsx", ".xlsm", ".xls", ".ods", ".rds", ".rda", ".rdata", ".sas7bdat", ".xpt", ".sav", ".zip", ".xz")
_ROWS = 1 << 18
_REGISTRY = threading.Lock()  # Arrow's extension types are shared by the whole process


def _natural(path: Path) -> list[object]:
    """Sorts task2 before task10."""
    return [(int(piece), piece) if k % 2 else piece for k, piece in enumerate(re.split(r"([0-9]+)", str(path)))]


def _is_hidden(name: str) -> bool:
    """By Hive's and Arrow's convention, names that start with a dot or an underscore hold no data."""
    return name.startswith((".", "_"))


def _walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with the names of its files, once for each way its path labels them. No loop is followed."""
    seen = set()
    trails: dict[Path, list[Path]] = {}  # the real folders that led to each one
    for parent, folders, files in os.walk(top, followlinks=True, onerror=_raise):
        real = Path(os.path.realpath(parent))
        if (visit := (real, frozenset(partitions(Path(parent, "file")).items()))) in seen:
            folders.clear()
            continue
        seen.add(visit)
        trail = trails[Path(parent)] = [*trails.get(Path(parent).parent, []), real]
        shown = sorted((Path(parent, name) for name in folders if not _is_hidden(name)), key=_natural)
        folders[:] = [f.name for f in shown if not any(step.is_relative_to(os.path.realpath(f)) for step in trail)]
        yield Path(parent), [name for name in files if not _is_hidden(name)]


def _raise(error: OSError) -> None:
    raise FastresidError(f"Cannot list the folder {error.filename}: {error.strerror}.")


def _in_folder(folder: Path) -> list[Path]:
    found = [parent / name for parent, files in _walk(folder) for name in files if _TABLE_NAME.search(name)]
    return sorted(found, key=_natural)


def _expanded(folder: Path, part: str) -> list[Path]:
    """What one part of a pattern matches in a folder. A hidden name must be spelt, at least by its first character."""
    if part == "**":
        return [parent for parent, _ in _walk(folder)]
    return [folder / name for name in glob.glob(part, root_dir=folder) if _is_hidden(part) or not _is_hidden(name)]


def _matches(place: str) -> list[Path]:
    pattern = Path(place)
    paths = [Path(pattern.anchor)]
    parts = pattern.relative_to(pattern.anchor).parts
    for part in parts[:-1] if pattern.name == "**" else parts:
        paths = [match for path in paths if path.is_dir() for match in _expanded(path, part)]
    if place.endswith(("/", os.sep)):
        paths = [path for path in paths if path.is_dir()]
    elif pattern.name == "**":
        paths = [parent / name for path in paths if path.is_dir() for parent, files in _walk(path) for name in files]
    return sorted(paths, key=_natural)


def _better_labelled(first: Path, second: Path) -> Path:
    """Of two paths to one file. Reading both would double its rows wherever their labels are not grouped by."""
    one, other = partitions(first).items(), partitions(second).items()
    if not (one >= other or one <= other):
        raise FastresidError(
            f"{first} and {second} are one file, but their folders label its rows differently. "
            "Name only one, or put a copy in place of the link if the rows belong under both."
        )
    return first if one >= other else second


def list_files(places: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """The files named, each once: in the order given, and in natural order within a folder or glob."""
    files: dict[str, Path] = {}
    for place in map(os.path.expanduser, places):
        found = []
        for path in [Path(place)] if os.path.exists(place) else _matches(place) if place else []:
            if not (path.is_dir() or path.is_file()):
                raise FastresidError(f"{path} is not a regular file. Save the table to a file first.")
            found += _in_folder(path) if path.is_dir() else [path]
        if not found and (os.path.isdir(place) or (place.endswith("*") and glob.glob(place))):
            raise FastresidError(
                f"{place} holds no Parquet, Arrow, CSV or TSV files. Name other files directly, or as in *.txt."
            )
        if not found:
            raise FastresidError(f"No file or folder matches {place}. Check the path.")
        for file in found:
            real = os.path.realpath(file)
            files[real] = _better_labelled(files[real], file) if real in files else file
    return list(files.values())


def refuse_copies(paths: Sequence[Path]) -> None:
    """Files such as `a.csv` and `a.parquet`, side by side, are nearly always one table."""
    first: dict[str, Path] = {}
    for path in paths:
        if (other := first.setdefault(_TABLE_NAME.sub("", str(path).removesuffix(".zip")), path)) != path:
            raise FastresidError(
                f"{other} and {path} may be one table in two formats. Name only one, or rename one if they differ."
            )


def partitions(path: Path) -> dict[str, str | None]:
    """The columns that Hive-style folders such as `scenario=a` give a file."""
    pairs = (part.split("=", 1) for part in path.absolute().parent.parts if "=" in part)
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


class ParquetFile:
    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        with stored.seekable() as raw, pq.ParquetFile(raw) as file:
            self.names: list[str] = file.schema_arrow.names
            self.rows: int = file.metadata.num_rows

    def tables(self, wanted: Mapping[str, Role]) -> Iterator[pa.Table]:
        with self._stored.seekable() as raw:
            file = pq.ParquetFile(raw, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True)
            for name, role in wanted.items():
                if role.keeps_order and self.rows and order_is_lost(file, name):
                    raise FastresidError(
                        f"Column {name!r} was an ordered factor, but {self._stored.path} does not hold its order. "
                        "Save it as Arrow (Feather), or with text for its levels and dictionary encoding on."
                    )
            if not self.rows:
                yield file.schema_arrow.empty_table().select(list(wanted))
            for batch in file.iter_batches(_ROWS, columns=list(wanted)):
                yield pa.Table.from_batches([batch])


class ArrowFile:
    def __init__(self, stored: Stored, *, stream: bool) -> None:
        self._stored, self._stream = stored, stream
        with stored.seekable() as file:
            self._schema = self._open(file).schema
        self.names: list[str] = self._schema.names

    def _open(self, file: pa.NativeFile, options: Any = None) -> Any:
        reader = pa.ipc.open_stream if self._stream else pa.ipc.open_file
        try:
            return reader(file, options=options)
        except TypeError:
            if "pandas" not in sys.modules:
                raise
        # Importing pandas registers an Arrow type for intervals, which cannot read the categories that `cut` makes.
        # So that type is unregistered while the file is opened.
        with _REGISTRY:
            interval = pa.array(sys.modules["pandas"].interval_range(0, 1).array).type
            pa.unregister_extension_type(interval.extension_name)
            try:
                file.seek(0)
                return reader(file, options=options)
            finally:
                pa.register_extension_type(interval)

    def tables(self, wanted: Mapping[str, Role]) -> Iterator[pa.Table]:
        options = pa.ipc.IpcReadOptions(included_fields=sorted(map(self.names.index, wanted)))
        yield pa.Table.from_batches([], self._schema).select(list(wanted))
        with self._stored.seekable() as file:
            reader = self._open(file, options)
            for batch in reader if self._stream else map(reader.get_batch, range(reader.num_record_batches)):
                yield pa.Table.from_batches([batch])


Reader = ParquetFile | ArrowFile | TextFile


def open_file(path: Path, encoding: str | None) -> Reader:
    stored = Stored(path)
    if stored.suffix in _FOREIGN:
        raise UnreadableFile(f"Cannot read {path}: {stored.suffix} files are not supported. Save it as CSV or Parquet.")
    with path.open("rb") as file:
        magic = file.read(6)
    if stored.suffix in PARQUET or magic.startswith(b"PAR1"):
        return ParquetFile(stored)
    if stored.suffix in ARROW or magic == b"ARROW1":
        with stored.stream() as stream:
            return ArrowFile(stored, stream=stream.read(6) != b"ARROW1")
    return TextFile(stored, encoding)
