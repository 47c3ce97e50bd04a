"""Tells a library's own function from one that somebody has put in its place.

A shortcut that skips a call must not skip a patch. `functools.wraps` copies a function's name and module, but never its
globals, so the globals say who wrote it.
"""

from __future__ import annotations

from types import BuiltinFunctionType
from typing import Any


def is_defined_in(function: Any, *packages: str) -> bool:
    """Whether the function, and each function that it wraps, is compiled code or belongs to these packages or to us."""
    if isinstance(function, BuiltinFunctionType):
        return True
    module = getattr(function, "__globals__", {}).get("__name__", "")
    if module.partition(".")[0] not in (*packages, "npu_compat"):
        return False
    return not hasattr(function, "__wrapped__") or is_defined_in(function.__wrapped__, *packages)


def is_unpatched(owner: Any, name: str, package: str) -> bool:
    """Whether this attribute of a module or class is still the package's function of that name."""
    function = getattr(owner, name, None)
    return is_defined_in(function, package) and getattr(function, "__name__", None) == name
