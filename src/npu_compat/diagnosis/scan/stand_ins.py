"""Which names the layer's stand-ins have. Their source is read, since importing them needs torch."""

from __future__ import annotations

import ast
import functools
import importlib.util
import os
from pathlib import Path

_FOLDER = Path(__file__).parents[2] / "standins"
_PACKAGE = "npu_compat.standins"


def _file_of(module: str) -> Path | None:
    path = _FOLDER.joinpath(*module.split("."))
    return next(filter(os.path.isfile, (path / "__init__.py", path.with_suffix(".py"))), None)


@functools.cache
def _names_in(module: str) -> frozenset[str]:
    file = _file_of(module)
    if file is None:
        return frozenset()
    names = set()
    waiting: list[ast.AST] = [ast.parse(file.read_bytes())]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            package = module if file.stem == "__init__" else module.rpartition(".")[0]
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names |= _names_in(origin.removeprefix(f"{_PACKAGE}."))
        else:
            waiting += ast.iter_child_nodes(node)
    return frozenset(names)


@functools.cache
def has(dotted: str) -> bool:
    """Whether a stand-in has this module or name. The attributes of a class or function are not checked."""
    module, *rest = dotted.split(".")
    for part in rest:
        if not _file_of(f"{module}.{part}"):
            return part == "*" or part.startswith("__") or part in _names_in(module)
        module += f".{part}"
    return True
