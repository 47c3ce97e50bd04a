"""Finds the Python loop over a list of experts, as transformers 4 and the models copied from it write it.

The loop sits in the middle of a method, between each model's own routing and its shared experts, so there is no
function to replace. The method is compiled again from its source, with one call in front of the loop::

    if (mixed := mix(self, tokens, indices, probs)) is not None:
        total.add_(mixed)
    else:
        ...  # The one_hot mask and the loop, as they were.

A loop is taken only if it is made of a few indexing operations, and computes the weighted sum in a trial on the CPU.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from npu_compat.core.edits import Edits
from npu_compat.fusion import classes
from npu_compat.kernels.checked import record_unfused

_MIX, _MIXED = "_npu_compat_mix_experts", "_npu_compat_mixed"
# Nothing here can clamp, drop tokens beyond a capacity or draw a random number, which a trial might not notice.
_ATTRIBUTES = {"nn", "functional", "one_hot", "permute", "greater", "sum", "nonzero", "where", "squeeze", "unsqueeze"}
_ATTRIBUTES |= {"reshape", "to", "dtype", "numel", "shape", "index_add_", "experts", "num_experts"}
_SYNTAX = (ast.Assign, ast.For, ast.If, ast.Continue, ast.Expr, ast.Call, ast.keyword, ast.Attribute, ast.Name)
_SYNTAX += (ast.Subscript, ast.Tuple, ast.Constant, ast.BinOp, ast.Mult, ast.UnaryOp, ast.USub, ast.Compare, ast.Eq)  # type: ignore[assignment]
_SYNTAX += (ast.Gt, ast.expr_context)  # type: ignore[assignment]


class _Loop(NamedTuple):
    place: slice  # Of its statements in the method's body.
    # The names of the method's variables:
    tokens: str
    indices: str
    probs: str
    total: str


def apply(edits: Edits) -> None:
    classes.watch(edits, functools.partial(_visit, edits))


def _visit(edits: Edits, cls: type) -> None:
    for method in list(vars(cls).values()):
        names = set(method.__code__.co_names) if type(method) is FunctionType else set()
        if "experts" not in names or _MIX in names or method.__name__.startswith(("__", "_init")):
            continue
        if {"one_hot", "index_add_"} <= names and (code := _with_fused_experts(method)):
            from npu_compat.fusion.experts import lists  # It brings the tracer, which most jobs need only later.

            edits.on_undo(functools.partial(setattr, method, "__code__", method.__code__))
            method.__globals__[_MIX] = lists.mix  # It stays, since another thread may be inside the method.
            method.__code__ = code
        elif any(each.opname == "FOR_ITER" for each in dis.get_instructions(method)):
            record_unfused(cls.__name__, "experts", "its loop over the experts is not the plain weighted sum")


def _with_fused_experts(method: FunctionType) -> CodeType | None:
    definition = _definition(method.__code__)
    if not definition or not (loop := _find(definition.body)):
        return None
    statements = definition.body[loop.place]
    if not _is_weighted_sum(statements, loop, method):
        return None
    call = f"{_MIX}(self, {loop.tokens}, {loop.indices}, {loop.probs})"
    choice: Any = ast.parse(f"if ({_MIXED} := {call}) is not None: {loop.total}.add_({_MIXED})").body[0]
    for node in ast.walk(choice):
        ast.copy_location(node, statements[0])
    choice.orelse = statements
    definition.body[loop.place] = [choice]
    return _compiled(definition, method.__code__)


def _definition(code: CodeType) -> ast.FunctionDef | None:
    """The method's source, unless it is missing or has changed since the import."""
    try:
        lines, first = inspect.getsourcelines(code)
        tree: Any = ast.parse("if 1:\n" + "".join(lines))  # The `if` accounts for the method's indentation.
    except (OSError, SyntaxError):
        return None
    definition = ast.increment_lineno(tree.body[0].body[0], first - 2)
    if not isinstance(definition, ast.FunctionDef) or code.co_freevars:
        return None
    again = _compiled(definition, code)
    parts = ("co_names", "co_varnames", "co_consts")
    return definition if all(getattr(again, part) == getattr(code, part) for part in parts) else None


def _compiled(definition: ast.FunctionDef, like: CodeType) -> CodeType:
    module = compile(ast.Module([definition], []), like.co_filename, "exec", dont_inherit=True)
    return next(each for each in module.co_consts if isinstance(each, CodeType) and each.co_name == definition.name)


def _nodes(statements: list[ast.stmt], kind: Any = ast.AST) -> list[Any]:
    return [node for statement in statements for node in ast.walk(statement) if isinstance(node, kind)]


def _names(statements: list[ast.stmt], context: type) -> set[str]:
    return {node.id for node in _nodes(statements, ast.Name) if isinstance(node.ctx, context)}


def _calls(statements: list[ast.stmt], name: str) -> list[Any]:
    return [call for call in _nodes(statements, ast.Call) if getattr(call.func, "attr", None) == name]


def _find(body: list[ast.stmt]) -> _Loop | None:
    """The statements from the one_hot mask to the loop that calls index_add_, and the variables that they work on."""
    firsts, lasts = ([n for n, each in enumerate(body) if _calls([each], name)] for name in ("one_hot", "index_add_"))
    if len(firsts) != 1 or len(lasts) != 1 or firsts[0] > lasts[0]:
        return None
    place = slice(firsts[0], lasts[0] + 1)
    statements, own = body[place], _names(body[place], ast.Store)
    if not all(map(_is_harmless, _nodes(statements))) or own & _names(body[place.stop :], ast.Load):
        return None
    # The tokens are indexed by one variable, and the routing weights by two: the token and its place in the top k.
    indexed = {
        len(_names([node.slice], ast.Load)): node.value.id
        for node in _nodes(statements, ast.Subscript)
        if isinstance(node.value, ast.Name) and node.value.id not in own
    }
    indices, total = _calls(statements, "one_hot")[0].args[:1], _calls(statements, "index_add_")[0].func.value
    if set(indexed) != {1, 2} or not indices or not all(isinstance(each, ast.Name) for each in (*indices, total)):
        return None
    return _Loop(place, indexed[1], indices[0].id, indexed[2], total.id)


def _is_harmless(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in _ATTRIBUTES
    if isinstance(node, ast.Constant):
        return node.value in (None, 0, 1, 2)
    if isinstance(node, ast.If):  # The only branch allowed is the one that skips an expert without tokens.
        return isinstance(node.test, ast.Compare) and ast.unparse(node.test.comparators[-1]) == "0" and not node.orelse
    return isinstance(node, _SYNTAX)


def _is_weighted_sum(statements: list[ast.stmt], loop: _Loop, method: FunctionType) -> bool:
    """Runs the statements on the CPU, for experts that give 0, 1, 3 and 4 of the tokens."""
    width, random = 5, functools.partial(torch.rand, generator=torch.Generator(), dtype=torch.float64, device="cpu")
    tokens, probs, factors = random(4, width), random(4, 2), random(4, width)
    indices = torch.tensor([[3, 2], [2, 3], [1, 3], [3, 2]], device="cpu")
    experts = [lambda x, factor=factor: (x * factor).sin() for factor in factors]
    inputs = {loop.tokens: tokens, loop.indices: indices, loop.probs: probs, loop.total: torch.ones_like(tokens)}
    # Any other variable must be the width of a token, which some loops reshape to.
    variables = {**method.__globals__, **dict.fromkeys(method.__code__.co_varnames, width), **inputs}
    variables["self"] = SimpleNamespace(experts=experts, num_experts=len(experts))
    try:
        exec(compile(ast.Module(statements, []), method.__code__.co_filename, "exec"), variables)
    except Exception:
        return False
    expected = 1 + ((tokens[:, None] * factors[indices]).sin() * probs[..., None]).sum(1)
    return torch.allclose(inputs[loop.total], expected, rtol=1e-12, atol=0)
