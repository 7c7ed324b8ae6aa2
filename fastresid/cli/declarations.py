"""Turns the command line's words about each table into `Candidate`s."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fastresid.errors import FastresidError, choose

if TYPE_CHECKING:
    from fastresid.predictions.reading.candidate import Candidate

_ERROR_PARTS = ("additive", "proportional", "combine", "estimates")


def number_or_name(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def number(option: str, text: str) -> float:
    if isinstance(value := number_or_name(text), str):
        raise FastresidError(f"{option} has {text!r}, which is no number. Give numbers, separated by commas.")
    return value


def _split(argument: str) -> tuple[str | None, str]:
    """NAME=TABLE, unless the whole is a path, as a Hive folder's is."""
    name, equals, place = argument.partition("=")
    is_named = equals and name and os.sep not in name and not os.path.exists(argument)
    return (name, place) if is_named else (None, argument)


def _pairs(option: str, text: str) -> Iterator[tuple[str, str]]:
    for item in re.split(r",(?=\s*\w+=)", text):  # the comma of SIGMA(1,1) separates nothing
        left, equals, right = item.partition("=")
        if not equals:
            raise FastresidError(f"{option} has {item!r}, but takes pairs such as a=b. See --help.")
        yield left.strip(), right.strip()


def declare(
    tables: Sequence[str],
    *,
    columns: Sequence[str] | None,
    labels: Sequence[str] | None,
    logged: Sequence[str] | None,
    errors: Sequence[str] | None = None,
) -> dict[str, "Candidate"]:
    """A declaration applies to the table whose NAME: it starts with, or else to all."""
    from fastresid.predictions.reading.candidate import Candidate, default_names, named, unique_names

    given, places = zip(*map(_split, tables), strict=True)
    defaults = iter(default_names([place for name, place in zip(given, places, strict=True) if name is None]))
    names = list(named(unique_names([name or next(defaults) for name in given], places)))
    settings: dict[str, dict[str, Any]] = {name: {"columns": {}} for name in names}
    known = dict(zip(places, names, strict=True)) | {name: name for name in names}
    if names[0] == "observed" and len(names) == 2:
        known.setdefault("simulated", names[1])

    def addressed(words: Sequence[str] | None) -> Iterator[tuple[dict[str, Any], str]]:
        for text in words or ():
            name, _, _ = text.partition("=")[0].rpartition(":")
            for chosen in [known[choose("table", name, known)]] if name else names:
                yield settings[chosen], text[len(name) + 1 :] if name else text

    for own, text in addressed(columns):
        own["columns"] |= dict(_pairs("--column", text))
    for own, text in addressed(labels):
        own["labels"] = [label.strip() for label in text.split(",")]
    for own, text in addressed(errors):
        for part, value in _pairs("--error", text):
            own[choose("part of an error model", part, _ERROR_PARTS)] = (
                value if part == "estimates" else number_or_name(value)
            )
    for name in logged or ():
        settings[known[choose("table", name, known)]]["scale"] = "log"
    return {name: Candidate(place, **settings[name]) for name, place in zip(names, places, strict=True)}
