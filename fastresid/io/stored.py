"""A file's bytes, whether plain, compressed or alone in a zip, and whether they have changed since it was opened."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from fastresid.io.values.columns import UnreadableFile


class Stamp:
    """A file's size and times, as they were when this was made."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._first = self._now()

    def _now(self) -> tuple[int, int, int] | None:
        try:
            info = self.path.stat()
        except OSError:
            return None
        return info.st_size, info.st_mtime_ns, info.st_ctime_ns

    def refuse_if_changed(self) -> None:
        if self._now() != self._first:
            raise UnreadableFile(f"{self.path} changed while it was in use. Run again once nothing is writing to it.")


class Stored:
    """The table in a file. Its `suffix` is that of the file, or of the one file in a zip."""

    def __init__(self, path: Path) -> None:
        self.path, self._member = path, ""
        if path.suffix.lower() == ".zip":
            with self._archive() as archive:
                files = [item.filename for item in archive.infolist() if not item.is_dir()]
            members = [file for file in files if not Path(file).name.startswith(".")]  # macOS adds hidden files
            if len(members) != 1:
                raise UnreadableFile(f"Cannot read {path}: it holds {len(members)} files, not one. Unzip it first.")
            self._member = members[0]
        self.suffix = Path(self._member or path).suffix.lower()

    @contextlib.contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError) as error:
            raise UnreadableFile(f"Cannot read {self.path}: {error}. Unzip it first, or zip it again.") from None

    @contextlib.contextmanager
    def stream(self) -> Iterator[pa.NativeFile]:
        """For reading from start to end."""
        if self._member:
            with self._archive() as archive, archive.open(self._member) as member:
                yield pa.PythonFile(member, "r")
        else:
            with pa.input_stream(self.path) as stream:
                yield stream

    def seekable(self) -> pa.NativeFile:
        """For reading in any order, which a zip allows only once it is unpacked in memory."""
        if not self._member:
            return pa.OSFile(str(self.path))
        with self._archive() as archive:
            return pa.BufferReader(archive.read(self._member))
