"""Imports point only down the layers of docs/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fastresid"
LAYERS = [
    {"errors", "memory", "threads", "kernels"},
    {"io", "model"},
    {"engine"},
    {"diagnostics", "checks", "nlme", "studies"},
    {"plots", "cli", "__main__", "__init__"},
]
HEIGHT = {name: k for k, names in enumerate(LAYERS) for name in names}


def imported(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [f"{node.module}.{alias.name}" for alias in node.names] if isinstance(node, ast.ImportFrom) else []


def test_imports_point_down():
    faults = []
    for path in PACKAGE.rglob("*.py"):
        own, tree = path.relative_to(PACKAGE).parts[0].removesuffix(".py"), ast.parse(path.read_text())
        for node in ast.walk(tree):
            for name in imported(node):
                library, part = [*name.split("."), ""][:2]
                if library == "fastresid":
                    # A result's .plot and .report load the drawing code when they are called.
                    lazy = part == "plots" and own == "diagnostics" and node not in tree.body
                    allowed = HEIGHT.get(part, 0) <= HEIGHT[own] or lazy
                    allowed &= own != "kernels" or part == "kernels"
                elif library in ("typer", "rich", "matplotlib", "jinja2"):
                    allowed = own in ("cli", "plots") or node not in tree.body
                elif own == "kernels":
                    allowed = library in ("jax", "numpy", "math", "copy", "functools", "typing", "collections")
                else:
                    allowed = library != "jax" or own in ("engine", "diagnostics")
                faults += [] if allowed else [f"{path.name}: {name}"]
    assert not faults


@pytest.mark.parametrize(
    "code",
    ["from fastresid.cli import run; run(['--help']); run(['study', '--help'])", "import fastresid; fastresid.compare"],
)
def test_help_and_compare_do_not_import_jax(code):
    check = "; import sys; assert not {'jax', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code + check], check=True, capture_output=True)
