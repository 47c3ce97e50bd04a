"""Whether Python code copes with a package that is absent."""

from __future__ import annotations

import ast
import re

_CATCHES_IMPORT = re.compile(r"\b(ImportError|ModuleNotFoundError|Exception|BaseException)\b")
_ASKS_FOR_A_PACKAGE = re.compile(
    r"avail|installed|find_spec|import|(\b|_)(has|have)_|_found\b|TYPE_CHECKING|CUDA_HOME", re.IGNORECASE
)
# The layer answers yes to these, so they guard nothing.
_TRUE_UNDER_THE_LAYER = re.compile(r"(?<![a-z])(cuda(?!_home)|gpu|flash_attn(?!_3|_interface))", re.IGNORECASE)


def _ends_the_program(statement: ast.stmt) -> bool:
    is_exit = isinstance(statement, ast.Expr) and re.match(r"(sys\.)?exit\(", ast.unparse(statement))
    return isinstance(statement, ast.Raise) or bool(is_exit)


def survives_a_failed_import(handlers: list[ast.ExceptHandler]) -> bool:
    for handler in handlers:
        if handler.type is None or _CATCHES_IMPORT.search(ast.unparse(handler.type)):
            return not any(map(_ends_the_program, handler.body))
    return False


def suppresses_a_failed_import(context: ast.expr) -> bool:
    text = ast.unparse(context)
    return "suppress(" in text and bool(_CATCHES_IMPORT.search(text))


def implies_presence(test: ast.expr, outcome: bool) -> bool:
    """Whether `test` comes out as `outcome` only where some optional package is installed."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return implies_presence(test.operand, not outcome)
    if isinstance(test, ast.BoolOp):
        every_part_agrees = isinstance(test.op, ast.And) == outcome
        return (any if every_part_agrees else all)(implies_presence(part, outcome) for part in test.values)
    if isinstance(test, ast.Compare) and isinstance(compared := test.comparators[0], ast.Constant):
        is_negated = isinstance(test.ops[0], ast.Is | ast.Eq) != bool(compared.value)
        return implies_presence(test.left, outcome != is_negated)
    text = ast.unparse(test)
    return outcome and bool(_ASKS_FOR_A_PACKAGE.search(text)) and not _TRUE_UNDER_THE_LAYER.search(text)
