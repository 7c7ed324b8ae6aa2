"""Bad input gets one message that names the cause, and loses nothing."""

import contextlib
import errno

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastresid as fr
from fastresid.io import write
from fastresid.model.terms import parse_term, term_name

DATA = {"y": [1, 2, 3], "n": [5, 5, 5], "x": [0.1, 0.2, 0.3], "period": [1, 2, 2], "herd": ["a", "a", "b"]}
MODEL = {"family": "poisson", "outcome": "y", "fixed": {"1": 0, "x": 1}, "random": [{"cluster": "herd", "sd": 1}]}
THREE = {"cluster": "herd", "terms": ["1", "x", "n"], "sd": [1, 1, 1]}


@pytest.mark.parametrize(
    ("data", "model", "message"),
    [
        ({"y": [1, -2, 3]}, {}, "'y' has -2 in row 1"),
        ({"y": [1, 2, 2.5]}, {}, "'y' has 2.5 in row 2.*whole number"),
        ({"y": ["1", "many", "3"]}, {}, "'y' has 'many' in row 1.*numbers"),
        ({"y": [1, 7, 3]}, {"family": "binomial", "trials": "n"}, "'y' has 7 in row 1.*trials in 'n'"),
        ({}, {"family": "binomial"}, "'y' has 2 in row 1.*0 or 1"),
        ({"y": [0.5, 1, 0.2]}, {"family": "beta", "precision": 2}, "strictly between"),
        ({"herd": ["a", "n/a", "b"]}, {}, "'herd' has 'n/a' in row 1.*Empty the cell"),
        ({"herd": ["1", "2", "#DIV/0!"]}, {}, "'herd' has '#DIV/0!' in row 2"),
        ({"herd": ["1", "None", "2"]}, {}, "'herd' has 'None' in row 1"),
        ({"herd": ["12", "1\N{FULLWIDTH DIGIT TWO}", "3"]}, {}, "'herd' has .* in row 1.*mistyped label"),
        ({"x": [0, np.inf, 1]}, {}, "'x' has inf in row 1"),
        ({"x": [0, 1e308, 1]}, {"fixed": {"x": 10}}, "overflows in row 1"),
        ({}, {"weights": "x", "fixed": {"herd": 1}}, "'herd' has 'a' in row 0.*column\\[level\\]"),
        ({"x": [1, 1, -1]}, {"weights": "x"}, "'x' has -1 in row 2.*weight"),
        ({}, {"random": [{"cluster": "herd", "sd": -1}]}, "sd of 'herd' is -1"),
        ({"s": [-1] * 3}, {"random": [{"cluster": "herd", "sd": "s"}]}, "'s' is -1"),
        ({}, {"random": [THREE | {"correlation": [0.9, 0.9, -0.9]}]}, "no correlation matrix"),
        ({}, {"random": [THREE | {"sd": 1}]}, "has 1 values.*need 3"),
        ({}, {"random": [{"cluster": "herd", "sds": 1}]}, "Did you mean 'sd'"),
        ({}, {"random": [{"cluster": "herds", "sd": 1}]}, "Did you mean 'herd'"),
        ({}, {"random": [{"cluster": "herd", "sd": "s"}]}, "No column 's'.*--estimates"),
        ({}, {"family": "poison"}, "Did you mean 'poisson'"),
        ({}, {"ofset": "x"}, "Did you mean 'offset'"),
        ({}, {"order": "periods"}, "Did you mean 'period'"),
        ({}, {"family": "gamma", "shape": 1}, "must name its link"),
        ({}, {"family": "nbinom2", "alpha": 1}, "Its parameter is theta"),
        ({}, {"fixed": "x", "offset": "x"}, "count twice"),
        ({}, {"fixed": {"1": 0, "(Intercept)": 1}}, "same term twice"),
        ({}, {"fixed": {"period2": 1}}, "write 'period\\[2\\]'"),
        ({}, {"fixed": {"herd[bb]": 1, "herd[a]": 1}}, "'bb' occurs nowhere.*Did you mean 'b'"),
        ({"period": [1, 2, 3]}, {"fixed": {"period[2]": 1}}, "levels '1', '3' with no coefficient"),
        ({"y": [1, 2]}, {}, "equally long"),
        ({name: [] for name in DATA}, {}, "no records"),
    ],
)
def test_refused(data, model, message):
    with pytest.raises(fr.FastresidError, match=message):
        fr.residuals(DATA | data, MODEL | model, "typical")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "population"}, "'typical'.*'marginal'"),
        ({"target": "marginal", "kind": "deviance"}, "no marginal deviance"),
        ({"target": "typical", "kind": "pearsons"}, "Did you mean 'pearson'"),
        ({"target": "typical", "device": "tpu"}, "Unknown device"),
        ({"target": "typical", "threads": 0}, "threads is 0"),
        ({"target": "typical", "keep": "row"}, "name of a result"),
    ],
)
def test_refused_options(options, message):
    with pytest.raises(fr.FastresidError, match=message):
        fr.residuals(DATA | {"row": [1, 2, 3]}, MODEL, **options)


@settings(max_examples=500)
@given(st.text("1x:[] (Intercept)\n\\", max_size=30) | st.text(max_size=10))
def test_any_term_parses_or_is_refused(text):
    with contextlib.suppress(fr.FastresidError):
        if (term := parse_term(text)) and not any("]" in (part.level or "") for part in term):
            assert parse_term(term_name(term)) == term


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["x", "1", "", "log", "herd:x"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["1", "x", "sd", "cluster", "terms"]), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=400)
@given(st.sampled_from([*MODEL, "link", "trials", "theta", "n_fixed", "zero_inflation", "self"]), VALUES)
def test_any_model_loads_or_is_refused(key, value):
    with contextlib.suppress(fr.FastresidError):
        model = fr.GLMM(**MODEL | {key: value})
        assert fr.GLMM(**model.to_dict()) == model


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=["full disk", "interrupt"])
@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".arrow"])
def test_a_failed_write_leaves_the_old_file(tmp_path, fault, suffix):
    def tables():
        yield pa.table({"a": [1]})
        raise fault

    out = tmp_path / f"out{suffix}"
    out.write_text("old")
    with pytest.raises((fr.FastresidError, KeyboardInterrupt)):
        write.write_tables(out, tables())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "labels", [["None", "Low", "High"], ["\N{FULLWIDTH DIGIT ONE}", "\N{FULLWIDTH DIGIT TWO}", "é"]]
)
def test_odd_labels_among_names_are_clusters(labels):
    assert fr.summarize(DATA | {"herd": labels}, MODEL, "conditional")["n_clusters"].to_pylist() == [3]
