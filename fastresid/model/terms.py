"""Terms of a linear predictor: `1`, `column`, `column[level]`, and their products joined by `:`."""

import functools
import re
from typing import NamedTuple

from fastresid.errors import FastresidError

_INTERCEPTS = ("1", "(Intercept)")
_MAX_LENGTH = 2000
FUNCTIONS = ("log", "log2", "log10", "sqrt", "exp")  # as NumPy names them
# A level runs to the first bracket before a colon or the end, so it may hold colons and brackets, as R's cut() writes.
_VARIABLE = re.compile(r"([^:\[\]]+)(?:\[(.*?)\]\s*)?(?::(?=.)|\Z)", re.DOTALL)


class Variable(NamedTuple):
    """A numeric column, or the indicator of one level of a factor."""

    column: str
    level: str | None = None


Term = tuple[Variable, ...]  # empty for the intercept


def parse_term(text: object) -> Term:
    text = "1" if text == 1 else text
    term = _parsed(text) if isinstance(text, str) and 0 < len(text.strip()) <= _MAX_LENGTH else None
    if term is None:
        raise FastresidError(
            f"Cannot read the term {str(text)[:80]!r}. Write 1, a column, column[level], or a product joined by ':'."
        )
    return term


@functools.lru_cache(1024)
def _parsed(text: str) -> Term | None:
    variables, position = [], 0
    while position < len(text):
        match = _VARIABLE.match(text, position)
        if not match or not match[1].strip():
            return None
        variables.append(Variable(match[1].strip(), match[2]))
        position = match.end()
    return tuple(variable for variable in variables if variable.level is not None or variable.column not in _INTERCEPTS)


def term_name(term: Term) -> str:
    return ":".join(column if level is None else f"{column}[{level}]" for column, level in term) or "intercept"


def computed(name: str) -> tuple[str, str] | None:
    """For a name such as `log(dose)`, the function and its column. It is computed if no column has that name."""
    function, _, rest = name.partition("(")
    return (function, rest[:-1]) if function in FUNCTIONS and rest.endswith(")") else None
