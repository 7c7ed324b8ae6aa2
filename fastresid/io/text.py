"""Delimited text files, on Arrow's parser."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fastresid.io.columns import Reread, Role

_MISSING = ["", "NA", "NaN", "nan"]


def typed(text: pa.ChunkedArray, role: Role) -> pa.ChunkedArray:
    """A column of text as integers, floats or booleans, where its role allows."""
    if text.null_count == len(text):
        return pa.chunked_array([pa.nulls(len(text))])
    for kind in (pa.int64(), pa.float64()):
        try:
            numbers = text.cast(kind)
        except pa.ArrowInvalid:
            continue
        if role == Role.NUMBER or pc.all(pc.equal(numbers.cast(pa.string()), text)).as_py():
            return numbers
        if role == Role.VALUE and not pc.all(pc.utf8_is_digit(text)).as_py():
            return numbers
        return text
    if role != Role.LABEL and pc.all(pc.is_in(pc.utf8_lower(text.drop_null()), pa.array(["true", "false"]))).as_py():
        return text.cast(pa.bool_())
    return text


class TextFile:
    """A delimited text file. `names` lists its columns."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self._options = csv.ReadOptions(encoding=encoding or "utf8", block_size=1 << 22)
        self._all_numbers = True
        with csv.open_csv(path, self._options) as reader:
            self.names: list[str] = reader.schema.names

    def tables(self, wanted: Mapping[str, Role], as_text: set[str]) -> Iterator[pa.Table]:
        """The wanted columns in pieces, at least one. Those in `as_text` keep their spelling."""
        numbers = {c for c, role in wanted.items() if role == Role.NUMBER and self._all_numbers and c not in as_text}
        types = {c: pa.float64() if c in numbers else pa.string() for c in wanted}
        convert = csv.ConvertOptions(
            include_columns=list(wanted), column_types=types, null_values=_MISSING, strings_can_be_null=True
        )
        try:
            with csv.open_csv(self.path, self._options, convert_options=convert) as reader:
                empty = True
                for batch in reader:
                    empty = False
                    table = pa.Table.from_batches([batch])
                    ready = numbers | as_text
                    yield pa.table({c: table[c] if c in ready else typed(table[c], wanted[c]) for c in wanted})
                if empty:
                    yield reader.schema.empty_table()
        except pa.ArrowInvalid as error:
            if not numbers or "conversion error to double" not in str(error):
                raise
            self._all_numbers = False
            raise Reread from None
