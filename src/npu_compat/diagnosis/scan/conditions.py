"""The tests and handlers around a piece of Python code, and what they mean on an Ascend machine."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from npu_compat.standins.table import STAND_INS

_CATCH_ALL = frozenset({"Exception", "BaseException"})
_ASKS_FOR_A_PACKAGE = re.compile(
    r"avail|installed|find_spec|import|(\b|_)(has|have)_|_found\b|TYPE_CHECKING|CUDA_HOME", re.IGNORECASE
)
_ASKS_FOR_CUDA = re.compile(
    r"\b(is|use|has|have|on)_(cuda|gpu)\b|(cuda|gpu)[._](is_)?available|version\.cuda|== 'cuda'|startswith\('cuda"
    r"|^(\w+\.)?cuda$|^'cuda' in |cuda\.device_count\(\)( > 0| >= 1)?$|^[\w.]*get_device_capability.* >= \(?[78]\b",
    re.IGNORECASE,
)
_ASKS_FOR_TORCH = re.compile(r"\b(dist|distributed|cudnn|nccl)\.is_(nccl_)?available|\bis_torch_available")
# These tests are no option of a job, so an ordinary job may take either branch.
_IS_NO_OPTION = re.compile(
    r"(not )?[\w.]*(rank(\(\))? [=!]= 0|is_main_process(\(\))?|\.training|\.numel\(\) (==|>) 0)|len\(.*\) == 0"
)
_NAMES_A_STAND_IN = re.compile(rf"(?<![a-z])({'|'.join(STAND_INS)}|flash$)(?![a-z]|_3|_4|_interface)", re.IGNORECASE)


class Guard(NamedTuple):
    """What stands between a job and a piece of code."""

    never_runs: bool = False  # A test around it fails here, such as one for a package that is absent.
    is_conditional: bool = False  # A test around it depends on the job, such as one of an option.
    is_cuda_branch: bool = False  # A test for CUDA leads here, and the layer makes that test true.
    caught: frozenset[str] = frozenset()  # The exceptions after which the program goes on.
    raises: str = "ImportError"  # The exception that a failed import turns into.

    def handles(self, error: str) -> bool:
        return self.never_runs or error in self.caught or bool(self.caught & _CATCH_ALL)

    def checking(self, test: ast.expr, outcome: bool, sees_cuda: bool) -> Guard:
        """The guard of the branch that runs when `test` comes out as `outcome`."""
        value = value_of(test, sees_cuda)
        if value is None:
            return self if _IS_NO_OPTION.fullmatch(ast.unparse(test)) else self._replace(is_conditional=True)
        if value != outcome:
            return self._replace(never_runs=True)
        return self._replace(is_cuda_branch=self.is_cuda_branch or value_of(test, sees_cuda=False) != outcome)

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


def fills_a_cache(node: ast.If) -> bool:
    """Whether this is `if x is None: x = ...`, which the first call always runs."""
    name, _, rest = ast.unparse(node.test).partition(" is ")
    targets = (target for each in node.body if isinstance(each, ast.Assign) for target in each.targets)
    return rest == "None" and name in map(ast.unparse, targets)


def value_of(test: ast.expr, sees_cuda: bool) -> bool | None:
    """How a test comes out under the layer, or None if that depends on the job. An optional package is absent."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        value = value_of(test.operand, sees_cuda)
        return None if value is None else not value
    if isinstance(test, ast.BoolOp):
        values = [value_of(part, sees_cuda) for part in test.values]
        deciding = isinstance(test.op, ast.Or)
        if deciding in values:
            return deciding
        return None if None in values else not deciding
    if isinstance(test, ast.Compare) and isinstance(test.comparators[0], ast.Constant):
        if isinstance(test.ops[0], ast.Is | ast.Eq | ast.IsNot | ast.NotEq):
            return _value_of_comparison(test.left, test.ops[0], test.comparators[0].value, sees_cuda)
        return sees_cuda if _ASKS_FOR_CUDA.search(ast.unparse(test)) else None
    if isinstance(test, ast.Constant):
        return bool(test.value)
    text = ast.unparse(test)
    if _ASKS_FOR_CUDA.search(text):
        return sees_cuda
    if _ASKS_FOR_TORCH.search(text):
        return True
    return bool(_NAMES_A_STAND_IN.search(text)) if _ASKS_FOR_A_PACKAGE.search(text) else None


def _value_of_comparison(left: ast.expr, operator: ast.cmpop, constant: object, sees_cuda: bool) -> bool | None:
    if constant == "cuda":
        is_equal: bool | None = sees_cuda
    elif constant == "cpu" and ast.unparse(left).endswith("device.type"):
        is_equal = False if sees_cuda else None
    elif constant is None or isinstance(constant, bool):
        value = value_of(left, sees_cuda)
        is_equal = None if value is None else value == bool(constant)
    else:
        return None
    return None if is_equal is None else is_equal == isinstance(operator, ast.Is | ast.Eq)
