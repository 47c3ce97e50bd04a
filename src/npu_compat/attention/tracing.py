"""Keeps torch.compile out of code whose work depends on values read from the card."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_traced(function: _Function) -> _Function:
    """As ``torch.compiler.disable``, which imports the whole compiler as soon as it decorates anything."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return cast(_Function, run)
