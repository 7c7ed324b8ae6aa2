"""The shape of the package, as docs/architecture.md gives it. Every import counts, wherever in a file it stands."""

import ast
import collections
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fastresid"
MOST_MODULES = 15  # in one folder, besides its __init__.py
# For each folder that has layers, its modules and folders from top to bottom.
LAYERS = {
    (): [
        {"__main__", "cli"},
        {"__init__", "plotting"},
        {"studies"},
        {"glmm"},
        {"predictions"},
        {"report"},
        {"engine"},
        {"model"},
        {"io"},
        {"kernels"},
        {"errors", "memory", "resources", "settings", "threads", "version"},
    ],
    ("engine",): [{"stream", "targets"}, {"heldout", "likelihood"}, {"execution"}, {"binding"}, {"device"}],
}
# The only parts of the package that may import each of these libraries.
USERS = {"typer": {"cli"}, "rich": {"cli"}, "jax": {"kernels", "engine", "glmm"}, "jaxlib": {"engine"}}
# A module is its path within the package, as ("io", "values", "numbers") or ("io", "__init__").
MODULES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in sorted(PACKAGE.rglob("*.py"))}


def imported_names(module):
    """Each name that a module imports, in full and split at its dots."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{dotted(module)} has a relative import"
            yield from ((*node.module.split("."), alias.name) for alias in node.names)


def home_of(name):
    """The module that is, or else defines, a name within the package."""
    return next(module for own in (name, name[:-1]) for module in (own, (*own, "__init__")) if module in MODULES)


def dotted(module):
    return ".".join(module)


NAMES = [(module, name) for module in MODULES for name in imported_names(module)]
IMPORTS = sorted({(module, home_of(name[1:])) for module, name in NAMES if name[0] == "fastresid"})
LIBRARIES = sorted({(module, name[0]) for module, name in NAMES if name[0] != "fastresid"})


def circle_in(edges):
    graph = collections.defaultdict(set)
    for importer, imported in edges:
        graph[dotted(imported)].add(dotted(importer))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(error.args[1])
    return None


def siblings(a, b):
    """Two different modules' paths, cut after the first name in which they differ."""
    depth = next(k for k, (ours, theirs) in enumerate(zip(a, b, strict=False), 1) if ours != theirs)
    return a[:depth], b[:depth]


@pytest.mark.parametrize("folder", LAYERS, ids=lambda folder: dotted(("fastresid", *folder)))
def test_imports_point_down(folder):
    depth = {name: k for k, names in enumerate(LAYERS[folder]) for name in names}
    child = {module: module[len(folder)] for module in MODULES if module[: len(folder)] == folder}
    assert set(child.values()) - {"__init__"} == set(depth) - {"__init__"}, "LAYERS must place each of them"
    inside = [(a, b) for a, b in IMPORTS if a in child and b in child]
    assert not [(dotted(a), dotted(b)) for a, b in inside if depth.get(child[b], 0) < depth.get(child[a], 0)]


def test_values_import_nothing_else_of_io():
    assert not [(a, b) for a, b in IMPORTS if a[:2] == ("io", "values") and b[0] == "io" and b[1] != "values"]


def test_no_circle_among_modules():
    assert circle_in(IMPORTS) is None


def test_no_circle_among_sibling_folders():
    assert circle_in(siblings(a, b) for a, b in IMPORTS if a != b) is None


def test_folders_are_small():
    sizes = collections.Counter(module[:-1] for module in MODULES if module[-1] != "__init__")
    assert not {dotted(folder): size for folder, size in sizes.items() if size > MOST_MODULES}


def test_kernels_import_only_jax_numpy_and_the_standard_library():
    allowed = {"jax", "numpy", *sys.stdlib_module_names}
    assert not [(module, library) for module, library in LIBRARIES if module[0] == "kernels" and library not in allowed]
    assert not [(a, b) for a, b in IMPORTS if a[0] == "kernels" and b[0] != "kernels"]


def test_libraries_stay_in_their_layers():
    assert not [(module, name) for module, name in LIBRARIES if name in USERS and module[0] not in USERS[name]]


@pytest.mark.parametrize(
    "code",
    [
        "from fastresid.cli import run; run(['--help']); run(['study', '--help'])",
        "import fastresid; fastresid.compare; fastresid.vpc; fastresid.plot",
        "import fastresid.report.page, fastresid.report.panels, fastresid.predictions.figures.npde",
    ],
)
def test_heavy_libraries_load_only_when_they_are_used(code):
    check = "; import sys; assert not {'jax', 'matplotlib', 'jinja2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code + check], check=True, capture_output=True)
