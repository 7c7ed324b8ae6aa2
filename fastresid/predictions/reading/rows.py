"""The one rule that says which rows of a table are observations."""

import enum
import functools
from collections.abc import Callable

import numpy as np

from fastresid.io.sources import Source
from fastresid.predictions.reading.columns import all_of, first_of

Numbers = Callable[[str], np.ndarray]
_EVID_OTHER = 2  # neither a dose nor an observation
EVID_RESET = 3  # and 4 is a reset with a dose


class Kind(enum.IntEnum):
    OBSERVATION = 0
    CENSORED = 1
    MISSING_OUTCOME = 2
    NO_PREDICTION = 3
    NO_RESIDUAL = 4  # an outcome with residuals of 0, in a subject that has real ones
    UNSCORED = 5  # an outcome of 0 with residuals of 0
    FLAGGED = 6  # MDV 1 or EVID 2: a row that is there for its prediction, or a dose if nothing tells them apart
    DOSE = 7


WORDS = {
    Kind.DOSE: "dose or reset",
    Kind.FLAGGED: "marked MDV or EVID 2",
    Kind.UNSCORED: "not scored (outcome and residuals all 0)",
    Kind.NO_RESIDUAL: "given no residual by the fit (censored, ignored or a dose)",
    Kind.MISSING_OUTCOME: "missing outcome",
    Kind.NO_PREDICTION: "missing prediction",
    Kind.CENSORED: "censored",
}


def is_set(values: np.ndarray) -> np.ndarray:
    """An empty cell is 0, as it is to NONMEM."""
    return (values < 0) | (values > 0)


class Markers:
    """The columns that mark which rows are observations.

    Observations have EVID 0 and MDV 0, or else AMT 0. What residuals of 0 add to that is in `zeros`.
    """

    def __init__(self, source: Source, *, simulated: bool = False) -> None:
        self.evid, self.mdv, self.res = (first_of(source, name) for name in ("EVID", "MDV", "RES"))
        self._amt = None if self.evid else first_of(source, "AMT")
        # A simulation scores no row at all.
        self.scores = [] if simulated else all_of(source, "RES", "WRES", "CWRES")
        self.columns = [name for name in (self.evid, self.mdv, self._amt, *self.scores) if name]

    def all_zero(self, numbers: Numbers, n: int) -> np.ndarray:
        if not self.scores:
            return np.zeros(n, bool)
        return functools.reduce(np.logical_and, (numbers(name) == 0 for name in self.scores))

    def marks_doses(self, numbers: Numbers) -> bool:
        """Whether some column marks the doses. AMT does not if it is also set in rows that have residuals."""
        if self.evid or self.mdv or not self._amt:
            return bool(self.evid or self.mdv)
        dosed = is_set(numbers(self._amt))
        return not any(np.any(dosed & is_set(numbers(name))) for name in self.scores)

    def kinds(self, numbers: Numbers, n: int) -> np.ndarray:
        kinds = np.zeros(n, np.uint8)
        if self.mdv:
            kinds[is_set(numbers(self.mdv))] = Kind.FLAGGED
        if self.evid:
            kinds[is_set(numbers(self.evid))] = Kind.DOSE
            kinds[numbers(self.evid) == _EVID_OTHER] = Kind.FLAGGED
        elif self._amt and self.marks_doses(numbers):
            # Beside MDV, AMT only says why a row is left out.
            dosed = is_set(numbers(self._amt))
            kinds[dosed & (kinds != Kind.OBSERVATION.value) if self.mdv else dosed] = Kind.DOSE
        return kinds
