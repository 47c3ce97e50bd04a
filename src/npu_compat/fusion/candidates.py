"""Picks the functions that get a stub, from the names in their bytecode. A name alone never fuses anything."""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_globals

from npu_compat.core.edits import Edits
from npu_compat.fusion import classes
from npu_compat.fusion.kinds import GATED_MLP, NORM, ROTARY
from npu_compat.fusion.stubs import Stubs, inner_codes, original_code

_REDUCTIONS, _ROOTS = frozenset({"mean", "sum"}), frozenset({"rsqrt", "sqrt"})
_NORM = re.compile(r"rms|norm(?!al)", re.IGNORECASE)
ACTIVATION = re.compile(r"(^|_)act(_|\d|$)|act_?fn|activation|nonlin|silu|swish|gelu|glu", re.IGNORECASE)
_GATED_CLASS = re.compile(r"mlp|feed_?forward|ffn|glu|gated|expert", re.IGNORECASE)
_ROTARY = re.compile(r"rotary|(^|_)rope(_|$|\d)|apply_?rot", re.IGNORECASE)
_APPLIES_ROTARY = re.compile(r"apply\w*(rot|rope)|rope_apply", re.IGNORECASE)
# Our stand-ins have other packages' names, and call the fused operators themselves.
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# A longer forward is a block or a whole model.
_MOST_NAMES = 24
_MOST_DECORATORS = 8


def watch(edits: Edits, kind: str) -> None:
    find = functools.partial(_FINDERS[kind], Stubs(edits, kind))
    classes.watch(edits, _again_at_first_instance(edits, find) if kind == ROTARY else find)


def _again_at_first_instance(edits: Edits, find: Callable[[type[nn.Module]], None]) -> Callable[..., None]:
    """Visits a class again when an instance is built, for the rotary functions that are defined below the class.

    That is before any forward pass. A function that got its stub during one would differ in the recomputation.
    """
    waiting: set[int] = set()  # If an id is used again, another class merely gets a needless visit.

    def visit(cls: type[nn.Module]) -> None:
        waiting.add(id(cls))
        find(cls)

    def on_registration(module: nn.Module, name: str, value: object) -> None:
        if torch.compiler.is_compiling():  # Slicing a ModuleList registers modules, and dynamo cannot trace this hook.
            return
        for cls in type(module).__mro__ + type(value).__mro__:  # A child may have no parameters of its own.
            if id(cls) in waiting:
                waiting.discard(id(cls))
                classes.visit_safely(find, cls)

    for part in ("parameter", "buffer", "module"):
        edits.on_undo(getattr(module_globals, f"register_module_{part}_registration_hook")(on_registration).remove)
    return visit


def _undecorated(value: Any) -> FunctionType | None:
    """The user's function inside any decorators. Reading ``vars`` runs none of the user's code."""
    if type(value) in (staticmethod, classmethod):
        value = value.__func__
    for _ in range(_MOST_DECORATORS):
        if type(value) is not FunctionType:
            return None
        if "__wrapped__" not in vars(value):
            package = str(value.__globals__.get("__name__")).partition(".")[0]
            return (
                None if package in classes.NOT_MODELS or value.__code__.co_filename.startswith(_OUR_FOLDER) else value
            )
        value = vars(value)["__wrapped__"]
    return None


def _functions_in(values: Iterable[Any]) -> Iterator[FunctionType]:
    return filter(None, map(_undecorated, list(values)))


def _forward_and_helpers(cls: type[nn.Module]) -> list[FunctionType]:
    """The class's own forward, then the methods and global functions that it names."""
    forward = _undecorated(vars(cls).get("forward"))
    if forward is None:
        return []
    names = original_code(forward).co_names
    if len(names) > _MOST_NAMES:
        return []
    spaces = [forward.__globals__, *(vars(base) for base in cls.__mro__ if base not in (nn.Module, object))]
    return [forward, *_functions_in(space[name] for space in spaces for name in names if name in space)]


def _name_of(definition: type | FunctionType) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def _find_norm(stubs: Stubs, cls: type[nn.Module]) -> None:
    functions = _forward_and_helpers(cls)
    if not functions:
        return
    codes = [original_code(function) for function in functions]
    names = {name for code in codes for name in code.co_names}
    has_half_power = any(0.5 in code.co_consts or -0.5 in code.co_consts for code in codes)
    is_spelt_out = names & _REDUCTIONS and (names & _ROOTS or has_half_power)
    # The formula of a class that is named for a norm may be in a function that only its instances hold.
    is_named_so = _NORM.search(cls.__name__) and names.isdisjoint(("layer_norm", "super"))
    if is_spelt_out or is_named_so:
        stubs.add(functions[0], _name_of(cls))


@functools.cache
def _multiply_instruction() -> bytes:
    """The bytecode of ``a * b``, which differs between versions of Python."""
    code = (lambda a, b: a * b).__code__
    offset = next(each.offset for each in dis.get_instructions(code) if each.opname.startswith("BINARY"))
    return code.co_code[offset : offset + 2]


def _find_gated_mlp(stubs: Stubs, cls: type[nn.Module]) -> None:
    functions = _forward_and_helpers(cls)
    codes = [original_code(function) for function in functions]
    names = {name for code in codes for name in code.co_names}
    has_product = "mul" in names or any(_multiply_instruction() in code.co_code for code in codes)
    has_activation = "sigmoid" in names or any(map(ACTIVATION.search, names))
    if has_product and (has_activation or _GATED_CLASS.search(cls.__name__)):
        stubs.add(functions[0], _name_of(cls))


def _is_rotary(code: CodeType) -> bool:
    """Whether it takes a cosine and a sine, or is named for rotary embedding and does not make the tables."""
    parameters = code.co_varnames[: code.co_argcount]
    if len(parameters) < 2 or parameters[0] == "config":
        return False
    if parameters[0] in ("self", "cls"):
        return bool(_APPLIES_ROTARY.search(code.co_name))
    joined = " ".join(parameters)
    return ("cos" in joined and "sin" in joined) or (_names_rotary(code.co_name) and "arange" not in code.co_names)


@functools.lru_cache(maxsize=4096)
def _names_rotary(name: str) -> bool:
    return bool(_ROTARY.search(name))


def _find_rotary(stubs: Stubs, cls: type[nn.Module]) -> None:
    """Looks through the file of a class with a forward."""
    outermost = vars(cls).get("forward")
    forward = _undecorated(outermost)
    if forward is None:
        return
    space = forward.__globals__
    functions = [*_functions_in(space.values()), *_functions_in(vars(cls).values())]
    for value in list(space.values()):  # diffusers keeps attention in plain classes, which it calls processors.
        if type(value) is type and vars(value).get("__module__") == cls.__module__ and nn.Module not in value.__mro__:
            functions += _functions_in(vars(value).values())
    # Hugging Face's `kernels` turns a rotary function into a module, whose forward holds it in a closure.
    for cell in forward.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is still empty.
            functions += _functions_in([cell.cell_contents])
    # FLUX's layers import a function `attention`, which calls the rotary function of its own file.
    for function in list(functions):
        names = filter(_names_rotary, original_code(function).co_names)
        functions += _functions_in(map(function.__globals__.get, names))
    for function in functions:
        if _is_rotary(original_code(function)):
            stubs.add(function, _name_of(function))
        else:
            for nested in filter(_is_rotary, inner_codes(original_code(function))):
                stubs.add_nested(function, nested)


_FINDERS = {NORM: _find_norm, GATED_MLP: _find_gated_mlp, ROTARY: _find_rotary}
