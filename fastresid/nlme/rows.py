"""The one rule that says which rows of a table are observations."""

import enum
import functools
from collections.abc import Callable

import numpy as np

from fastresid.io.nonmem import NonmemSource
from fastresid.io.sources import Source
from fastresid.nlme.columns import all_of, first_of

Numbers = Callable[[str], np.ndarray]


class Kind(enum.IntEnum):
    OBSERVATION = 0
    CENSORED = 1
    MISSING_OUTCOME = 2
    NO_PREDICTION = 3
    UNSCORED = 4
    FLAGGED = 5  # MDV 1 or EVID 2: a row that is there for its prediction, or a dose if nothing tells them apart
    DOSE = 6


WORDS = {
    Kind.DOSE: "dose or reset",
    Kind.FLAGGED: "marked MDV or EVID 2",
    Kind.UNSCORED: "not scored (RES, WRES and CWRES all 0)",
    Kind.MISSING_OUTCOME: "missing outcome",
    Kind.NO_PREDICTION: "missing prediction",
    Kind.CENSORED: "censored",
}


def is_set(values: np.ndarray) -> np.ndarray:
    """An empty cell is 0, as it is to NONMEM."""
    return (values < 0) | (values > 0)


class Rule:
    """Observations have EVID 0 and MDV 0. Without those columns they are the rows that NONMEM scored, or else AMT 0."""

    def __init__(self, source: Source, *, simulated: bool = False) -> None:
        self._evid, self._mdv, self._amt = (first_of(source, name) for name in ("EVID", "MDV", "AMT"))
        self._nonmem = isinstance(source, NonmemSource)
        # A simulation scores no row at all.
        self._scores = [] if simulated else all_of(source, "RES", "WRES", "CWRES")
        self._flagged = bool(self._evid or self._mdv)
        if self._evid:
            self._amt = None
        self.columns = [name for name in (self._evid, self._mdv, self._amt, *self._scores) if name]

    def unscored(self, numbers: Numbers, n: int) -> np.ndarray:
        if not self._scores:
            return np.zeros(n, bool)
        return functools.reduce(np.logical_and, (numbers(name) == 0 for name in self._scores))

    def kinds(self, numbers: Numbers, n: int, exact: Callable[[], np.ndarray] | None = None) -> np.ndarray:
        """exact: which rows are predicted perfectly. Outside NONMEM's own files, that explains a residual of 0."""
        kinds = np.zeros(n, np.uint8)
        if self._mdv:
            kinds[is_set(numbers(self._mdv))] = Kind.FLAGGED
        elif self._scores and not self._flagged:
            unscored = self.unscored(numbers, n)
            kinds[unscored & ~exact() if exact and not self._nonmem else unscored] = Kind.UNSCORED
        if self._evid:
            kinds[is_set(numbers(self._evid))] = Kind.DOSE
            kinds[numbers(self._evid) == 2] = Kind.FLAGGED
        elif self._amt:
            # Beside better evidence, AMT only says why a row is left out: it may be carried forward to observations.
            dosed = is_set(numbers(self._amt))
            kinds[dosed & (kinds > 0) if self._mdv or self._scores else dosed] = Kind.DOSE
        return kinds
