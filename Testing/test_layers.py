"""Imports point only to lower layers, and code that runs inside Slicer needs only packages that Slicer bundles."""

import ast
import functools
import graphlib
import subprocess
import sys
from enum import IntEnum
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SOURCE_DIRECTORIES = [ROOT / "SpAEMSegment", ROOT / "SpAEMPrior"]


class Layer(IntEnum):
    METHODS, FILES, COMMANDS, LOGIC, PANEL = range(5)


# A layer may import the standard library, its own third-party packages and those of the layers below it.
LAYER_DEPENDENCIES = {
    Layer.METHODS: {"numpy", "scipy"},
    Layer.FILES: {"SimpleITK", "pydicom", "highdicom", "PIL"},
    Layer.COMMANDS: set(),
    Layer.LOGIC: {"slicer", "vtk", "vtkmodules"},
    Layer.PANEL: {"qt", "ctk", "SampleData"},
}
PACKAGE_DEPENDENCIES = {"pictures": {"PIL"}, "training": {"torch"}}
NETWORK_MODULES = {"socket", "ssl", "http", "urllib", "ftplib", "smtplib", "xmlrpc"}
# Inside spaem, a package imports only from the rows above its own. "" is spaem/__init__.py.
PACKAGE_ROWS = [
    ("version",),
    ("",),
    ("core",),
    ("measure", "editing"),
    ("preprocessing", "phantoms", "pictures"),
    ("em", "shape", "networks"),
    ("model",),
    ("outline", "tissue"),
    ("prior",),
    ("files", "validation"),
    ("pipeline",),
    ("batch", "experiments", "training"),
    ("cli",),
    ("__main__",),
]
ROW_INDICES = {package: index for index, packages in enumerate(PACKAGE_ROWS) for package in packages}
PACKAGE_LAYERS = dict.fromkeys(("files", "pipeline", "batch", "training"), Layer.FILES)
PACKAGE_LAYERS |= dict.fromkeys(("cli", "__main__"), Layer.COMMANDS)


def split_module_name(name):
    """Return the first two components of a dotted name. The second is "" if there is only one."""
    root, package, *_ = [*name.split("."), ""]
    return root, package


def find_imports(path):
    """Yield the dotted name of everything that the file imports, including inside functions."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@functools.cache
def read_import_graph():
    """Return, for each project module, the project modules and the top-level external packages that it imports."""
    paths = {
        ".".join(path.relative_to(directory).with_suffix("").parts).removesuffix(".__init__"): path
        for directory in SOURCE_DIRECTORIES
        for path in directory.rglob("*.py")
    }

    def resolve_module(name):
        parts = name.split(".")
        prefixes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
        return next((prefix for prefix in prefixes if prefix in paths), parts[0])

    return {name: frozenset(map(resolve_module, find_imports(path))) for name, path in paths.items()}


def assign_layers(graph):
    """In the Slicer modules, the logic layer is each `logic` module or package and everything that it imports."""
    layers = {}
    for name in graph:
        root, package = split_module_name(name)
        layers[name] = PACKAGE_LAYERS.get(package, Layer.METHODS) if root == "spaem" else Layer.PANEL
    pending = [name for name in graph if "Lib.logic" in name]
    while pending:
        layers[name := pending.pop()] = Layer.LOGIC
        pending += [imported for imported in graph[name] if layers.get(imported) == Layer.PANEL]
    return layers


def is_project_import_allowed(name, imported, layers):
    (root, package), (imported_root, imported_package) = map(split_module_name, (name, imported))
    if imported.startswith("spaem.training"):  # It needs PyTorch, which Slicer does not bundle.
        return name.startswith("spaem.training")
    if root == imported_root == "spaem":
        return package == imported_package or ROW_INDICES[imported_package] < ROW_INDICES[package]
    return imported_root in ("spaem", "SpAEMCommonLib", root, f"{root}Lib") and layers[imported] <= layers[name]


def find_violations(graph):
    layers = assign_layers(graph)
    for name, imports in graph.items():
        allowed = sys.stdlib_module_names - NETWORK_MODULES
        allowed = allowed.union(*(LAYER_DEPENDENCIES[layer] for layer in Layer if layer <= layers[name]))
        if name.startswith("spaem."):
            allowed |= PACKAGE_DEPENDENCIES.get(split_module_name(name)[1], set())
        for imported in imports:
            if not (is_project_import_allowed(name, imported, layers) if imported in graph else imported in allowed):
                yield f"{name} imports {imported}"


def test_import_graph_has_no_cycle():
    graphlib.TopologicalSorter({name: imports - {name} for name, imports in read_import_graph().items()}).prepare()


def test_imports_point_down_and_need_only_packages_that_slicer_bundles():
    graph = read_import_graph()
    assert set(assign_layers(graph).values()) == set(Layer)
    assert sorted(find_violations(graph)) == []


@pytest.mark.parametrize(
    ("name", "imported"),
    [
        ("spaem.tissue", "spaem.files"),
        ("spaem.prior", "SimpleITK"),
        ("spaem.outline", "spaem.prior"),
        ("spaem.outline", "PIL"),
        ("spaem.em", "spaem.shape"),
        ("spaem.files", "spaem.pipeline"),
        ("spaem.tissue", "torch"),
        ("spaem.cli", "spaem.training"),
        ("SpAEMPriorLib.logic", "SpAEMSegmentLib.logic"),
        ("SpAEMCommonLib", "SpAEMSegmentLib.logic"),
        ("spaem.batch", "spaem.cli"),
        ("spaem.files", "slicer"),
        ("spaem.pictures", "matplotlib"),
        ("spaem.cli", "urllib"),
        ("SpAEMCommonLib.nodes", "qt"),
    ],
)
def test_forbidden_import_is_detected(name, imported):
    graph = read_import_graph()
    assert f"{name} imports {imported}" in set(find_violations(graph | {name: graph[name] | {imported}}))


def test_starting_a_command_imports_no_slow_package():
    script = (
        "import sys, spaem.cli; assert 'numpy' not in sys.modules;"
        "import spaem.cli.segment, spaem.cli.tissue, spaem.cli.compare, spaem.batch;"
        "print(sorted({'SimpleITK', 'pydicom', 'scipy', 'PIL'} & set(sys.modules)))"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=SOURCE_DIRECTORIES[0], capture_output=True, text=True)
    assert process.stdout.strip() == "[]", process.stderr
