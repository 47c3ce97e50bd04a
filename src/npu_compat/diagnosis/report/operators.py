"""Counts the operators that torch_npu itself sends to the CPU, in any namespace.

Its own warning cannot be counted: C++ prints it straight to stderr, and only once for each operator.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from typing import Any

import torch

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.torch_internals.observers import FallbackObserver


def _count(operator: str) -> None:
    routes.fallback("cpu", operator, f"the NPU has no kernel for {operator}, so torch_npu runs it on the CPU.")


def count_cpu_fallbacks(edits: Edits) -> None:
    """Only operators that leave the card anyway are watched, so no fast path is slowed."""
    observer = FallbackObserver(edits, _count)

    def then_watching(register: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = register(*args, **kwargs)
        observer.watch_new_operators()
        return result

    observer.watch_new_operators()
    # A library adds CPU kernels in one of three ways: as a shared object, as an extension module, or from Python.
    edits.wrap_with(type(torch.ops), "load_library", then_watching)
    edits.wrap_with(ExtensionFileLoader, "exec_module", then_watching)
    edits.wrap_with(torch.library.Library, "impl", then_watching)
