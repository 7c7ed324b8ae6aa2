"""The one parser of numbers."""

import datetime

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fastresid.errors import FastresidError
from fastresid.io.sources import open_source
from fastresid.io.values.numbers import as_numbers, fortran_numbers
from fastresid.predictions.reading.values import require_numbers

SPELLINGS = {"1": 1, " -2.5 ": -2.5, "+.5": 0.5, "3.": 3, "1E-3": 1e-3, "-Inf": -np.inf, "NaN": np.nan, None: np.nan}
SOURCE = open_source({"x": [0]}, "the table")


def test_every_reader_takes_the_same_spellings():
    text, expected = pa.chunked_array([list(SPELLINGS)]), list(SPELLINGS.values())
    assert_array_equal(as_numbers(text)[0], expected)
    assert_array_equal(fortran_numbers(text)[0].to_numpy(), expected)
    assert_array_equal(require_numbers("x", text, SOURCE), expected)


@pytest.mark.parametrize("word", ["<LOQ", "1,5", "1e", "0x10", "1 2"])
def test_every_reader_finds_the_cell_that_is_no_number(word):
    text = pa.chunked_array([["1", None], [word]])
    assert as_numbers(text)[1].tolist() == fortran_numbers(text)[1].tolist() == [False, False, True]
    with pytest.raises(FastresidError, match=f"holds '{word}' in row 12 "):
        require_numbers("x", text, SOURCE, start=10)


def test_fortran_exponents():
    assert fortran_numbers(pa.chunked_array([["1.5D+02", "1.0-100", "."]]))[0].to_pylist() == [150, 1e-100, None]


def test_truths_are_numbers_and_dates_are_not():
    assert require_numbers("x", pa.array(["TRUE", "false", "2"]), SOURCE).tolist() == [1, 0, 2]
    with pytest.raises(FastresidError, match="holds date32"):
        require_numbers("x", pa.array([datetime.date(2020, 1, 1)]), SOURCE)
