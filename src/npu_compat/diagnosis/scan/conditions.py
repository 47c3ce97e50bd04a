"""The tests and handlers around a piece of Python code, and what they mean on an Ascend machine."""

from __future__ import annotations

import ast
import re
from collections.abc import Container
from typing import NamedTuple

from npu_compat.diagnosis.scan.incompatibilities import INCOMPATIBILITIES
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
_ASKS_FOR_AN_NPU = re.compile(r"\bnpu\.is_available|\bis_(torch_)?npu_available")
_NAMES_A_DEVICE = re.compile(r"dev|\btype\b|accel|platform", re.IGNORECASE)
_ABSENT_PACKAGES = {re.split("[._]", name)[0] for each in INCOMPATIBILITIES for name in each.modules.split()}
_ORDINARY_WORDS = {"torch", "transformers", "fast", "simple", "auto", "deep", "diff", "dropout", "fused"}
_NAMES_AN_ABSENT_PACKAGE = re.compile(
    "|".join(_ABSENT_PACKAGES - _ORDINARY_WORDS) + "|deep_?(ep|gemm)|nvml|(?<![a-z])sage|TYPE_CHECKING|CUDA_HOME",
    re.IGNORECASE,
)
_ONLY_REPORTS = re.compile(r"print|log|traceback|warn|exc|destroy|clean|close|write|format|str$", re.IGNORECASE)
_EXITS = re.compile(r"(exit|quit|sys\.exit|os\._exit|\w*parser\.(error|exit))\(")
_HANDLES_ONLY_MEMORY = re.compile(r"out of memory|\boom\b|_oom", re.IGNORECASE)
_NAMES_A_STAND_IN = re.compile(rf"(?<![a-z])({'|'.join(STAND_INS)}|flash$)(?![a-z]|_3|_4|_interface)", re.IGNORECASE)


class Guard(NamedTuple):
    """What stands between a job and a piece of code."""

    never_runs: bool = False  # A test around it fails here, such as one for a package that is absent.
    tests: tuple[tuple[ast.expr, bool], ...] = ()  # The tests that depend on the job, and how each must come out.
    is_choice: bool = False  # It is one of several, and no test shows which the job takes.
    is_cuda_branch: bool = False  # A test for CUDA leads here, and the layer makes that test true.
    caught: frozenset[str] = frozenset()  # The exceptions after which the program goes on.
    raises: str = "ImportError"  # The exception that a failed import turns into.

    def handles(self, error: str) -> bool:
        return self.never_runs or error in self.caught or bool(self.caught & _CATCH_ALL)

    def checking(self, test: ast.expr, outcome: bool, machine: Machine) -> Guard:
        """The guard of the branch that runs when `test` comes out as `outcome`. A guess never rules a branch out."""
        if self.never_runs or machine.outcome_of(test, guesses=False) == (not outcome):
            return self._replace(never_runs=True)
        if machine.outcome_of(test) == outcome:
            needs_cuda = machine._replace(sees_cuda=False).outcome_of(test) != outcome
            return self._replace(is_cuda_branch=self.is_cuda_branch or needs_cuda)
        return self.given(test, outcome)

    def given(self, test: ast.expr, outcome: bool) -> Guard:
        return self._replace(tests=(*self.tests, (test, outcome)))

    def handling(self, handlers: list[ast.ExceptHandler]) -> Guard:
        """The guard of a try block with these handlers."""
        caught = self.caught
        for handler in handlers:
            names = _exceptions_in(handler.type) if handler.type else _CATCH_ALL
            ending = exception_from(handler.body)
            if ending is None:
                caught |= frozenset() if _handles_only_memory(handler) else names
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


def _handles_only_memory(handler: ast.ExceptHandler) -> bool:
    """Whether a handler skips a batch that ran out of memory, and raises any other error again."""
    tests = (each for each in handler.body if isinstance(each, ast.If))
    return any(_HANDLES_ONLY_MEMORY.search(ast.unparse(each.test)) for each in tests) and any(
        isinstance(each, ast.Raise) for each in ast.walk(handler)
    )


def exception_from(block: list[ast.stmt]) -> str | None:
    return next(filter(None, map(_exception_from, block)), None)


def only_reports(handler: ast.ExceptHandler) -> bool:
    """Whether a handler has nothing to do in place of what failed."""
    calls = (node for node in ast.walk(handler) if isinstance(node, ast.Call))
    return all(_ONLY_REPORTS.search(ast.unparse(call.func)) for call in calls)


def _exception_from(statement: ast.stmt) -> str | None:
    """The name of the exception with which this statement leaves its block, if it does."""
    if isinstance(statement, ast.Raise):
        if isinstance(statement.exc, ast.Call):
            return ast.unparse(statement.exc.func).replace("ModuleNotFoundError", "ImportError").rpartition(".")[2]
        return "ImportError"
    if isinstance(statement, ast.If):
        return exception_from(statement.orelse) and exception_from(statement.body)
    is_exit = isinstance(statement, ast.Expr) and _EXITS.match(ast.unparse(statement))
    return "SystemExit" if is_exit else None


def fills_a_cache(node: ast.If) -> bool:
    """Whether this is `if x is None: x = ...`, or the same with an import, which the first call always runs."""
    name, _, rest = ast.unparse(node.test).partition(" is ")
    bound = {ast.unparse(target) for each in node.body for target in getattr(each, "targets", ())}
    imports = (each for each in node.body if isinstance(each, ast.Import | ast.ImportFrom))
    bound |= {alias.asname or alias.name for each in imports for alias in each.names}
    return rest.partition(" or ")[0] == "None" and name in bound


class Machine(NamedTuple):
    """What a module finds when it asks about the machine."""

    sees_cuda: bool = True
    sees_npu: bool = True
    absent: Container[str] = ()  # The names that a caught import leaves unset, None or False.

    def outcome_of(self, test: ast.expr, guesses: bool = True) -> bool | None:
        """How a test comes out, or None if that depends on the job. The guess is that an unknown package is absent."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            outcome = self.outcome_of(test.operand, guesses)
            return None if outcome is None else not outcome
        if isinstance(test, ast.BoolOp):
            outcomes = [self.outcome_of(part, guesses) for part in test.values]
            deciding = isinstance(test.op, ast.Or)
            return deciding if deciding in outcomes else None if None in outcomes else not deciding
        if isinstance(test, ast.Constant):
            return bool(test.value)
        if isinstance(test, ast.Compare) and isinstance(test.comparators[0], ast.Constant):
            if isinstance(test.ops[0], ast.Is | ast.Eq | ast.IsNot | ast.NotEq):
                is_equal = self._equals(test.left, test.comparators[0].value, guesses)
                return None if is_equal is None else is_equal == isinstance(test.ops[0], ast.Is | ast.Eq)
            return self.sees_cuda if _ASKS_FOR_CUDA.search(ast.unparse(test)) else None
        text = ast.unparse(test)
        if text in self.absent:
            return False
        if _ASKS_FOR_CUDA.search(text):
            return self.sees_cuda
        if _ASKS_FOR_AN_NPU.search(text):
            return self.sees_npu
        if _ASKS_FOR_TORCH.search(text):
            return True
        if not _ASKS_FOR_A_PACKAGE.search(text):
            return None
        if _NAMES_A_STAND_IN.search(text):
            return True
        return False if guesses or _NAMES_AN_ABSENT_PACKAGE.search(text) else None

    def _equals(self, left: ast.expr, constant: object, guesses: bool) -> bool | None:
        if constant == "cuda":  # An option such as `kernel` may have this value too.
            return self.sees_cuda if _NAMES_A_DEVICE.search(ast.unparse(left)) else None
        if constant == "cpu" and ast.unparse(left).endswith("device.type"):
            return False if self.sees_cuda else None
        outcome = self.outcome_of(left, guesses) if constant is None or isinstance(constant, bool) else None
        return None if outcome is None else outcome == bool(constant)
