"""Stands in front of one function, and sends its calls on a card to the variant that was traced for such calls."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import capture, modes

NORM, ROTARY, GATED_MLP = "norm", "rotary", "gated MLP"
ENABLED: dict[str, bool] = {}

# A variant returns this if its guards fail, and NotImplemented if they hold and the function keeps its own code.
MISS: Any = object()
# An attribute or argument that changes at every call would otherwise be traced for ever.
MOST_VARIANTS = 32

_DEFINITIONS: weakref.WeakKeyDictionary[FunctionType, Definition] = weakref.WeakKeyDictionary()  # By wrapper.
_postponed: dict[Hashable, Callable[[], None]] = {}


class Definition:
    """Returns NotImplemented for a call that the original must serve."""

    def __init__(self, function: FunctionType, name: str, kind: str) -> None:
        self.function, self.name, self.kind = function, name, kind
        self.variants: tuple[Callable[..., Any], ...] = ()
        self._traces = 0

    def __call__(self, *arguments: Any) -> Any:
        if self.variants and not modes.is_transformed():
            for variant in self.variants:
                if (result := variant(*arguments)) is not MISS:
                    return result
        for argument in arguments:
            if _is_on_card(argument):
                return self._trace(arguments)
        return NotImplemented

    def _trace(self, arguments: tuple[Any, ...]) -> Any:
        if not ENABLED or self._traces >= MOST_VARIANTS or torch.compiler.is_compiling() or modes.is_transformed():
            return NotImplemented
        from npu_compat.fusion import recognise

        while _postponed:
            _postponed.popitem()[1]()
        if capture.is_capturing():  # A trace runs operators on the card, and the graph would record them.
            return NotImplemented
        self._traces += 1
        if (variant := recognise.variant(self, arguments)) is None:
            return NotImplemented
        self.variants = (*self.variants, variant)
        return NotImplemented if (result := variant(*arguments)) is MISS else result

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies the classes of ``__main__`` with their closures. The copy needs nothing of ours."""
        return type(None), ()


def _is_on_card(value: Any) -> bool:
    if type(value) is tuple:  # The function takes *args.
        value = value[0] if value else None
    return issubclass(type(value), torch.Tensor) and not (value.is_cpu or value.is_meta)


def definition_of(function: Any) -> Definition | None:
    return _DEFINITIONS.get(function) if type(function) is FunctionType else None


def original_of(function: Any) -> Any:
    return found.function if (found := definition_of(function)) else function


def forget() -> None:
    """Drop every variant, so that a wrapper which someone still holds follows the kinds that are enabled now."""
    _postponed.clear()
    for each in list(_DEFINITIONS.values()):
        each.variants = ()


def parameters_of(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...], str | None, str | None]:
    """The names of the positional and the keyword-only parameters, then those of ``*args`` and ``**kwargs``."""
    names = iter(code.co_varnames)
    positional, keyword = (tuple(next(names) for _ in range(n)) for n in (code.co_argcount, code.co_kwonlyargcount))
    rest, more = (
        next(names) if code.co_flags & flag else None for flag in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS)
    )
    return positional, keyword, rest, more


@functools.cache
def _wrapper_code(parameters: tuple[Any, ...], free_names: tuple[str, ...]) -> CodeType:
    positional, keyword, rest, more = parameters
    tail = [f"**{more}"] if more else []
    declared = [*positional, *([f"*{rest}"] if rest else ["*"] if keyword else []), *keyword, *tail]
    passed = [*positional, *([f"*{rest}"] if rest else []), *(f"{name}={name}" for name in keyword), *tail]
    flat = ", ".join([*positional, *keyword, *filter(None, (rest, more))])
    # It is all on one line, so that a traceback shows the first line of the original for it.
    source = (
        f"lambda _original_, _is_compiling_, _fused_, {''.join(f'{name}, ' for name in free_names)}: "
        f"lambda {', '.join(declared)}: [{', '.join(free_names)}] if False else "
        f"_original_({', '.join(passed)}) if _is_compiling_() or _fused_ is None "
        f"or (_result_ := _fused_({flat})) is NotImplemented else _result_"
    )
    return next(each for each in eval(source).__code__.co_consts if isinstance(each, CodeType))


def _wrapper_of(function: FunctionType, name: str, kind: str) -> FunctionType:
    """A function with the parameters, globals and closure of the original.

    TorchScript reads the source of ``__wrapped__``, but looks its names up in the wrapper. Each wrapper has a code
    object of its own, since dynamo limits how often one is compiled.
    """
    theirs, definition = function.__code__, Definition(function, name, kind)
    code = _wrapper_code(parameters_of(theirs), theirs.co_freevars).replace(
        co_name=theirs.co_name, co_filename=theirs.co_filename, co_firstlineno=theirs.co_firstlineno
    )
    ours = {"_original_": function, "_is_compiling_": torch.compiler.is_compiling, "_fused_": definition}
    cells = dict(zip(theirs.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[each] if each in cells else CellType(ours[each]) for each in code.co_freevars)
    wrapper = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    wrapper.__kwdefaults__ = function.__kwdefaults__
    _DEFINITIONS[functools.update_wrapper(wrapper, function)] = definition  # type: ignore[index]
    return wrapper


def _put_back(owner: object, name: str, wrapper: FunctionType, original: FunctionType) -> None:
    if getattr(owner, name, None) is wrapper:
        setattr(owner, name, original)


class Wrappers:
    """Puts the wrappers of one patch in place. Undoing leaves alone whatever has replaced one since."""

    def __init__(self, edits: Edits, kind: str) -> None:
        self._edits, self._kind = edits, kind
        self._of_functions: dict[FunctionType, FunctionType] = {}

    def wrap_forward(self, cls: type) -> None:
        if definition_of(function := vars(cls)["forward"]) is None:
            wrapper = _wrapper_of(function, f"{cls.__module__}.{cls.__qualname__}", self._kind)
            type.__setattr__(cls, "forward", wrapper)
            self._edits.on_undo(functools.partial(_put_back, cls, "forward", wrapper, function))

    def wrap_global(self, space: dict[str, Any], name: str) -> None:
        if definition_of(function := space[name]) is None:
            wrapper = space[name] = self._wrapper(function)
            self._edits.on_undo(lambda: space.get(name) is wrapper and space.update({name: function}))
            # pickle requires the name in the function's own module to give the same object.
            if function.__globals__.get(function.__name__) is function:
                self.wrap_global(function.__globals__, function.__name__)

    def wrap_cell(self, cell: CellType) -> None:
        if definition_of(function := cell.cell_contents) is None:
            wrapper = cell.cell_contents = self._wrapper(function)
            self._edits.on_undo(functools.partial(_put_back, cell, "cell_contents", wrapper, function))

    def postpone(self, key: Hashable, action: Callable[[], None]) -> None:
        """Run `action` when some definition is next traced."""
        _postponed[key] = action

    def _wrapper(self, function: FunctionType) -> FunctionType:
        if function not in self._of_functions:
            name = f"{function.__module__}.{function.__qualname__}"
            self._of_functions[function] = _wrapper_of(function, name, self._kind)
        return self._of_functions[function]
