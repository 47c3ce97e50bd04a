"""Rewrites ``activation(gate) * up`` in a function, and leaves every other statement as the user wrote it.

    return self.down(self.act(self.gate(x)) * self.up(x))

becomes, with the helpers of `deferred_activation`:

    return self.down(site.multiply(held := site.activate(self.act, self.gate(x)), before(held, self.up)(x)))

Attributes are read and submodules are called in the same order, so hooks, adapters, sharding, branches and side effects
need no special case. Only the activation runs later than it would, and only if it is known to have no side effect.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from npu_compat.fusion import deferred_activation
from npu_compat.fusion.candidates import ACTIVATION
from npu_compat.fusion.deferred_activation import Site
from npu_compat.fusion.definition import Variant
from npu_compat.fusion.source import source_of
from npu_compat.torch_internals import trial

_BEFORE = "_npu_compat_before"
# These would show a program our variables.
_INTROSPECTION = frozenset({"locals", "vars", "dir", "eval", "exec", "breakpoint", "_getframe", "currentframe"})
# In this syntax each operand is evaluated exactly once, in the function's own scope.
_STRAIGHT = (ast.Assign, ast.Return, ast.Expr, ast.Name, ast.Attribute, ast.Constant, ast.Call, ast.keyword, ast.BinOp)
_STRAIGHT += (ast.UnaryOp, ast.Subscript, ast.Slice, ast.Tuple, ast.operator, ast.unaryop, ast.expr_context)  # type: ignore[assignment]


def variant_of(function: FunctionType, name: str) -> Variant | None:
    """A variant that serves every call, or None if the source is not at hand or has no such product."""
    code = function.__code__
    try:
        source = source_of(function) if _INTROSPECTION.isdisjoint(code.co_names) else None
        if source is None:
            return None
        rewriter = _Rewriter(code, source.body, name)
        if not rewriter.sites:
            return None
        rewritten = source.recompiled([_BEFORE, *rewriter.sites])
    except Exception as error:
        if trial.is_fatal(error):
            raise
        return None
    helpers = (deferred_activation.before, *rewriter.sites.values())

    def variant(function: FunctionType, arguments: tuple[Any, ...]) -> tuple[Any]:
        return (FunctionType(rewritten, function.__globals__, None, helpers, function.__closure__)(*arguments),)

    return variant


class _Rewriter:
    def __init__(self, code: CodeType, body: list[ast.stmt], name: str) -> None:
        self.sites: dict[str, Site] = {}
        """By the name of the parameter through which the rewritten function gets each."""
        self._name, self._body = name, body
        self._private_names = set(code.co_varnames) - set(code.co_cellvars)
        self._rewrite_block(body)

    def _rewrite_block(self, block: list[ast.stmt]) -> None:
        """Only ``if`` is entered. In a loop or a handler, an earlier statement could meet a deferred activation."""
        for at, statement in enumerate(block):
            if isinstance(statement, ast.If):
                self._rewrite_block(statement.body)
                self._rewrite_block(statement.orelse)
            elif _is_straight(statement):
                product = next(filter(_is_gated_product, ast.walk(statement)), None)
                if product:
                    self._rewrite_product(block, at, product)
                elif isinstance(statement, ast.Assign) and _is_activation(statement.value):
                    self._rewrite_assignment(block, at)

    def _rewrite_product(self, block: list[ast.stmt], at: int, product: Any) -> None:
        """Handles ``act(gate) * up`` and ``up * act(gate)``."""
        is_first = _is_activation(product.left)
        call, up = (product.left, product.right) if is_first else (product.right, product.left)
        between = [up] if is_first else []
        whole = self._whole_of(block, at, call.args[0], up)
        site = self._defer(call, between, gate_stays_named=True)
        if _wrap_calls(between, f"{site}_held"):
            product.left = ast.NamedExpr(ast.Name(f"{site}_held", ast.Store()), call)
        _become_call(product, _parse(f"{site}.multiply"), [product.left, product.right, *whole])

    def _rewrite_assignment(self, block: list[ast.stmt], at: int) -> None:
        """Handles ``name = act(gate)``, if the only use of that value is a product in a statement soon after."""
        assignment: Any = block[at]
        [target, *others] = assignment.targets
        if others or not isinstance(target, ast.Name):
            return
        end = next((later for later in range(at + 1, len(block)) if _mentions([block[later]], target.id)), None)
        if end is None or not all(map(_is_straight, block[at + 1 : end + 1])):
            return
        uses = _mentions([block[end]], target.id, ast.Load)
        if len(uses) != 1 or not self._is_dead_after(block[end], target.id):
            return
        product = next((n for n in _walk([block[end]]) if _is_product(n) and uses[0] in (n.left, n.right)), None)
        # A store to an attribute or an item could write to the gate.
        targets = [each for statement in block[at + 1 : end] for each in getattr(statement, "targets", ())]
        if product is None or not all(isinstance(each, ast.Name) for each in targets):
            return
        between = block[at + 1 : end + 1]
        gate = assignment.value.args[0]
        site = self._defer(assignment.value, between, gate_stays_named=getattr(gate, "id", None) != target.id)
        _wrap_calls(between, target.id)
        _become_call(product, _parse(f"{site}.multiply"), [product.left, product.right])

    def _defer(self, call: ast.Call, between: Sequence[ast.AST], gate_stays_named: bool) -> str:
        """Turns the call of the activation into one of a new site, whose name is returned."""
        gate = getattr(call.args[0], "id", None)
        has_idle_name = gate_stays_named and gate in self._private_names and not _mentions(between, str(gate))
        keywords = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
        name = f"_npu_compat_site{len(self.sites)}"
        self.sites[name] = Site(self._name, keywords, has_idle_name)
        _become_call(call, _parse(f"{name}.activate"), [call.func, call.args[0]])
        return name

    def _whole_of(self, block: list[ast.stmt], at: int, gate: ast.expr, up: ast.expr) -> list[ast.expr]:
        """The tensor whose halves these are, if ``gate, up = whole.chunk(2, -1)`` came just before. It saves a cat."""
        split: Any = block[at - 1] if at else None
        if not (isinstance(split, ast.Assign) and isinstance(gate, ast.Name) and isinstance(up, ast.Name)):
            return []
        call: Any = split.value
        if [ast.unparse(each) for each in split.targets] != [ast.unparse(_parse(f"{gate.id}, {up.id}"))]:
            return []
        for name in (gate.id, up.id):  # Any other use could ask for the gradient of a half.
            if len(_mentions([block[at]], name, ast.Load)) != 1 or not self._is_dead_after(block[at], name):
                return []
        if not (isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "chunk"):
            return []
        variable = f"_npu_compat_whole{len(self.sites)}"
        if ast.unparse(call.func) == "torch.chunk" and call.args:  # type: ignore[attr-defined]
            call.args[0] = ast.NamedExpr(ast.Name(variable, ast.Store()), call.args[0])
        else:
            call.func.value = ast.NamedExpr(ast.Name(variable, ast.Store()), call.func.value)  # type: ignore[attr-defined]
        return [ast.Name(variable, ast.Load())]

    def _is_dead_after(self, statement: ast.stmt, name: str) -> bool:
        """Whether nothing can read the variable's present value once the statement has run."""
        if name not in self._private_names:
            return False
        if isinstance(statement, ast.Return) or _mentions([statement], name, ast.Store):
            return True
        end = (statement.end_lineno or 0, statement.end_col_offset or 0)
        return not any((vars(each).get("lineno", 0), vars(each).get("col_offset", 0)) >= end
                       for each in _mentions(self._body, name))  # fmt: skip


def _walk(trees: Iterable[ast.AST]) -> Iterator[Any]:
    return (node for tree in trees for node in ast.walk(tree))


def _mentions(trees: Iterable[ast.AST], name: str, context: type = ast.expr_context) -> list[ast.Name]:
    names = (node for node in _walk(trees) if isinstance(node, ast.Name))
    return [node for node in names if node.id == name and isinstance(node.ctx, context)]


def _is_straight(statement: ast.stmt) -> bool:
    return all(isinstance(node, _STRAIGHT) for node in ast.walk(statement))


def _is_product(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)


def _is_gated_product(node: Any) -> bool:
    return _is_product(node) and (_is_activation(node.left) or _is_activation(node.right))


def _is_activation(node: ast.AST) -> bool:
    """Whether this looks like a call of an activation. What the callee really computes is asked at every call."""
    if not (isinstance(node, ast.Call) and len(node.args) == 1):
        return False
    name = getattr(node.func, "attr", None) or getattr(node.func, "id", None) or ast.unparse(node.func)
    has_constant_options = all(each.arg and isinstance(each.value, ast.Constant) for each in node.keywords)
    return has_constant_options and bool(ACTIVATION.search(name) or name.startswith("ACT2FN"))


def _wrap_calls(trees: Iterable[ast.AST], held: str) -> bool:
    """Passes each callee through `before`, since it runs while the activation waits. Returns whether there is any."""
    calls = [node for node in _walk(trees) if isinstance(node, ast.Call)]
    for call in calls:
        call.func = ast.Call(ast.Name(_BEFORE, ast.Load()), [ast.Name(held, ast.Load()), call.func], [])
    return bool(calls)


def _parse(expression: str) -> ast.expr:
    """The expression without positions, so that it takes those of the user's code around it."""
    tree = ast.parse(expression, mode="eval").body
    for node in ast.walk(tree):
        for field in node._attributes:
            delattr(node, field)
    return tree


def _become_call(node: ast.expr, callee: ast.expr, args: list[ast.expr]) -> None:
    """Changes the node in place, which saves finding its parent."""
    call = ast.copy_location(ast.Call(callee, args, []), node)
    vars(node).clear()
    vars(node).update(vars(call))
    node.__class__ = ast.Call
