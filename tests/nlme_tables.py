"""Small tables for the tests of compare, npde and vpc."""

from pathlib import Path

import numpy as np
import pytest

import fastresid as fr

ROOT = Path(__file__).parents[1]
COMMON_KA, VARYING_KA = (ROOT / f"fastresid/examples/theoph/{name}_ka.csv" for name in ("common", "varying"))
SIMULATED = ROOT / "data/theoph/simulated.csv.gz"


def nonmem(path, *tables, separator=" ", title=True, labels=True, digits=5):
    """Writes dicts of columns as NONMEM would, one table each."""
    lines = []
    for table in tables:
        lines += ["TABLE NO.  1"] * title + [" " + separator.join(f"{name:11}" for name in table).rstrip()] * labels
        rows = zip(*table.values(), strict=True)
        lines += [" " + separator.join(f"{value: .{digits - 1}E}" for value in row) for row in rows]
    path.write_text("\n".join(lines) + "\n")
    return path


def fit(observed, predicted, **columns):
    """One subject, with a record each hour, unless the columns say otherwise."""
    n = len(observed)
    return {"ID": [1] * n, "TIME": list(range(1, n + 1)), "DV": observed, "PRED": predicted} | columns


def rows_of(table, index):
    return {name: np.asarray(values)[index] for name, values in table.items()}


def replicates(observed, values, **columns):
    """A simulation table, from a row of values for each replicate."""
    values = np.asarray(values, float)
    table = {name: np.tile(observed[name], len(values)) for name in ("ID", "TIME") if name in observed}
    return table | {"REP": np.repeat(np.arange(len(values)), values.shape[1]), "DV": values.ravel()} | columns


def refused(words):
    return pytest.raises(fr.FastresidError, match=words)
