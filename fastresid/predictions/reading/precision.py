"""How closely two printed numbers must agree to be the same number."""

from typing import NamedTuple

import numpy as np

_FEWEST_DIGITS, _MOST_DIGITS = 5, 13
_FEWEST_DECIMALS = 2
_SAMPLE = 10_000


def _unit(values: np.ndarray, digits: int) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return 10.0 ** (np.floor(np.log10(np.abs(values))) + 1 - digits)


class Precision(NamedTuple):
    """How a column of numbers was rounded when it was printed."""

    digits: int  # significant ones
    step: float = 0.0  # of the last decimal, in a column that is printed with a fixed number of them

    @staticmethod
    def of(values: np.ndarray) -> "Precision":
        """The coarsest format that could have printed them.

        Round values such as 2 and 17.5 are more likely exact than rounded, so they count as having five digits.
        """
        values = values[:: len(values) // _SAMPLE + 1]
        values = values[np.isfinite(values) & (np.abs(values) > 1e-290)]

        def on_grid(unit: np.ndarray | float) -> bool:
            return bool(np.all(np.abs(np.rint(values / unit) * unit - values) <= 1e-14 * np.abs(values)))

        digits = next((d for d in range(_FEWEST_DIGITS, _MOST_DIGITS) if on_grid(_unit(values, d))), _MOST_DIGITS)
        decimals = next((k for k in range(_MOST_DIGITS) if on_grid(10.0**-k)), 0)
        return Precision(digits, 10.0**-decimals if decimals >= _FEWEST_DECIMALS else 0.0)

    def slack(self, values: np.ndarray) -> np.ndarray:
        """How far rounding may have moved each value: half a unit of its last place, and a little for binary."""
        return np.maximum(_unit(values, self.digits), self.step) * 0.5 + 1e-15 * np.abs(values)

    def coarser(self, other: "Precision") -> "Precision":
        return Precision(min(self.digits, other.digits), max(self.step, other.step))

    def differ(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Where they are further apart than rounding explains."""
        unequal = a != b
        if unequal.any():
            a, b = (np.broadcast_to(values, unequal.shape)[unequal] for values in (a, b))
            unequal[unequal] = ~(np.abs(a - b) <= self.slack(np.maximum(np.abs(a), np.abs(b))))
        return unequal


UNROUNDED = Precision(15)
NONMEM_DEFAULT = Precision(5)
RECOMPUTED = Precision(4)  # of a value worked out from others that NONMEM rounded, which costs a digit
