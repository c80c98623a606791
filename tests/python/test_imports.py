"""The package's modules form layers: none imports itself, however indirectly or late."""

import ast
import graphlib
import itertools
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "python" / "ferrule"


def modules_in(package):
    """The syntax trees of each module: its source, its stub, or both."""
    modules = {}
    for path in [*package.rglob("*.py"), *package.rglob("*.pyi")]:
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        modules.setdefault(name, []).append(ast.parse(path.read_text()))
    return modules


def with_parents(name):
    return set(itertools.accumulate(name.split("."), lambda parent, child: f"{parent}.{child}"))


def named_modules(tree, modules):
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def import_graph(package):
    modules = modules_in(package)
    graph = {name: set() for name in modules}
    for name, trees in modules.items():
        for tree in trees:
            for imported in named_modules(tree, modules):
                # An import also runs the packages around its target, unless the importer lies in them itself.
                graph[name] |= ({imported} | (with_parents(imported) - with_parents(name))) & modules.keys()
    return graph


def test_the_package_has_no_import_cycle():
    order = list(graphlib.TopologicalSorter(import_graph(PACKAGE)).static_order())
    assert order.index("ferrule._torch.export") < order.index("ferrule._compiler") < order.index("ferrule")


def test_a_cycle_through_a_function_and_a_folder_is_found(tmp_path):
    package = tmp_path / "package"
    (package / "folder").mkdir(parents=True)
    (package / "first.py").write_text("def late():\n    from package.folder.second import name\n")
    (package / "folder/__init__.py").write_text("from package import first\n")
    (package / "folder/second.py").write_text("name = 1\n")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(package)).prepare()
