"""The names that load lazily are the ones that type checkers see."""

import ast
from pathlib import Path

import pytest

import fastresid

ROOT = Path(fastresid.__file__)


def test_lazy_and_typed_names_agree():
    (branch,) = (node for node in ast.parse(ROOT.read_text()).body if isinstance(node, ast.If))
    # Only `import name as name` exports a name to a type checker.
    typed = {alias.asname: (node.module, alias.name) for node in branch.body for alias in node.names}
    assert typed == {name: (f"fastresid.{home}", name) for name, home in fastresid._HOMES.items()}
    assert sorted(typed) == fastresid.__all__ == dir(fastresid)


def test_the_package_is_marked_as_typed():
    assert ROOT.with_name("py.typed").is_file()


def test_a_misspelt_name_is_refused():
    with pytest.raises(AttributeError, match="no attribute 'compar'"):
        _ = fastresid.compar
