"""Whether Python code copes with a package that is absent."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from npu_compat.standins.table import STAND_INS

_CATCH_ALL = frozenset({"Exception", "BaseException"})
_ASKS_FOR_A_PACKAGE = re.compile(
    r"avail|installed|find_spec|import|(\b|_)(has|have)_|_found\b|TYPE_CHECKING|CUDA_HOME", re.IGNORECASE
)
# The layer answers yes to these, so they guard nothing.
_TRUE_UNDER_THE_LAYER = re.compile(
    rf"(?<![a-z])(cuda(?!_home)|gpu|({'|'.join(STAND_INS)})(?!_3|_interface))", re.IGNORECASE
)


class Guard(NamedTuple):
    """What protects a piece of code."""

    checked: bool = False  # An availability test has passed.
    caught: frozenset[str] = frozenset()  # The exceptions after which the program goes on.
    raises: str = "ImportError"  # The exception that a failed import turns into.

    def handles(self, error: str) -> bool:
        return self.checked or error in self.caught or bool(self.caught & _CATCH_ALL)

    def checking(self, test: ast.expr, outcome: bool) -> Guard:
        """The guard of the branch that runs when `test` comes out as `outcome`."""
        return self if self.checked else self._replace(checked=implies_presence(test, outcome))

    def handling(self, handlers: list[ast.ExceptHandler]) -> Guard:
        """The guard of a try block with these handlers."""
        caught = self.caught
        for handler in handlers:
            names = _exceptions_in(handler.type) if handler.type else _CATCH_ALL
            ending = next(filter(None, map(_exception_from, handler.body)), None)
            if ending is None:
                caught |= names
            elif Guard(caught=names).handles("ImportError") and not Guard(caught=caught).handles("ImportError"):
                return self._replace(caught=caught, raises=ending)
        return self._replace(caught=caught)

    def within(self, context: ast.expr) -> Guard:
        """The guard of a with block."""
        if isinstance(context, ast.Call) and ast.unparse(context.func).endswith("suppress"):
            return self._replace(caught=self.caught | _exceptions_in(context))
        return self


def _exceptions_in(node: ast.expr) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", ast.unparse(node).replace("ModuleNotFoundError", "ImportError")))


def _exception_from(statement: ast.stmt) -> str | None:
    """The name of the exception with which this statement leaves a handler, if it does."""
    if isinstance(statement, ast.Raise):
        if isinstance(statement.exc, ast.Call):
            return ast.unparse(statement.exc.func).replace("ModuleNotFoundError", "ImportError").rpartition(".")[2]
        return "ImportError"
    is_exit = isinstance(statement, ast.Expr) and re.match(r"(sys\.)?exit\(", ast.unparse(statement))
    return "SystemExit" if is_exit else None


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
