"""Reading a CSV file against Arrow's bare parser, and exporting a fit from R against fitting it."""

import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

from fastresid.io.sources import open_source
from fastresid.io.values.columns import Role
from fastresid.model.exporter import script


@pytest.mark.parametrize("labels", ["numbers", "text"])
def test_read_csv(labels, race, size, note, tmp_path):
    n, rng, path = size(10_000_000), np.random.default_rng(1), tmp_path / "records.csv"
    cluster = pa.array(np.arange(n) // 20)
    if labels == "text":
        cluster = pa.array([f"id{k}" for k in range(n // 20 + 1)]).take(cluster)
    columns = {"cluster": cluster, "y": rng.poisson(2, n), "eta": rng.normal(size=n), "x": rng.normal(size=n).round(3)}
    csv.write_csv(pa.table(columns), path)
    del columns, cluster
    roles = {"cluster": Role.LABEL, "y": Role.NUMBER, "eta": Role.NUMBER, "x": Role.NUMBER}

    def ours():
        return open_source(path).read(roles)

    bare = csv.read_csv(path)
    assert ours().cast(bare.schema).equals(bare)
    del bare
    times = race(ours, pyarrow=lambda: csv.read_csv(path))
    note({"rows": n, "time over pyarrow's (at most 1.3)": times["fastresid"] / times["pyarrow"]})
    path.unlink()


FITS = {
    "lmer": "lme4::lmer(normal ~ x + (x | g), d)",
    "glmer": "lme4::glmer(count ~ x + (1 | g), d, poisson)",
    "glmmTMB": "glmmTMB::glmmTMB(normal ~ x + (1 | g), d, dispformula = ~x)",
}
SCRIPT = """
arguments <- commandArgs(TRUE)
source(arguments[1])
n <- as.integer(arguments[2])
set.seed(1)
d <- data.frame(g = gl(n / 20, 20), x = rnorm(n))
eta <- with(d, 0.5 * x + rnorm(n / 20)[g] + rnorm(n / 20, 0, 0.3)[g] * x)
d <- transform(d, normal = eta + rnorm(n), count = rpois(n, exp(eta)))
call <- str2lang(arguments[3])
invisible(loadNamespace(as.character(call[[1]][[2]])))
seconds <- function(x) system.time(x)[["elapsed"]]
fitting <- seconds(fit <- eval(call))
cat(fitting, seconds(fastresid_export(fit, "default")), seconds(fastresid_export(fit, "csv", format = "csv")))
"""


@pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")
@pytest.mark.parametrize("fitter", FITS)
def test_export(fitter, size, note, tmp_path):
    n, exporter = size(100_000) // 20 * 20, tmp_path / "fastresid.R"
    exporter.write_text(script())
    (tmp_path / "time.R").write_text(SCRIPT)
    command = ["Rscript", "time.R", str(exporter), str(n), FITS[fitter]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    fitting, default, text = map(float, done.stdout.split())
    (records,) = (tmp_path / "default").glob("records.*")
    assert len(open_source(records).read({"fixed": Role.NUMBER})) == n
    note({"rows": n, "fit seconds": fitting, f"export seconds ({records.suffix[1:]})": default, "as CSV": text})
    note({"export over fit (under 1)": max(default, text) / fitting})
