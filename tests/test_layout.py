"""The rules of docs/architecture.md that a reader of one file cannot see."""

import ast
import functools
import graphlib
import importlib.util
import re

import pytest

from npu_compat import catalog
from support import REPOSITORY

pytestmark = pytest.mark.torch_free

PACKAGE = REPOSITORY / "src" / "npu_compat"
# Each may import only those after it. The emulator stands apart.
ORDER = [
    *("__main__", "cli", "install", "selftest", "__init__", "_layer", "catalog", "diagnosis", "integrations"),
    *("standins", "fusion", "patches", "attention", "kernels", "video", "checkpoint", "processes", "ascend"),
    *("torch_internals", "emulator", "core"),
]
FILES = sorted(PACKAGE.rglob("*.py"))


def area_of(file):
    return "__main__" if file.name == "__main__.py" else file.relative_to(PACKAGE).parts[0].removesuffix(".py")


@functools.cache
def dotted_names(file):
    return list(_dotted_names(file))


def _dotted_names(file):
    """What the file imports, and each chain of attributes in it."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def areas_used_by(file):
    parts = [name.split(".") for name in dotted_names(file)]
    return {name[1] if name[1:] and name[1] in ORDER else "__init__" for name in parts if name[0] == "npu_compat"}


@pytest.mark.parametrize("area", ORDER)
def test_imports_point_one_way(area):
    allowed = set(ORDER[ORDER.index(area) :]) - (set() if area in ("cli", "emulator") else {"emulator"})
    allowed |= {"ascend"} if area == "emulator" else set()  # The emulator enforces the table of the card's rules.
    files = [file for file in FILES if area_of(file) == area]
    assert files
    assert {file.name: wrong for file in files if (wrong := areas_used_by(file) - allowed)} == {}


def module_of(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def test_no_files_import_each_other_in_a_circle():
    """An import inside a function counts too, since that is how a circle is usually hidden."""
    modules = {module_of(file): file for file in FILES}

    def home_of(name):
        while name and name not in modules:
            name = name.rpartition(".")[0]
        return name

    graph = {module: set(map(home_of, dotted_names(file))) - {"", module} for module, file in modules.items()}
    graphlib.TopologicalSorter(graph).prepare()


def test_every_area_has_a_place_in_that_order():
    assert set(map(area_of, FILES)) == set(ORDER)


def test_private_torch_names_are_gathered():
    # An operator's name is part of its schema, which torch keeps stable even if it starts with an underscore.
    private = re.compile(r"torch(_npu)?(?!\.ops\.aten\.)(\.\w+)*\._[A-Za-z]")
    users = {file.relative_to(PACKAGE) for file in FILES if any(map(private.match, dotted_names(file)))}
    elsewhere = {str(file) for file in users if file.parts[0] not in ("patches", "fusion", "torch_internals")}
    assert elsewhere == {"emulator/guest/internals.py"}


@pytest.mark.parametrize("patch", catalog.PATCHES, ids=lambda patch: patch.name)
def test_the_catalog_names_a_function_that_exists_below_it(patch):
    module, _, function = patch.function.partition(":")
    path = PACKAGE.joinpath(*module.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    assert function in {node.name for node in ast.parse(file.read_text()).body if isinstance(node, ast.FunctionDef)}
    # The run report is the one patch that reads the whole table.
    below = set(ORDER[ORDER.index("catalog") + 1 :]) - {"emulator"}
    assert area_of(file) in ({"_layer"} if patch.name == "run-report" else below)
