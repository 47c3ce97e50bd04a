"""Puts a stub in front of a function by replacing its ``__code__``. The stub for ``forward(self, x)`` is, in short:

    def forward(self, x):
        original = <a function made from the user's code object, with the stub's globals and closure>
        served = _npu_compat_serve(("norm", "model.RMSNorm"), original, (self, x))
        return served[0] if served else original(self, x)

The function stays the same object, so every reference to it, its pickle and its source stay valid, and nothing of ours
keeps it alive. The hook is a builtin, so a copy that cloudpickle sends to a process without npu_compat runs as written.
"""

from __future__ import annotations

import ast
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from npu_compat.core.edits import Edits

HOOK = "_npu_compat_serve"
_LABEL = "_npu_compat_label"
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TEMPLATE = """
def enclosing({free}):
    def stub({declared}):
        _npu_compat_original = lambda: [{free}]
        try:
            _npu_compat_served = {hook}
        except NameError:
            _npu_compat_served = None
        if _npu_compat_served is not None:
            _npu_compat_served = _npu_compat_served({label!r}, _npu_compat_original, ({flat}))
        if _npu_compat_served is not None:
            return _npu_compat_served[0]
        return _npu_compat_original({passed})
"""


class Parameters(NamedTuple):
    positional: tuple[str, ...]
    keyword_only: tuple[str, ...]
    var_positional: tuple[str, ...]
    var_keyword: tuple[str, ...]
    """The last two hold the name of ``*args`` and of ``**kwargs``, or nothing."""

    @classmethod
    def of(cls, code: CodeType) -> Parameters:
        has_args, has_kwargs = (bool(code.co_flags & flag) for flag in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS))
        names = iter(code.co_varnames)
        counts = (code.co_argcount, code.co_kwonlyargcount, has_args, has_kwargs)
        return cls(*(tuple(next(names) for _ in range(count)) for count in counts))

    @property
    def flat(self) -> tuple[str, ...]:
        """The order in which a stub hands its arguments to the hook."""
        return (*self.positional, *self.keyword_only, *self.var_positional, *self.var_keyword)

    def call(self, function: Callable[..., Any], flat_arguments: Iterable[Any]) -> Any:
        values = dict(zip(self.flat, flat_arguments, strict=True))
        args = [values[name] for name in self.positional]
        args += [each for name in self.var_positional for each in values[name]]
        kwargs = {name: values[name] for name in self.keyword_only}
        for name in self.var_keyword:
            kwargs |= values[name]
        return function(*args, **kwargs)


def original_code(function: FunctionType) -> CodeType:
    code = function.__code__
    return inner_codes(code)[0] if HOOK in code.co_names else code


def inner_codes(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


def stub_of(code: CodeType, kind: str, name: str) -> CodeType:
    """The stub for `code`, or `code` itself if it is a stub already or cannot have one."""
    if HOOK in code.co_names or code.co_flags & _SUSPENDS:
        return code
    parameters = Parameters.of(code)
    if not all(each.isidentifier() for each in (*parameters.flat, *code.co_freevars)):
        return code
    template = _template(parameters, code.co_freevars)
    if not template.co_freevars == inner_codes(template)[0].co_freevars == code.co_freevars:
        return code
    constants = [
        code if isinstance(each, CodeType) else (kind, name) if each == _LABEL else each for each in template.co_consts
    ]
    copied = ("co_name", "co_qualname", "co_filename", "co_firstlineno", "co_posonlyargcount")
    return template.replace(
        co_consts=tuple(constants), **{field: getattr(code, field) for field in copied if hasattr(code, field)}
    )


@functools.cache
def _template(parameters: Parameters, free_names: tuple[str, ...]) -> CodeType:
    positional, keyword_only = parameters.positional, parameters.keyword_only
    star = [f"*{name}" for name in parameters.var_positional]
    double_star = [f"**{name}" for name in parameters.var_keyword]
    separator = ["*"] if keyword_only and not star else []
    source = _TEMPLATE.format(
        free=", ".join(free_names),
        declared=", ".join([*positional, *star, *separator, *keyword_only, *double_star]),
        passed=", ".join([*positional, *star, *(f"{name}={name}" for name in keyword_only), *double_star]),
        flat="".join(f"{name}, " for name in parameters.flat),
        hook=HOOK,
        label=_LABEL,
    )
    tree = ast.parse(source)
    for node in ast.walk(tree):  # A traceback then shows the first line of the user's function for the stub.
        vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
    [enclosing] = inner_codes(compile(tree, "<stub>", "exec", dont_inherit=True))
    return inner_codes(enclosing)[0]


class Stubs:
    """Puts the stubs of one patch in place. Undoing leaves alone any code that has replaced a stub since."""

    def __init__(self, edits: Edits, kind: str) -> None:
        self._kind = kind
        self._changes: weakref.WeakKeyDictionary[FunctionType, tuple[CodeType, CodeType]] = weakref.WeakKeyDictionary()
        edits.on_undo(self._undo)

    def add(self, function: FunctionType, name: str) -> None:
        self._replace(function, stub_of(function.__code__, self._kind, name))

    def add_nested(self, function: FunctionType, nested: CodeType) -> None:
        """Gives a stub to a function that `function` defines anew at each call."""
        stub = stub_of(nested, self._kind, f"{function.__module__}.{function.__qualname__}.{nested.co_name}")
        if stub is not nested and HOOK not in function.__code__.co_names:
            constants = tuple(stub if each is nested else each for each in function.__code__.co_consts)
            self._replace(function, function.__code__.replace(co_consts=constants))

    def _replace(self, function: FunctionType, code: CodeType) -> None:
        if code is not function.__code__:
            original, ours = self._changes.get(function, (None, None))
            self._changes[function] = (original if original and ours is function.__code__ else function.__code__, code)
            function.__code__ = code

    def _undo(self) -> None:
        for function, (original, ours) in list(self._changes.items()):
            if function.__code__ is ours:
                function.__code__ = original
        self._changes.clear()
