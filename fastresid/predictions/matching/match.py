"""Reduces several candidates to the same records in the same order, or says why it cannot."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastresid.errors import FastresidError
from fastresid.io.values.labels import label_text
from fastresid.predictions.matching.join import SortKeys, group_codes, others, partners
from fastresid.predictions.matching.keys import Key, describe
from fastresid.predictions.reading.columns import cluster_columns
from fastresid.predictions.reading.records import Records
from fastresid.predictions.reading.values import labels_differ

_LISTED = 5  # records named in a refusal, for each candidate


class Matched(NamedTuple):
    common: list[Records]  # the same records, in the first candidate's order
    dropped: list[Records]  # each candidate's records that another lacks
    lacking: list[np.ndarray]  # for each of those, a bit for every candidate that lacks it
    censored: list[int]  # how many of each candidate's records are censored, in it or in another


def _in_step(key: Key, tables: Sequence[Records]) -> bool:
    return all(
        table.n == tables[0].n
        and all(a.equals(b) for a, b in zip(key.labels[0], key.labels[k], strict=True))
        and (np.array_equal(key.time(0), key.time(k)) or not key.precision.differ(key.time(0), key.time(k)).any())
        for k, table in enumerate(tables)
        if k
    )


def _positions(key: Key, tables: Sequence[Records]) -> list[np.ndarray]:
    """For each table, where it holds each record that any table has, or -1."""
    groups = group_codes(key.labels, [table.n for table in tables])
    union, *rest = (SortKeys(group, key.time(k)) for k, group in enumerate(groups))
    places = [np.arange(tables[0].n)]
    for keys in rest:
        found = partners(union, keys, key.precision)
        if np.count_nonzero(found >= 0) < len(keys.group):
            new = others(found[found >= 0], len(keys.group))
            union, found = union.followed_by(keys.take(new)), np.concatenate([found, new])
            places = [np.concatenate([place, np.full(len(new), -1)]) for place in places]
        places.append(found)
    return places


def match_records(tables: Sequence[Records], key: Key | None, *, intersect: bool) -> Matched:
    """A record censored in any candidate is left out of all. One table needs no key."""
    flags, none = [table.is_censored() for table in tables], np.zeros(0, np.int64)
    any_censored = any(flag.any() for flag in flags)
    unchanged = Matched(
        common=list(tables),
        dropped=[t.take(none) for t in tables],
        lacking=[none] * len(tables),
        censored=[0] * len(tables),
    )
    if key is None or _in_step(key, tables):
        if not any_censored:
            return unchanged
        places = [np.arange(tables[0].n)] * len(tables)
    else:
        places = _positions(key, tables)
        if not any_censored and all(place.min() >= 0 for place in places):
            return unchanged._replace(common=[tables[0], *map(Records.take, tables[1:], places[1:])])
    censored, lacking = np.zeros(len(places[0]), bool), np.zeros(len(places[0]), np.int32)
    for k, (flag, place) in enumerate(zip(flags, places, strict=True)):
        if flag.any():
            censored |= flag[place] & (place >= 0)
        lacking[place < 0] |= 1 << k
    common, extra = (lacking == 0) & ~censored, (lacking != 0) & ~censored
    matched = Matched(
        common=[table.take(place[common]) for table, place in zip(tables, places, strict=True)],
        dropped=[table.take(place[extra & (place >= 0)]) for table, place in zip(tables, places, strict=True)],
        lacking=[lacking[extra & (place >= 0)] for place in places],
        censored=[int(np.count_nonzero(censored & (place >= 0))) for place in places],
    )
    if key and extra.any() and not (intersect and common.any()):
        remedy = f"Use --match common to compare the {np.count_nonzero(common):,} that all have."
        if not common.any():
            remedy = f"No record is in all, matching on {key.words}. Check the tables, or choose another --key."
        raise FastresidError(f"The candidates hold different records.{_listed(matched, key)}\n{remedy}")
    if not common.any():
        raise FastresidError("Every record is censored. Check --lloq and the censoring column.")
    return matched


def names_in(bits: int, tables: Sequence[Records]) -> str:
    return ", ".join(table.name for k, table in enumerate(tables) if bits >> k & 1)


def _listed(matched: Matched, key: Key) -> str:
    lines = []
    for table, bits, columns in zip(matched.dropped, matched.lacking, key.columns, strict=True):
        if table.n:
            shown = "; ".join(describe(table, columns, k) for k in range(min(table.n, _LISTED)))
            more = f"; and {table.n - _LISTED:,} more" if table.n > _LISTED else ""
            lacking = names_in(int(np.bitwise_or.reduce(bits)), matched.dropped)
            lines.append(f"\n  {table.name} has {table.n:,} missing from {lacking}: {shown}{more}")
    return "".join(lines)


def _hint(a: Records, b: Records) -> str:
    """What relates two sets of outcomes that differ."""
    step = a.n // 10_000 + 1
    values = {table.name: table.outcome()[::step] for table in (a, b)}
    with np.errstate(all="ignore"):
        if a.candidate.scale != b.candidate.scale:
            return "Check which of them is on the log scale."
        for linear, logged in ((a.name, b.name), (b.name, a.name)):
            x, y = values[linear], values[logged]
            for base, log in (("log", np.log), ("base-10 log", np.log10)):
                if np.any(x > 0) and np.allclose(log(x[x > 0]), y[x > 0], rtol=1e-3, atol=1e-3):
                    remedy = f"Declare it with --logged {logged}, or Candidate(scale='log')."
                    remedy = remedy if base == "log" else "Convert it to the natural log, and declare it with --logged."
                    return f"The outcome of {logged} looks like the {base} of {linear}'s. {remedy}"
        x, y = values[a.name], values[b.name]
        ratios = (y / x)[(x != 0) | (y != 0)]
        if len(ratios) > 1 and np.allclose(ratios, ratios[0], rtol=1e-3, atol=0) and 1e-3 < abs(ratios[0] - 1) < np.inf:
            return (
                f"The outcome of {b.name} looks like a multiple of {a.name}'s, {ratios[0]:.4g} times it. Use one unit."
            )
    return "Fits must be of the same data. If records repeat a time in another order, name a unique --key."


def _outcomes_differ(a: Records, b: Records) -> np.ndarray:
    x, y = a.outcome(), b.outcome()
    if a.candidate.scale == b.candidate.scale and np.array_equal(x, y):
        return np.zeros(0, bool)
    of_x, of_y = (table.precision(table.roles["observed"]) for table in (a, b))
    if a.candidate.scale == b.candidate.scale:
        return of_x.coarser(of_y).differ(x, y)
    if a.candidate.scale == "log":
        x, y, of_x, of_y = y, x, of_y, of_x
    with np.errstate(all="ignore"):
        return ~(np.abs(np.log(x) - y) <= of_x.slack(x) / x + of_y.slack(y) + 1e-14) | (x <= 0)


def check_agreement(tables: Sequence[Records], key: Key, strata: Sequence[str]) -> None:
    """Refuses matched records whose outcomes, subjects or strata differ."""

    def refuse(what: str, k: int, differ: np.ndarray, shown: list[str], remedy: str) -> FastresidError:
        return FastresidError(
            f"{what} differs between the candidates in {np.count_nonzero(differ):,} of {len(differ):,} records, first "
            f"at {describe(tables[0], key.columns[0], k)}: {' and '.join(shown)}. {remedy}"
        )

    def check_labels(what: str, holders: list[tuple[Records, str]]) -> None:
        for holder in holders[1:]:
            pair = [(table.name, table.labels(name)) for table, name in (holders[0], holder)]
            if (differ := labels_differ(*(labels for _, labels in pair))).any():
                k = int(np.argmax(differ))
                shown = [f"{label_text(labels[k : k + 1])[0].as_py()} in {name}" for name, labels in pair]
                raise refuse(
                    what, k, differ, shown, "Fits must be of the same data, and the key must identify a record."
                )

    clusters = [
        name for name in dict.fromkeys(c for t in tables for c in cluster_columns(t.source, t.roles["observed"]))
    ]
    shared = [name for name in clusters if sum(table.source.has(name) for table in tables) > 1]
    for name in dict.fromkeys((*shared, *strata)):
        check_labels(f"Column {name!r}", [(table, name) for table in tables if table.source.has(name)])
    if key.given and not shared:
        check_labels("The subject", [(table, table.roles["subject"]) for table in tables if "subject" in table.roles])
    for table in tables[1:]:
        if (differ := _outcomes_differ(tables[0], table)).any():
            k = int(np.argmax(differ))
            shown = [f"{t.outcome()[k]:.12g} in {t.name}" for t in (tables[0], table)]
            raise refuse(f"The outcome {tables[0].roles['observed']!r}", k, differ, shown, _hint(tables[0], table))
