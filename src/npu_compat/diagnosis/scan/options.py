"""Works out which branches a job takes if the user changes none of its options.

Options are matched by name, since one passes through many objects under the same name. The answer only ever makes a
finding a blocker. A branch that seems to be off is still listed, because a configuration file may switch it on.
"""

from __future__ import annotations

import ast
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from npu_compat.diagnosis.scan.conditions import Guard
from npu_compat.diagnosis.scan.facts import Flag, ModuleFacts

UNKNOWN = ast.Yield()  # It stands for a value that only a run can tell.
_CHOSEN = ast.Name("<chosen>")  # It stands for the values of all the options.
_MOST_STEPS = 24
# These tests are about the data or the process and not about an option, so an ordinary job takes either branch.
_IS_NO_OPTION = re.compile(
    r"(rank|world_size)(\(\))? (==|!=|>) [01]$|is_main_process|\.training$|^__name__ |^len\(.*\) == 0$"
    r"|^\(?[\w.]*(step|epoch|iter|\bi)\w*( \+ 1\))? %|\.(shape\[.*\]|ndim|(dim|numel|size)\(-?\d?\)) [<>=!%]"
    r"|\.dtype (==|in) \W?torch\.(b?float16|float32|half)|\.is_contiguous\(\)$"
)
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.Is: operator.eq,
    ast.NotEq: operator.ne,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"int": int, "bool": bool, "str": str}
_STRING_METHODS = ("startswith", "endswith", "lower", "upper", "strip")
_CANNOT_TELL = (ArithmeticError, LookupError, RecursionError, TypeError, ValueError)


def last_name(node: ast.AST) -> str:
    """The name of a variable, an attribute or an entry such as `config["fused"]`."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
        return node.slice.value
    return getattr(node, "attr", None) or getattr(node, "id", "")


def note_value(facts: ModuleFacts, target: ast.AST, value: ast.expr) -> None:
    """`self.fused = fused` only hands an option on, so it says nothing about its value."""
    if isinstance(target, ast.Tuple | ast.List):
        for part in target.elts:
            note_value(facts, part, UNKNOWN)
    elif (name := getattr(target, "arg", None) or last_name(target)) and name != last_name(value):
        facts.values[name].append(value)


def note_parameters(facts: ModuleFacts, function: str, node: ast.arguments) -> None:
    positional = [each for each in (*node.posonlyargs, *node.args) if each.arg not in ("self", "cls")]
    for place, parameter in enumerate(positional):
        facts.parameters[parameter.arg].add(f"{function}#{place}")
    defaults = zip(reversed(positional), reversed(node.defaults), strict=False)
    for parameter, default in (*defaults, *zip(node.kwonlyargs, node.kw_defaults, strict=True)):
        if default:
            note_value(facts, parameter, default)


def spellings_in(call: ast.Call) -> list[str]:
    """The names of the command line's option that a call declares, if it declares one."""
    words = [str(each.value) for each in call.args if isinstance(each, ast.Constant)]
    is_option = last_name(call.func) in ("add_argument", "option")
    return [word[2:].partition("/")[0].replace("-", "_") for word in words if is_option and word.startswith("--")]


def note_call(facts: ModuleFacts, call: ast.Call) -> None:
    keywords = {each.arg: each.value for each in call.keywords if each.arg}
    if spellings := spellings_in(call):
        when_given = {"store_true": True, "store_false": False}.get(getattr(keywords.get("action"), "value", ""))
        default = keywords.get("default", UNKNOWN if when_given is None else ast.Constant(not when_given))
        name = getattr(keywords.get("dest"), "value", spellings[0])
        facts.flags[name].append(Flag(spellings, default, when_given))
    else:
        places = {f"{last_name(call.func)}#{place}": value for place, value in enumerate(call.args)}
        for name, value in (keywords | places).items():
            if isinstance(value, ast.Constant):
                facts.passed[name].append(value)


def if_chosen(guard: Guard, keys: Iterable[ast.AST | None]) -> Guard:
    """The guard of an entry in a table or a registry, which a job takes if one of its options names a key."""
    names = [each for each in keys if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    tests: list[ast.expr] = [ast.Compare(name, [ast.In()], [_CHOSEN]) for name in names]
    return guard.given(ast.BoolOp(ast.Or(), tests), True)


def _from_text(text: str) -> ast.expr:
    if "$" in text:
        return UNKNOWN
    words: dict[str, Any] = {"true": True, "false": False}
    return ast.Constant(int(text) if text.isdecimal() and len(text) < 20 else words.get(text.lower(), text))


class Options:
    def __init__(self, modules: dict[Path, ModuleFacts], scripts: Iterable[Path], given: Mapping[str, str]) -> None:
        """`given` holds the options and variables that a shell script sets."""
        self._modules, self._scripts, self._given = modules, list(dict.fromkeys(scripts)), given
        self._known: dict[tuple[str, Path], list[Any]] = {}
        self._may_be = functools.cache(self._may_come_out)
        self._in_project = functools.cache(self._settings_in_project)

    @functools.cached_property
    def _chosen(self) -> set[object]:
        scripts = [self._modules[file] for file in self._scripts]
        flags = (self._flag(each) for facts in self._modules.values() for same in facts.flags.values() for each in same)
        in_scripts = (
            each for facts in scripts for same in (*facts.passed.values(), *facts.values.values()) for each in same
        )
        return {each.value for each in (*flags, *in_scripts) if isinstance(each, ast.Constant)} | {
            *self._given.values()
        }

    def lead_into(self, file: Path, guard: Guard) -> bool:
        return not guard.is_choice and all(self._may_be(test, outcome, file) for test, outcome in guard.tests)

    def _may_come_out(self, test: ast.expr, outcome: bool, file: Path) -> bool:
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return self._may_be(test.operand, not outcome, file)
        if isinstance(test, ast.BoolOp):
            needed = all if isinstance(test.op, ast.And) == outcome else any
            return needed(self._may_be(part, outcome, file) for part in test.values)
        if _IS_NO_OPTION.search(ast.unparse(test)):
            return True
        known = self._modules[file].machine.outcome_of(test, guesses=False)
        try:
            return outcome == (bool(self._value(test, file, 0)) if known is None else known)
        except _CANNOT_TELL:  # A switch with no known default is taken to be off.
            return not outcome and bool(last_name(test) or last_name(getattr(test, "func", test)) == "get")

    def _settings_in_project(self, name: str) -> tuple[list[tuple[ast.expr, Path]], ...]:
        """The command line's settings of a name, its other definitions, and what calls pass for it."""
        modules = self._modules.items()
        flags = [(self._flag(each), file) for file, facts in modules for each in facts.flags.get(name, ())]
        given = [(_from_text(self._given[name]), file) for file in self._scripts[:1] if name in self._given]
        return (
            [each for each in flags if each[1] in self._scripts] or flags or given,
            [(value, file) for file, facts in modules for value in facts.values.get(name, ())],
            [(value, file) for file, facts in modules for value in facts.passed.get(name, ())],
        )

    def _flag(self, flag: Flag) -> ast.expr:
        for spelling in flag.spellings:
            if spelling in self._given:
                return _from_text(self._given[spelling]) if flag.when_given is None else ast.Constant(flag.when_given)
            if f"no_{spelling}" in self._given:
                return ast.Constant(False)
        return flag.default

    def _value_of_name(self, name: str, file: Path, steps: int) -> Any:
        """A name has a value only if the nearest settings of it agree."""
        if name in self._modules[file].absent:
            return None
        if (name, file) not in self._known:
            self._known[name, file] = []  # It stays empty if the name leads back to itself, or has no value.
            flags, values, passed = self._in_project(name)
            places = self._modules[file].parameters.get(name, ())
            passed = passed + [each for place in places for each in self._in_project(place)[2]]
            defaults = [each for each in values if each[1] == file] or values
            by_scripts = [each for each in passed if each[1] in self._scripts and (places or defaults)]
            settings = flags or by_scripts or (defaults and defaults + passed)
            found = [self._value(value, home, steps) for value, home in settings]
            self._known[name, file] = found if all(each == found[0] for each in found) else []
        return self._known[name, file][0]

    def _value(self, node: ast.expr, file: Path, steps: int) -> Any:
        """Raises one of `_CANNOT_TELL` if only a run can tell."""
        if steps > _MOST_STEPS:
            raise LookupError
        value = functools.partial(self._value, file=file, steps=steps + 1)
        if node is _CHOSEN:
            return self._chosen
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            return tuple(map(value, node.elts))
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            return _COMPARISONS[type(node.ops[0])](value(node.left), value(node.comparators[0]))
        if name := last_name(node):
            is_member = isinstance(node, ast.Attribute) and last_name(node.value)[:1].isupper() and name.isupper()
            return name.lower() if is_member else self._value_of_name(name, file, steps + 1)
        if isinstance(node, ast.Call) and (called := self._called(node, value)):
            return called[0]
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return not value(node.operand)
        if isinstance(node, ast.BoolOp):
            deciding = (each for each in map(value, node.values[:-1]) if bool(each) == isinstance(node.op, ast.Or))
            return next(itertools.chain(deciding, map(value, node.values[-1:])))
        outcome = self._modules[file].machine._replace(absent=()).outcome_of(node, guesses=False)
        if outcome is None:
            raise LookupError
        return outcome

    def _called(self, call: ast.Call, value: Callable[[ast.expr], Any]) -> list[Any]:
        """The result of a call that reads or converts an option, in a list that is empty for any other call."""
        function, arguments = last_name(call.func), call.args
        if function in ("get", "getenv", "getattr") and arguments:
            key, *default = map(value, arguments[function == "getattr" :])
            if function == "getenv" or last_name(getattr(call.func, "value", call)) == "environ":
                return [self._given.get(key, *default)]
            is_set = isinstance(key, str) and (key in self._given or any(self._in_project(key)[:2]))
            return [value(ast.Name(key))] if is_set else default
        if function in _CONVERSIONS and len(arguments) == 1:
            return [_CONVERSIONS[function](value(arguments[0]))]
        if function in _STRING_METHODS and isinstance(call.func, ast.Attribute):
            return [getattr(str, function)(value(call.func.value), *map(value, arguments))]
        return [value(each.value) for each in call.keywords if each.arg == "default" and function.lower() == "field"]
