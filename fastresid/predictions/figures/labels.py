"""Words that the figures of several verbs share."""

from fastresid.report.style import short


def with_units(words: str, units: str | None) -> str:
    return f"{short(words)} ({units})" if units else short(words)


def with_endpoint(words: str, endpoint: str | None) -> str:
    return words if endpoint is None else f"{words}, endpoint {endpoint}"
