"""Decides whether some statements are the standard loop over experts, without running them::

    mask = one_hot(indices, count).permute(2, 1, 0)
    for number in range(count):
        slot, token = torch.where(mask[number])
        total.index_add_(0, token, experts[number](tokens[token]) * probs[token, slot, None])

Each variable is replaced by the expression that it was assigned, which leaves one expression for the loop's last step.
That must fit the grammar below, and every assignment must be a part of it. Anything else is not the standard loop.
"""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

# A name in capitals is another row. `each(items)` is the loop's variable. A name of `_ROLES` is any variable that the
# method set earlier, or an attribute of one.
_GRAMMAR = {
    "STEP": ("total.index_add_(0, TOKEN, SHARE)", "total.index_add_(dim=0, index=TOKEN, source=SHARE)"),
    "SHARE": ("WEIGHTED", "WEIGHTED.to(tokens.dtype)", "WEIGHTED.to(total.dtype)", "WEIGHTED.type_as(tokens)"),
    "WEIGHTED": ("EXPERT(ROWS) * PROB", "PROB * EXPERT(ROWS)"),
    "EXPERT": ("experts[NUMBER]", "experts[each(HITS)]", "each(enumerate(experts))[1]"),
    "ROWS": ("tokens[TOKENS]", "tokens[TOKENS, :]", "tokens[None, TOKENS].reshape(-1, WIDTH)"),
    "WIDTH": ("width", "tokens.shape[-1]", "tokens.shape[1]"),
    "PROB": ("probs[TOKENS, SLOTS, None]", "probs[TOKENS, SLOTS].unsqueeze(-1)", "probs[TOKENS, SLOTS][:, None]"),
    # Which tokens chose this expert, and in which slot of their top k.
    "TOKENS": ("TOKEN", "TOKEN.tolist()"),
    "SLOTS": ("SLOT", "SLOT.tolist()"),
    "TOKEN": ("torch.where(SLOT_BY_TOKEN)[1]", "torch.where(TOKEN_BY_SLOT)[0]"),
    "SLOT": ("torch.where(SLOT_BY_TOKEN)[0]", "torch.where(TOKEN_BY_SLOT)[1]"),
    "SLOT_BY_TOKEN": ("ONE_HOT.permute(2, 1, 0)[NUMBER]", "ONE_HOT.permute(2, 1, 0)[each(HITS)].squeeze(0)"),
    "TOKEN_BY_SLOT": ("ONE_HOT.permute(2, 0, 1)[NUMBER]", "ONE_HOT.permute(2, 0, 1)[each(HITS)].squeeze(0)"),
    "ONE_HOT": ("FUNCTIONAL.one_hot(indices, COUNT)", "FUNCTIONAL.one_hot(indices, num_classes=COUNT)"),
    "FUNCTIONAL": ("functional", "nn.functional", "torch.nn.functional"),
    "COUNT": ("count", "len(experts)"),
    # The loop visits every expert, or only those that have tokens.
    "NUMBER": ("each(EVERY_EXPERT)", "each(enumerate(experts))[0]", "each(HITS)[0]", "each(LISTED_HITS)"),
    "EVERY_EXPERT": ("range(COUNT)", "range(0, COUNT)"),
    "BUSY_EXPERTS": ("HITS", "LISTED_HITS"),
    "HITS": ("IS_HIT.nonzero()",),
    "LISTED_HITS": ("IS_HIT.nonzero(as_tuple=True)[0].tolist()",),
    "IS_HIT": ("torch.greater(LOADS, 0)", "LOADS > 0"),
    "LOADS": ("ONE_HOT.permute(2, 1, 0).sum(dim=(-1, -2))", "ONE_HOT.permute(2, 0, 1).sum(dim=(-1, -2))"),
    # The loop may test whether an expert has tokens.
    "IS_IDLE": ("LOAD == 0",),
    "IS_BUSY": ("LOAD > 0", "LOAD != 0"),
    "LOAD": ("CHOSEN.shape[0]", "CHOSEN.size(0)", "CHOSEN.numel()", "len(CHOSEN)"),
    "CHOSEN": ("TOKEN", "SLOT"),
}
# Every mention of one of these must be the same variable. Counts and widths are compared when the method runs.
OPERANDS = ("total", "experts", "tokens", "indices", "probs")
_ROLES = (*OPERANDS, "count", "width")
_EACH = object()
_KNOWN = {"torch": torch, "nn": torch.nn, "functional": torch.nn.functional, "each": _EACH}
_KNOWN |= {"range": range, "len": len, "enumerate": enumerate}

_Mentions = list[tuple[str, str]]  # Each is a role, and the source text that plays it.


class Loop(NamedTuple):
    roles: dict[str, list[str]]
    """The source text of what plays each role."""
    skips_idle: bool
    """Whether an expert without tokens is left out, so that its weights get no gradient."""


class _NotStandardError(Exception):
    pass


def read(statements: list[ast.stmt], variables: Collection[str], scope: Mapping[str, Any]) -> Loop | None:
    """`variables` are the method's own names, and `scope` is its globals. The last statement is the `for`."""
    try:
        return _Reader(statements, variables, scope).read()
    except _NotStandardError:
        return None


def stored_names(statements: list[ast.stmt]) -> set[str]:
    names = [node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _require(condition: object) -> None:
    if not condition:
        raise _NotStandardError


class _Reader:
    def __init__(self, statements: list[ast.stmt], variables: Collection[str], scope: Mapping[str, Any]) -> None:
        self._statements, self._variables, self._scope = statements, variables, scope
        self._stored = stored_names(statements)
        self._values: dict[str, ast.expr] = {}
        self._assigned: list[ast.expr] = []
        self._shown: list[ast.expr] = []
        self._mentions: _Mentions = []

    def read(self) -> Loop:
        *before, loop = self._statements
        if not isinstance(loop, ast.For) or loop.orelse:
            raise _NotStandardError
        # A variable that the loop sets again would differ between its first round and the later ones.
        _require(stored_names(before).isdisjoint(stored_names([loop])))
        for statement in before:
            self._assignment(statement)
        items = self._inlined(loop.iter)
        self._assign(loop.target, ast.Call(ast.Constant(_EACH), [items], []))  # type: ignore[arg-type]
        tests_for_tokens = self._body(loop.body)
        shown = {id(node) for expression in self._shown for node in ast.walk(expression)}
        _require(all(id(value) in shown for value in self._assigned))
        roles = {role: sorted({text for played, text in self._mentions if played == role}) for role in _ROLES}
        _require(all(len(roles[role]) == 1 for role in OPERANDS))
        return Loop(roles, tests_for_tokens or _fit(ast.Name("BUSY_EXPERTS"), items) is not None)

    def _body(self, statements: list[ast.stmt]) -> bool:
        """Reads one round of the loop, and returns whether it leaves out an expert without tokens."""
        *before, last = statements
        skips_idle = False
        for statement in before:
            if isinstance(statement, ast.If):
                _require(isinstance(statement.body[0], ast.Continue) and not statement.orelse)
                self._show("IS_IDLE", statement.test)
                skips_idle = True
            else:
                self._assignment(statement)
        if isinstance(last, ast.If) and not last.orelse:
            self._show("IS_BUSY", last.test)
            self._body(last.body)
            return True
        if not isinstance(last, ast.Expr):
            raise _NotStandardError
        self._show("STEP", last.value)
        return skips_idle

    def _assignment(self, statement: ast.stmt) -> None:
        if not isinstance(statement, ast.Assign) or len(statement.targets) != 1:
            raise _NotStandardError
        self._assign(statement.targets[0], self._inlined(statement.value))

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        self._assigned.append(value)
        if isinstance(target, ast.Name):
            self._values[target.id] = value
            return
        if not isinstance(target, ast.Tuple) or len(target.elts) != 2:
            raise _NotStandardError
        for place, name in enumerate(target.elts):
            if not isinstance(name, ast.Name):
                raise _NotStandardError
            self._values[name.id] = ast.Subscript(value, ast.Constant(place), ast.Load())

    def _show(self, symbol: str, expression: ast.expr) -> None:
        self._shown.append(self._inlined(expression))
        mentions = _fit(ast.Name(symbol), self._shown[-1])
        _require(mentions is not None)
        self._mentions += mentions or []

    def _inlined(self, node: Any) -> Any:
        """A copy in which the loop's variables are replaced by their values, and globals by constants."""
        if isinstance(node, list):
            return [self._inlined(each) for each in node]
        if not isinstance(node, ast.AST):
            return node
        if not isinstance(node, ast.Name):
            return type(node)(**{name: self._inlined(value) for name, value in ast.iter_fields(node)})
        if node.id in self._stored:
            _require(node.id in self._values)
            return self._values[node.id]
        if node.id in self._variables:
            return node
        value = self._scope.get(node.id, vars(builtins).get(node.id))
        _require(any(value is known for known in _KNOWN.values()))
        return ast.Constant(value)


@functools.cache
def _alternatives(symbol: str) -> list[ast.expr]:
    return [ast.parse(text, mode="eval").body for text in _GRAMMAR[symbol]]


def _fit(pattern: Any, node: Any) -> _Mentions | None:
    """What plays the roles in `node`, or None if it does not fit the pattern."""
    if isinstance(pattern, ast.Name):
        if pattern.id in _ROLES:
            return [(pattern.id, ast.unparse(node))] if _is_variable(node) else None
        if pattern.id in _KNOWN:
            return [] if isinstance(node, ast.Constant) and node.value is _KNOWN[pattern.id] else None
        fits = (_fit(alternative, node) for alternative in _alternatives(pattern.id))
        return next((mentions for mentions in fits if mentions is not None), None)
    if type(pattern) is not type(node):
        return None
    if isinstance(pattern, ast.AST):
        pattern, node = ([getattr(each, field, None) for field in pattern._fields] for each in (pattern, node))
    elif not isinstance(pattern, list):
        return [] if pattern == node else None
    if len(pattern) != len(node):
        return None
    mentions: _Mentions = []
    for part in map(_fit, pattern, node):
        if part is None:
            return None
        mentions += part
    return mentions


def _is_variable(node: ast.AST) -> bool:
    return _is_variable(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)
