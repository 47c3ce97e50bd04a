"""Finds the project's code that a call names in a string: a computed import, or a script that it starts."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping

_HOLE = re.compile(r"\{\w*\}|%s")
_MOST_STEPS = 3


def words_in(node: ast.AST, values: Mapping[str, list[ast.expr]], steps: int = 0) -> Iterator[str]:
    """The strings in an expression and in the variables that it uses, in order."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, ast.Name) and steps < _MOST_STEPS:
        for value in values.get(node.id, ())[-_MOST_STEPS:]:
            yield from words_in(value, values, steps + 1)
    for child in ast.iter_child_nodes(node):
        yield from words_in(child, values, steps)


def template_of(node: ast.expr, values: Mapping[str, list[ast.expr]], steps: int = 0) -> tuple[str, list[ast.expr]]:
    """A computed string with "*" for each part that is not written out, and the expressions of those parts."""
    parts = []
    if isinstance(node, ast.Constant):
        return str(node.value), []
    if isinstance(node, ast.Name) and node.id in ("__name__", "__package__"):
        return "", []  # What follows starts with a dot, so it reads as a relative name.
    if isinstance(node, ast.Name) and len(values.get(node.id, ())) == 1 and steps < _MOST_STEPS:
        if isinstance(values[node.id][0], ast.JoinedStr | ast.BinOp):
            return template_of(values[node.id][0], values, steps + 1)
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and isinstance(node.left, ast.Constant):
        return _HOLE.sub("*", str(node.left.value)), [node.right]
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "format":
        return _HOLE.sub("*", template_of(node.func.value, values, steps)[0]), node.args
    elif isinstance(node, ast.BinOp):
        parts = [node.left, node.right]
    elif isinstance(node, ast.JoinedStr):
        parts = [each.value if isinstance(each, ast.FormattedValue) else each for each in node.values]
    if not parts:
        return "*", [node]
    templates = [template_of(part, values, steps) for part in parts]
    return "".join(text for text, _ in templates), [hole for _, holes in templates for hole in holes]
