"""Runs the R scripts of this folder, and reads what they export."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit

import fastresid as fr
from fastresid.model.exporter import script

SCRIPTS = Path(__file__).parent


def cases(name):
    """The names in a script's list of fits."""
    (fits,) = re.findall(r"^fits <- alist\($(.*?)^\)", (SCRIPTS / name).read_text(), re.MULTILINE | re.DOTALL)
    return re.findall(r"^  (\w+) = ", fits, re.MULTILINE)


def run_r(name, folder):
    """Runs a script in an empty folder, with lme4, glmmTMB, the exporter and data.R loaded."""
    if not shutil.which("Rscript"):
        pytest.skip("R is not installed")
    (folder / "fastresid.R").write_text(script())
    code = "library(lme4); library(glmmTMB); for (path in commandArgs(TRUE)) source(path)"
    command = ["Rscript", "-e", code, "fastresid.R", SCRIPTS / "data.R", SCRIPTS / name]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if lacking := re.search(r"there is no package called .(lme4|glmmTMB|nlme|mgcv|MASS)", done.stderr):
        pytest.skip(f"{lacking[1]} is not installed")
    assert done.returncode == 0, done.stderr
    return folder


def exported(folder, case=""):
    if not (folder / case).exists():
        pytest.skip("this version of the package cannot fit the case")
    (records,) = (folder / case).glob("records.*")
    return records, fr.load_model(folder / case / "model.toml")


def read(path):
    return pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)


def parameters(folder):
    (path,) = folder.glob("parameters.*")
    return read(path).astype({"parameter": str}).set_index("parameter")


def _modes(records, model, cluster):
    blocks = [block for block in model.random if block.cluster == cluster]
    terms = [term for block in blocks for term in block.terms]
    # The shift in the predictor, which needs no further kernel.
    shifts = model.distribution.core.quadratic and (model.link == "log" or not model.zero_inflation)
    if len(model.random) == 1 and terms == ["1"] and shifts:
        means = fr.residuals(records, model, ["conditional", "typical"]).to_pandas().groupby(cluster).first()
        link = {"identity": np.positive, "log": np.log, "logit": logit}[model.link]
        return (link(means.conditional_mean) - link(means.typical_mean)).to_frame()
    clusters = fr.summarize(records, model, "conditional", per_cluster=True).to_pandas(integer_object_nulls=True)
    own = clusters[clusters.grouping == cluster].set_index(cluster)
    return own[[f"mode_{'intercept' if term == '1' else term}" for term in terms]]


def assert_modes_match(folder, atol):
    """Against the package's own, which the script saved in modes-<cluster>.csv."""
    records, model = exported(folder)
    for cluster in {block.cluster for block in model.random}:
        want, got = pd.read_csv(folder / f"modes-{cluster}.csv", index_col=0), _modes(records, model, cluster)
        assert_allclose(got.set_axis(got.index.astype(str)).loc[want.index.astype(str)], want, atol=atol)
