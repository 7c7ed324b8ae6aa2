"""What fastresid raises and warns, and the wording that its messages share."""

import difflib
from collections.abc import Collection, Iterable, Mapping

_MOST_LISTED = 50  # reasons in one warning, and groups for each reason


class FastresidError(ValueError):
    """Refused input. The message names the cause and the remedy."""


class FastresidWarning(UserWarning):
    """A result that needs a second look."""


class FailedGroupsWarning(FastresidWarning):
    """Some groups have no result."""

    @classmethod
    def of(cls, reasons: Mapping[str, str]) -> "FailedGroupsWarning":
        """From each failed group's name and reason. Groups that share a reason share a line."""
        lines: dict[str, list[str]] = {}
        for group, reason in reasons.items():
            lines.setdefault(reason, []).append(f"({group})" if "," in group else group or "all records")
        shown = [
            f"\n  {listing(groups, _MOST_LISTED)}: {reason}" for reason, groups in list(lines.items())[:_MOST_LISTED]
        ]
        more = "\n  and others: `summarize` gives every group's status" if len(lines) > _MOST_LISTED else ""
        noun = "groups" if len(reasons) > 1 else "group"
        return cls(f"No result for {len(reasons):,} {noun}:{''.join(shown)}{more}")


def listing(items: Iterable[object], most: int = 12) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    folded = {option.casefold(): option for option in known}
    near = difflib.get_close_matches(str(name).casefold()[:200], folded, n=1)
    return f"Did you mean {folded[near[0]]!r}?" if near else f"Choose from: {listing(folded.values(), 20)}."


def choose(what: str, name: object, known: Collection[str]) -> str:
    """`name` if it is one of `known`, else a refusal."""
    if not isinstance(name, str) or name not in known:
        raise FastresidError(f"Unknown {what} {name!r}. {suggest(name, known)}")
    return name


def names(value: str | Iterable[str] | None) -> list[str]:
    """One name, several or none, as a list without repeats."""
    if value is None:
        return []
    given = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for name in given:
        if not isinstance(name, str):
            raise FastresidError(f"Expected a name or a list of names, not {name!r}.")
    return list(dict.fromkeys(given))
