"""Picks the functions that are worth tracing, from the names in their bytecode. A name alone never fuses anything."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from npu_compat.fusion import definition
from npu_compat.fusion.classes import NOT_MODELS
from npu_compat.fusion.definition import GATED_MLP, NORM, ROTARY, Wrappers

_REDUCTIONS, _ROOTS = frozenset({"mean", "sum"}), frozenset({"rsqrt", "sqrt"})
_NORM = re.compile(r"rms|norm(?!al)", re.IGNORECASE)
_ACTIVATION = re.compile(r"(^|_)act(_|$)|act_?fn|activation|nonlin|silu|swish|gelu|glu|sigmoid", re.IGNORECASE)
_ROTARY = re.compile(r"rotary|(^|_)rope(_|$|\d)|apply_?rot", re.IGNORECASE)
_GATED_CLASS = re.compile(r"mlp|feed_?forward|ffn|glu|gated|expert", re.IGNORECASE)
# Our stand-ins call the fused operators themselves.
_STAND_INS = ("flash_attn", "xformers")
# A longer forward is a block or a whole model, which the tracer would refuse.
_MOST_NAMES = 24


def _multiply_instruction() -> bytes:
    """The bytecode of ``a * b``, which differs between versions of Python."""
    code = (lambda a, b: a * b).__code__
    offset = next(each.offset for each in dis.get_instructions(code) if each.opname.startswith("BINARY"))
    return code.co_code[offset : offset + 2]


_MULTIPLY = _multiply_instruction()


def _forward_and_helpers(cls: type[nn.Module]) -> list[FunctionType]:
    """The class's own forward, then the methods and global functions that it names."""
    forward = definition.original_of(vars(cls).get("forward"))
    if not isinstance(forward, FunctionType) or len(names := forward.__code__.co_names) > _MOST_NAMES:
        return []
    spaces = [forward.__globals__, *(vars(base) for base in cls.__mro__ if base not in (nn.Module, object))]
    named = (space[name] for space in spaces for name in names if name in space)
    functions = (each.__func__ if type(each) is staticmethod else each for each in named)
    return [forward, *(each for each in functions if type(each) is FunctionType)]


def _find_norm(wrappers: Wrappers, cls: type[nn.Module]) -> None:
    functions = _forward_and_helpers(cls)
    names = {name for function in functions for name in function.__code__.co_names}
    has_root = names & _ROOTS or any(0.5 in (c := f.__code__.co_consts) or -0.5 in c for f in functions)
    is_spelt_out = names & _REDUCTIONS and has_root
    # The formula of a class that is named for a norm may be in a function that only its instances hold.
    if is_spelt_out or (functions and _NORM.search(cls.__name__) and names.isdisjoint(("layer_norm", "super"))):
        wrappers.wrap_forward(cls)


def _find_gated_mlp(wrappers: Wrappers, cls: type[nn.Module]) -> None:
    codes = [function.__code__ for function in _forward_and_helpers(cls)]
    if any(_MULTIPLY in code.co_code or "mul" in code.co_names for code in codes):
        has_activation = any(_ACTIVATION.search(name) for code in codes for name in code.co_names)
        if has_activation or _GATED_CLASS.search(cls.__name__):
            wrappers.wrap_forward(cls)


def _is_rotary_candidate(function: Any) -> bool:
    """It takes a cosine and a sine, or is named for rotary embedding and does not make the tables."""
    if type(function) is not FunctionType or (code := function.__code__).co_argcount < 2:
        return False
    parameters = " ".join(code.co_varnames[: code.co_argcount])
    has_tables = "cos" in parameters and "sin" in parameters
    if not (has_tables or (_ROTARY.search(code.co_name) and "arange" not in code.co_names)):
        return False
    package = str(function.__module__).partition(".")[0]
    return package not in NOT_MODELS and package not in _STAND_INS and not parameters.startswith(("self ", "config "))


def _find_rotary(wrappers: Wrappers, cls: type[nn.Module]) -> None:
    """Wraps the rotary functions that the file of a class with a forward defines or imports."""
    if type(forward := vars(cls).get("forward")) is not FunctionType:
        return
    if (space := getattr(inspect.unwrap(forward), "__globals__", None)) is not None:
        _find_rotary_in(wrappers, space)
        wrappers.postpone(id(space), functools.partial(_find_rotary_in, wrappers, space))  # For those further down.
    # Hugging Face's `kernels` turns a rotary function into a module, whose forward holds it in a closure.
    for cell in () if hasattr(forward, "__wrapped__") else forward.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is still empty.
            if _is_rotary_candidate(cell.cell_contents):
                wrappers.wrap_cell(cell)


def _find_rotary_in(wrappers: Wrappers, space: dict[str, Any]) -> None:
    for name, value in list(space.items()):
        if type(value) is FunctionType and _is_rotary_candidate(value):
            wrappers.wrap_global(space, name)


FINDERS: dict[str, Callable[[Wrappers, type[nn.Module]], None]] = {
    NORM: _find_norm,
    GATED_MLP: _find_gated_mlp,
    ROTARY: _find_rotary,
}
