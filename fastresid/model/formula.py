"""From an lme4-style formula to a model's terms. Nothing in a formula is ever run as code."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastresid.errors import FastresidError, names
from fastresid.io.sources import Source
from fastresid.io.values.columns import Reread, Role, decoded, is_text
from fastresid.io.values.labels import label_text
from fastresid.io.values.numbers import as_numbers
from fastresid.model.terms import FUNCTIONS, computed

MAX_TERMS = 500  # of one part of a formula, once its factors are expanded
_MAX_LENGTH, _MAX_EXPANDING = 5000, 12  # characters; and the operators that can double the terms
_NAME = r"\s*(?:`([^`]+)`|([^\W\d][\w.]*|\.[\w.]+))\s*"
_FACTOR = re.compile(rf"(?:factor|as\.factor|C)\({_NAME}\)")
_POWER = re.compile(rf"I\({_NAME}(?:\^|\*\*)\s*([1-9])\s*\)")
_FUNCTION = re.compile(rf"({'|'.join(FUNCTIONS)})\({_NAME}\)")
_COUNTS = re.compile(rf"cbind\({_NAME},{_NAME}-{_NAME}\)")


class _Factor(NamedTuple):
    """One multiplicand of a formula's term."""

    column: str
    power: int = 1
    declared: bool = False  # as having levels, whatever its values look like


_Product = tuple[_Factor, ...]  # empty for the intercept


class _Bar(NamedTuple):
    terms: list[_Product]
    cluster: str
    correlated: bool


def _name(match: re.Match[str], first: int) -> str:
    return match[first] or match[first + 1]


def _factor(text: str, *, is_call: bool) -> _Factor:
    if not is_call:
        factor = _Factor(text)
    elif match := _FACTOR.fullmatch(text):
        factor = _Factor(_name(match, 1), declared=True)
    elif match := _POWER.fullmatch(text):
        factor = _Factor(_name(match, 1), int(match[3]))
    elif match := _FUNCTION.fullmatch(text):
        factor = _Factor(f"{match[1]}({_name(match, 2)})")
    else:
        raise FastresidError(
            f"A formula cannot compute {text}. Add it to the records as a column. It can have factor(x), I(x^2), "
            f"offset(x), and {', '.join(FUNCTIONS)} of a column."
        )
    if re.search(r"[:\[\]]", factor.column) or factor.column in ("1", "(Intercept)"):
        raise FastresidError(f"The column {factor.column!r} would read as another term. Rename it.")
    return factor


def _expanded(text: str) -> list[list[tuple[str, bool]]]:
    """Each term's multiplicands, with whether each is a call. Terms of lower order come first, as in R."""
    from formulaic.parser import DefaultFormulaParser

    terms = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.NONE).get_terms(text).root
    if "%in%" in text or re.search(
        r"\((?!1-1\))[^()]*(-\s*1|(?<![\w.`])0)\s*[)+-]", re.sub(r"`[^`]*`|\w\([^()]*\)", "x", text)
    ):
        raise FastresidError("A formula cannot have %in%, nor 0 or - 1 within brackets. Write a / b, or 0 + in front.")
    found = [[(f.expr, f.eval_method.value == "python") for f in term.factors if f.expr != "1"] for term in terms]
    if any(f.eval_method.value == "literal" and f.expr != "1" for term in terms for f in term.factors):
        raise FastresidError("A formula can hold no number but 0 and 1, and no quoted text.")
    return sorted(found, key=len)


def _products(terms: Iterable[list[tuple[str, bool]]]) -> list[_Product]:
    return [tuple(_factor(text, is_call=is_call) for text, is_call in term) for term in terms]


def _split(text: str) -> tuple[str, str, list[_Bar]]:
    """The outcome, the fixed part, and the random effects."""
    from formulaic.parser.algos import tokenize

    tokens, bars, opened, bar, fixed = list(tokenize(text)), list[_Bar](), list[Any](), None, text
    tildes = [token for token in tokens if token.kind.value == "operator" and token.token.startswith("~")]
    if len(tildes) != 1 or tildes[0] is tokens[0]:
        raise FastresidError("A formula needs one outcome and one ~, as in y ~ x + (1 | g).")
    for before, token in itertools.pairwise(tokens):
        if token.kind.value == "operator" and token.token.startswith("|"):
            if len(opened) != 1 or bar or not opened[0][0].token.endswith(("+", "~")):
                raise FastresidError("Add each random effect in brackets of its own, as in y ~ x + (1 | g).")
            bar = token
        elif token.kind.value == "context" and token.token == "(":
            opened.append((before, token))
        elif token.kind.value == "context" and token.token == ")" and opened:
            start, end = opened.pop()[1].source_start, token.source_start + 1
            if bar and not opened:
                if not re.match(r"\s*($|[+-])", text[end:]):
                    raise FastresidError("A random effect can only be added to the other terms, with +.")
                middle, terms = (
                    bar.source_start + len(bar.token),
                    _products(_expanded(text[start + 1 : bar.source_start])),
                )
                for cluster in _products(_expanded("0 + " + text[middle : end - 1])):
                    if not (cluster and terms):
                        raise FastresidError(
                            f"The random effect {text[start:end]} needs a term, and a column after the bar."
                        )
                    bars.append(_Bar(terms, ":".join(factor.column for factor in cluster), bar.token == "|"))
                # An empty set of terms takes its place, at the same length.
                fixed, bar = fixed[:start] + "(1-1)".ljust(end - start) + fixed[end:], None
    return text[: tildes[0].source_start], fixed[tildes[0].source_start + 1 :], bars


def _outcome(text: str) -> dict[str, str]:
    terms = _expanded("0 + " + text)
    (name, is_call), counts = terms[0][0], _COUNTS.fullmatch(terms[0][0][0])
    if len(terms) == len(terms[0]) == 1 and not is_call:
        return {"outcome": name}
    if len(terms) == len(terms[0]) == 1 and counts and _name(counts, 1) == _name(counts, 5):
        return {"outcome": _name(counts, 1), "trials": _name(counts, 3)}
    raise FastresidError(f"The outcome must be a column or cbind(y, n - y), not {text.strip()}. Add it as a column.")


def _offset(text: str) -> _Factor:
    inner = text.removeprefix("offset(").removesuffix(")")
    if match := re.fullmatch(_NAME, inner):
        return _factor(_name(match, 1), is_call=False)
    if _FUNCTION.fullmatch(inner):
        return _factor(inner, is_call=True)
    raise FastresidError(f"A formula cannot compute {text}, only offset(x) or offset(log(x)). Add it as a column.")


def _has_levels(name: str, column: pa.ChunkedArray) -> bool:
    """Text does. But a few words among numbers may be slips, or marks for missing values."""
    if not is_text(column.type):
        return bool(pa.types.is_dictionary(column.type) or pa.types.is_boolean(column.type))
    distinct = column.unique().drop_null()
    is_word = np.isnan(as_numbers(pa.chunked_array([distinct]))[0])
    if 0 < is_word.sum() < len(distinct) / 2:
        word = distinct[int(is_word.argmax())].as_py()
        raise FastresidError(
            f"Column {name!r} has {word!r} among numbers. Correct or empty it, or write factor({name})."
        )
    return True


def _sorted_levels(column: pa.ChunkedArray) -> list[str]:
    """In a data frame's own order of categories, and otherwise by value, or as a dictionary orders words."""
    present = pc.unique(decoded(column))
    kind = column.type
    # Polars, which has unsigned indices, lists unordered categories as it meets them.
    if pa.types.is_dictionary(kind) and (kind.ordered or pa.types.is_signed_integer(kind.index_type)):
        listed = column.unify_dictionaries().chunk(0).dictionary
        return label_text(listed.filter(pc.is_in(listed, present))).to_pylist()  # type: ignore[no-any-return]
    labels = label_text(present.sort()).to_pylist()
    return sorted(labels, key=lambda label: (label.casefold(), label.swapcase())) if is_text(present.type) else labels


def _levels(source: Source, factors: set[_Factor], others: list[str]) -> dict[_Factor, list[str]]:
    """Of each that has them, among the rows that lack no value."""
    calls = {factor: None if source.has(factor.column) else computed(factor.column) for factor in factors}
    wanted = dict.fromkeys([*others, *sorted(call[1] if call else f.column for f, call in calls.items())], Role.VALUE)
    wanted |= {factor.column: Role.LABEL for factor in factors if factor.declared}
    while True:
        with contextlib.suppress(Reread):
            tables = source.tables(wanted)
            first = next(tables)
            found = {
                f: list[Any]()
                for f in factors
                if not calls[f] and (f.declared or _has_levels(f.column, first[f.column]))
            }
            for table in itertools.chain([first], tables) if found else ():
                absent = np.logical_or.reduce([pc.is_null(x, nan_is_null=True).to_numpy() for x in table.columns])
                for factor, pieces in found.items():
                    pieces.append(table[factor.column].filter(~absent).unique())
            return {factor: _sorted_levels(pa.chunked_array(pieces)) for factor, pieces in found.items()}


def _columns(products: list[_Product], levels: dict[_Factor, list[str]]) -> Iterator[list[str]]:
    """Each product's terms. A factor drops its first level where the product without it is there, as in R."""
    spanned, constant = [set(product) for product in products], () in products
    for product in products:
        parts, cells = [], constant and bool(product)  # every cell of some factors would add up to the constant
        for factor in product:
            cells &= factor in levels
            if factor not in levels:
                parts.append([":".join([factor.column] * factor.power)])
                continue
            rest, own = set(product) - {factor}, levels[factor]
            contrasted = any(rest <= other for other in spanned[: spanned.index(set(product))]) if rest else constant
            if contrasted and len(own) < 2:
                raise FastresidError(f"{factor.column!r} has one level or none in the usable records. Drop it.")
            constant, cells = constant or not rest, cells and not contrasted
            parts.append([f"{factor.column}[{level}]" for level in own[contrasted:]])
        if np.prod([len(part) for part in parts], dtype=float) > MAX_TERMS:
            raise FastresidError(
                f"{':'.join(factor.column for factor in product)} has over {MAX_TERMS} levels, the limit. "
                "Make it a random effect, or store it as numbers."
            )
        terms = [":".join(reversed(term)) or "1" for term in itertools.product(*reversed(parts))]
        yield terms[:-1] if cells else terms


def model_keys(formula: str, source: Source, needed: list[str]) -> dict[str, Any]:
    """The keys of a model with placeholders for its numbers. Rows that lack a `needed` column give no levels."""
    from formulaic.errors import FormulaicError

    powers = sum(map(int, re.findall(r"\)\s*(?:\^|\*\*)\s*([0-9]{1,9})", formula)))
    runs = max(part.count("*") for part in formula.split("+"))
    if len(formula) > _MAX_LENGTH or max(powers * 2, runs) > _MAX_EXPANDING:
        raise FastresidError(f"The formula is too long, or expands to over {MAX_TERMS} terms. Shorten it.")
    try:
        left, right, bars = _split(formula)
        keys: dict[str, Any] = _outcome(left)
        terms = _expanded(right)
    except (FormulaicError, SyntaxError, RecursionError, IndexError) as error:
        raise FastresidError(f"Cannot read the formula {formula!r}: {str(error).splitlines()[0]}") from None
    offsets = [term for term in terms if len(term) == 1 and term[0][1] and term[0][0].startswith("offset(")]
    if len(offsets) > 1:
        raise FastresidError("A formula can have one offset. Add them up in a column.")
    fixed = _products(term for term in terms if term not in offsets)
    factors = {
        factor for products in (fixed, *(bar.terms for bar in bars)) for product in products for factor in product
    }
    if any(factor.column == keys["outcome"] for factor in factors):
        raise FastresidError(
            f"The outcome {keys['outcome']!r} is on both sides of the formula. Remove it from the right."
        )
    needed = names([*needed, *keys.values(), *(column for bar in bars for column in bar.cluster.split(":"))])
    for ((text, _),) in offsets:
        offset = _offset(text)
        keys["offset"] = offset.column
        factors.add(offset)
    levels = _levels(source, factors, needed)
    for factor in factors:
        if factor in levels and (factor.power > 1 or factor.column == keys.get("offset")):
            raise FastresidError(f"{factor.column!r} must hold numbers, but has levels such as {levels[factor][0]!r}.")
    keys["fixed"] = dict.fromkeys(itertools.chain(*_columns(fixed, levels)), 0.0)
    keys["random"] = []
    for bar in bars:
        # With a double bar, lme4 keeps only the levels of one factor correlated.
        blocks = list(_columns(bar.terms, levels))
        for own in [list(itertools.chain(*blocks))] if bar.correlated else blocks:
            pairs = len(own) * (len(own) - 1) // 2
            keys["random"].append(
                {"cluster": bar.cluster, "terms": own, "sd": [1.0] * len(own), "correlation": [0.0] * pairs}
            )
    return keys
