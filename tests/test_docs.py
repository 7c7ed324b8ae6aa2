"""Runs the examples of the README and the manual, each page from a fresh copy of the repository's data."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fastresid.cli import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh|r)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# What the examples in R leave to the reader.
R_SETUP = """replicates <- 1:3
set.seed(1)
simulate_data <- function(r) data.frame(g = 1:20, x = rnorm(100), y = rpois(100, exp(rnorm(20))))
"""


def shell(script):
    """A plain command runs in this process, which spares its start-up."""
    lines = [line for line in script.replace("\\\n", " ").splitlines() if line.strip()]
    if all(re.match(r"fastresid [^>|$&]*$", line) for line in lines):
        for line in lines:
            assert run(shlex.split(line, comments=True)[1:]) == 0, line
    else:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        slurm = {"SLURM_ARRAY_TASK_ID": "1", "SLURM_ARRAY_TASK_COUNT": "4", "SLURM_CPUS_PER_TASK": "2"}
        subprocess.run(["bash", "-ec", script], check=True, env=os.environ | slurm | {"PATH": path})


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    for folder in ("data", "docs", "fastresid/examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    names, has_r, r_code = {"__name__": "__main__"}, shutil.which("Rscript"), R_SETUP
    with contextlib.chdir(tmp_path):
        blocks = BLOCK.findall(page.read_text())
        for language, code in blocks:
            if language == "python":
                exec(code, names)
            elif language == "r" and has_r:
                subprocess.run(["Rscript", "-e", r_code + code], check=True)
                r_code += "".join(re.findall(r"^source\(.*\n", code, re.MULTILINE))
            elif language == "sh" and (has_r or "r" not in dict(blocks)):
                shell(code)


def test_the_architecture_page_shows_a_family_as_it_is():
    family = ROOT / "fastresid/kernels/families/continuous/gaussian.py"
    assert family.read_text() in (ROOT / "docs/architecture.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [link for link in links if not (page.parent / link).exists()] == []
