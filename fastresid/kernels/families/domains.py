"""The values that a parameter or an outcome may take."""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from fastresid.kernels.numerics.elementary import namespace


class Domain(NamedTuple):
    words: str  # they complete "must be"
    holds: Callable[[Any], Any]  # for numbers and for NumPy's and JAX's arrays; false for NaN
    # For a fit:
    start: Callable[[Any, Any], Any] = lambda mean, variance: 2.0  # from the outcome's rough moments
    limits: tuple[float, float] = (0.0, math.inf)  # unless the lower is negative, the logarithm is fitted

    def fitted(self, start: Any, low: float = 0.0, high: float = math.inf) -> "Domain":
        """For a parameter that a fit starts at that number or function, and keeps within those limits."""
        return self._replace(start=start if callable(start) else lambda mean, variance: start, limits=(low, high))


class Rule(NamedTuple):
    """A condition on a family's parameters, beyond their own domains."""

    key: str  # the parameter to blame
    words: str  # they complete "must be"
    broken: Callable[[Mapping[str, Any]], Any]  # false for NaN


def between(low: float, high: float) -> Domain:
    return Domain(f"from {low:g} to {high:g}", lambda x: (x >= low) & (x <= high))


def or_zero(domain: Domain) -> Domain:
    return Domain(f"0, or {domain.words}", lambda x: (x == 0) | domain.holds(x))


def declare(**parameters: Domain) -> Mapping[str, Domain]:
    """A family's parameters by name."""
    return MappingProxyType(parameters)


def _is_count(x: Any) -> Any:
    return (x >= 0) & (x < math.inf) & (namespace(x).floor(x) == x)


FINITE = Domain("finite", lambda x: namespace(x).isfinite(x))
POSITIVE = Domain("positive and finite", lambda x: (x > 0) & (x < math.inf))
NOT_NEGATIVE = Domain("finite and at least 0", lambda x: (x >= 0) & (x < math.inf))
COUNT = Domain("a whole number of at least 0", _is_count)
POSITIVE_COUNT = Domain("a whole number of at least 1", lambda x: _is_count(x) & (x > 0))
BINARY = Domain("0 or 1, unless the model names a column of trials", lambda x: (x == 0) | (x == 1))
PROPORTION = Domain("strictly between 0 and 1", lambda x: (x > 0) & (x < 1))
PROBABILITY = Domain("at least 0 and below 1", lambda x: (x >= 0) & (x < 1)).fitted(0.2, 1e-10, 1 - 1e-10)
SIGMA = POSITIVE.fitted(lambda mean, variance: variance**0.5)
# Towards either limit the family turns into a simpler one, and past it rounding swamps the parameter's score.
VANISHING = POSITIVE.fitted(2.0, 1e-7, 1e7)
