"""Makes a wrapper show the parameters of the function that it stands for."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def wraps(original: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """As ``functools.wraps``, and for ``inspect.getfullargspec`` too, which does not follow ``__wrapped__``."""

    def decorate(wrapper: _Function) -> _Function:
        functools.update_wrapper(wrapper, original)
        is_python = isinstance(original, FunctionType) or hasattr(original, "cache_info")
        if is_python and isinstance(wrapper, FunctionType):
            import inspect  # It is slow to import, and a process without torch may never need it.

            with contextlib.suppress(ValueError):  # The original may wrap a builtin, which has no signature.
                vars(wrapper)["__signature__"] = inspect.signature(original)
        return wrapper

    return decorate
