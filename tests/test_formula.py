"""Formulas give the columns that R's model.matrix and lme4 would."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import fastresid as fr
from fastresid.io.sources import open_source
from fastresid.model.formula import model_keys

DATA = pd.DataFrame(
    {
        "y": [1, 2, 0, 3, None],
        "n": 5,
        "x": [0.5, 1, 2, 3, 4],
        "dose mg": 2.0,
        "k": [10, 9, 9, 10, 1],
        "a": ["p", "Q", "r", "p", "only with a missing outcome"],
        "b": pd.Categorical(["low", "high", "low", "high", "low"], ["none", "low", "high"]),
        "sick": [True, False, True, True, False],
        "code": ["01", "02", "03", "01", "01"],
        "slip": ["1", "2", "10", "?", "1"],
        "g": 1,
        "h": 1,
    }
)


def keys(formula):
    return model_keys(formula, open_source(DATA), [])


@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("y ~ x * b", "1, x, b[high], x:b[high]"),
        ("y ~ a:x + (1 | g)", "1, a[p]:x, a[Q]:x, a[r]:x"),
        ("y ~ 0 + a + b", "a[p], a[Q], a[r], b[high]"),
        ("y ~ (1 | g) + x - 1", "x"),
        ("y ~ 0 + x + (1 | g)", "x"),
        ("y~(1|g)", "1"),
        ("y ~ b / a", "1, b[high], b[low]:a[Q], b[high]:a[Q], b[low]:a[r], b[high]:a[r]"),
        ("y ~ factor(k) + sick + k:x", "1, k[10], sick[TRUE], k:x"),
        ("y ~ b:sick", "1, b[low]:sick[FALSE], b[high]:sick[FALSE], b[low]:sick[TRUE]"),
        ("y ~ code", "1, code[02], code[03]"),
        ("y ~ (x + sick)^2", "1, x, sick[TRUE], x:sick[TRUE]"),
        ("y ~ I(x^2) + log(`dose mg`) + offset(log(n))", "1, x:x, log(dose mg)"),
    ],
)
def test_fixed_terms(formula, terms):
    assert ", ".join(keys(formula)["fixed"]) == terms


@pytest.mark.parametrize(
    ("formula", "effects"),
    [
        ("y ~ (x | g)", [("g", ["1", "x"])]),
        ("y ~ (1 + x || g)", [("g", ["1"]), ("g", ["x"])]),
        ("y ~ (0 + b | g) + (1 | h)", [("g", ["b[low]", "b[high]"]), ("h", ["1"])]),
        ("y ~ (1 | g / h)", [("g", ["1"]), ("g:h", ["1"])]),
        ("y ~ (x - 1 | g:h)", [("g:h", ["x"])]),
    ],
)
def test_random_effects(formula, effects):
    assert [(own["cluster"], own["terms"]) for own in keys(formula)["random"]] == effects


def test_the_order_of_rows_does_not_choose_the_reference_level():
    frame = pl.DataFrame({"y": [1, 2], "a": pl.Series(["second", "first"], dtype=pl.Categorical)})
    assert list(model_keys("y ~ a", open_source(frame), [])["fixed"]) == ["1", "a[second]"]


def test_a_computed_offset():
    assert keys("cbind(y, n - y) ~ 1")["trials"] == "n"
    model = fr.GLMM("poisson", "y", {"1": 0.0, "sqrt(n)": 1.0}, offset=keys("y ~ offset(log(x))")["offset"])
    assert fr.residuals(DATA[:4], model, "typical")["typical_mean"].to_numpy() == pytest.approx(
        DATA["x"][:4] * np.exp(5**0.5)
    )
    with pytest.raises(fr.FastresidError, match=r"'x' has 0 in row 0 .* log\(x\) must be finite"):
        fr.residuals(DATA.assign(x=0), model, "typical")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + 1 | g", "brackets of its own"),
        ("y ~ x * (1 | g)", "brackets of its own"),
        ("y ~ (1 | g):x", "only be added"),
        ("y ~ x + (1 | g", "Cannot read"),
        ("y ~ x y", "Cannot read"),
        ("y ~ .", "Cannot read"),
        ("~ x", "one outcome"),
        ("log(y) ~ x", "must be a column"),
        ("cbind(y, n) ~ x", "must be a column"),
        ("y ~ poly(x, 2)", "cannot compute poly"),
        ("y ~ print('run')", "cannot compute"),
        ("y ~ offset(log(x) + log(n))", "cannot compute"),
        ("y ~ offset(-x)", "cannot compute"),
        ("y ~ (x - 1) + k", "within brackets"),
        ("y ~ (0 + x) + k", "within brackets"),
        ("y ~ x %in% a", "%in%"),
        ("y ~ (1 | 1)", "a column after the bar"),
        ("y ~ x + y", "both sides"),
        ("y ~ slip", "'\\?' among numbers"),
        ("y ~ xx", "Did you mean 'x'"),
        ("y ~ factor(g)", "one level"),
        ("y ~ I(a^2)", "must hold numbers"),
        ("y ~ " + "*".join("abcdefghijklmnopqrstuvw"), "too long"),
    ],
)
def test_refused(formula, message):
    with pytest.raises(fr.FastresidError, match=message):
        keys(formula)
