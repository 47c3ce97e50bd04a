"""Finds the Python loop over a list of experts, as transformers 4 and the models copied from it write it.

The loop sits in the middle of a method, between each model's own routing and its shared experts, so there is no
function to replace. If `standard_loop` accepts each of its statements, the method is compiled again from its source,
with one call in front of them::

    if not add_mixture(total, experts, tokens, indices, probs, ...):
        ...  # The one_hot mask and the loop, as they were.
"""

from __future__ import annotations

import ast
import builtins
import dis
import functools
from types import CodeType, FunctionType
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.fusion import classes, stubs
from npu_compat.kernels.checked import record_unfused

# The hook is a builtin, so that a copy which cloudpickle sends to a process without npu_compat runs its own loop.
_HOOK = "_npu_compat_add_mixture"
_PREAMBLE = """
try:
    _npu_compat_add = {hook}
except NameError:
    _npu_compat_add = None
if not (_npu_compat_add and _npu_compat_add({name!r}, {operands}, [{counts}], [{widths}], {skips_idle})):
    pass
"""
# A method that names one of these could see the loop's variables without naming them.
_READERS_OF_LOCALS = {"locals", "vars", "eval", "exec", "dir"}


def apply(edits: Edits) -> None:
    classes.watch(edits, functools.partial(_visit, edits))


def _visit(edits: Edits, cls: type) -> None:
    for method in list(vars(cls).values()):
        names = set(stubs.original_code(method).co_names) if type(method) is FunctionType else set()
        if "experts" not in names or _HOOK in names or method.__name__.startswith(("__", "_init")):
            continue
        is_candidate = {"one_hot", "index_add_"} <= names and names.isdisjoint(_READERS_OF_LOCALS)
        code = _with_grouped_experts(method, cls.__name__) if is_candidate else None
        if code:
            from npu_compat.fusion.experts import lists  # It brings the tracer, which most jobs need only later.

            edits.on_undo(functools.partial(setattr, method, "__code__", method.__code__))
            if not hasattr(builtins, _HOOK):
                edits.set(builtins, _HOOK, lists.add_mixture)
            method.__code__ = code
        elif any(each.opname == "FOR_ITER" for each in dis.get_instructions(stubs.original_code(method))):
            record_unfused(cls.__name__, "experts", "its loop over the experts is not the plain weighted sum")


def _with_grouped_experts(method: FunctionType, name: str) -> CodeType | None:
    from npu_compat.fusion.experts import standard_loop
    from npu_compat.fusion.source import source_of

    code = stubs.original_code(method)  # Another fusion's stub gives way, since the experts matter more.
    source = source_of(FunctionType(code, method.__globals__, closure=method.__closure__))
    if source is None:
        return None
    body: list[Any] = source.body
    first, last = (_only_statement_with(attribute, body) for attribute in ("one_hot", "index_add_"))
    if first is None or last is None or first >= last:
        return None
    statements, others = body[first : last + 1], body[:first] + body[last + 1 :]
    # The loop's variables are not set when it is skipped, so nothing else may use them.
    stored = standard_loop.stored_names(statements)
    used_elsewhere = {node.id for node in _nodes(others, ast.Name) if not isinstance(node.ctx, ast.Store)}
    used_elsewhere |= {getattr(node.target, "id", "") for node in _nodes(others, ast.AugAssign)}
    if not stored <= set(code.co_varnames) - set(code.co_cellvars) - used_elsewhere:
        return None
    variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    loop = standard_loop.read(statements, variables, method.__globals__)
    if loop is None:
        return None
    operands = ", ".join(loop.roles[role][0] for role in standard_loop.OPERANDS)
    counts, widths = (", ".join(loop.roles[role]) for role in ("count", "width"))
    parts = {"operands": operands, "counts": counts, "widths": widths, "skips_idle": loop.skips_idle}
    preamble: list[Any] = ast.parse(_PREAMBLE.format(hook=_HOOK, name=name, **parts)).body
    for node in _nodes(preamble, ast.AST):
        ast.copy_location(node, statements[0])
    preamble[-1].body = statements
    body[first : last + 1] = preamble
    # The new code takes every parameter by position, in the same order, so the old signature fits it.
    fields = ("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags", "co_qualname")
    return source.recompiled([]).replace(**{field: getattr(code, field) for field in fields if hasattr(code, field)})


def _nodes(statements: list[ast.stmt], kind: type) -> list[Any]:
    return [node for statement in statements for node in ast.walk(statement) if isinstance(node, kind)]


def _only_statement_with(attribute: str, body: list[ast.stmt]) -> int | None:
    attributes = ({node.attr for node in _nodes([statement], ast.Attribute)} for statement in body)
    places = [place for place, names in enumerate(attributes) if attribute in names]
    return places[0] if len(places) == 1 else None
