"""Brings the pieces of one column, which files and their parts may type differently, to one type."""

import pyarrow as pa

from fastresid.errors import FastresidError
from fastresid.io.values.columns import Role, common_type, decoded, is_number, is_text
from fastresid.io.values.factors import Order
from fastresid.io.values.spelling import spelt
from fastresid.io.values.twins import Padding, Signs, Spellings


class Joined:
    """What the pieces so far have shown of a column. It outlasts a reading, so that the next starts right."""

    def __init__(self, name: str, role: Role) -> None:
        self.name, self.role = name, role
        self.type: pa.DataType | None = None
        self.spellings = Spellings()
        self._order, self._signs, self._padding = Order(name), Signs(), Padding()

    @property
    def as_text(self) -> bool:
        return self.type is not None and is_text(self.type)

    def admit(self, piece: pa.ChunkedArray, where: str) -> bool:
        """Widen the type to hold this piece too. True if earlier pieces had another type."""
        before = self.type
        if self.role.keeps_order:
            self._order.admit(piece, where)
        kind = decoded(piece[:0]).type
        if self._order.levels is not None:
            self.type = pa.dictionary(pa.int32(), self._order.levels.type, ordered=True)
        elif self.spellings.clash:
            self.type = pa.string()
        elif before is not None and not self.role.is_label and is_number(before) and is_number(kind):
            self.type = before if before == kind else common_type(_widest(before), _widest(kind))
        else:
            self.type = kind if before is None else common_type(before, kind)
        return before is not None and self.type != before

    def may_hold_twins(self, piece: pa.ChunkedArray, *, stored: bool, several_files: bool) -> bool:
        """`stored` says that the piece's type is its file's own, and was not inferred from text."""
        if not (self.role.is_label and self.as_text):
            return False
        if not is_text(piece.type):
            return stored and piece.null_count < len(piece)
        return self._signs.seen_in(piece) or (several_files and self._padding.seen_in(piece))

    def cast(self, piece: pa.ChunkedArray, where: str) -> pa.ChunkedArray:
        if self._order.levels is not None:
            return self._order.impose(piece)
        piece = decoded(piece)
        try:
            return (spelt(piece) if self.as_text and not is_text(piece.type) else piece).cast(self.type)
        except pa.ArrowException:
            raise FastresidError(
                f"Column {self.name!r} of {where} has {piece.type} values that do not fit the {self.type} of its "
                "other values. Give it one type throughout."
            ) from None


def _widest(kind: pa.DataType) -> pa.DataType:
    return pa.float64() if pa.types.is_floating(kind) else kind
