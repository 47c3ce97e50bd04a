"""Serves requests for Liger's kernels where the installed Liger cannot run them.

Liger's norm, rotary and MLP kernels have their equals in our fusions, which are on already. What a request adds is the
loss without logits. Only the functions that make a request are replaced, and the rest of Liger stays as it is.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from npu_compat.core import hardware
from npu_compat.core.edits import Edits
from npu_compat.core.import_watch import DelegatingFinder, InterposedLoader
from npu_compat.core.installed import has_folder, has_triton_ascend
from npu_compat.core.table import Skip

_PACKAGE = "liger_kernel.transformers"
_MODULES = (_PACKAGE, f"{_PACKAGE}.monkey_patch")


def serve(edits: Edits) -> None:
    has_backend = has_triton_ascend() and has_folder("liger_kernel", "ops/backends/_ascend")
    if has_backend and not hardware.is_emulated():
        raise Skip("Liger runs its own Ascend kernels")
    from npu_compat.integrations.liger import requests

    folder = sys.modules["liger_kernel"].__path__[0]
    finder = _Finder(edits, lambda: requests.functions(edits, os.path.join(folder, "transformers", "monkey_patch.py")))
    finder.install()
    edits.on_undo(finder.withdraw)
    for name in _MODULES:
        if name in sys.modules:
            finder.replace_requests(sys.modules[name])


class _Finder(DelegatingFinder):
    """Lets Liger's two modules load as far as they can, which without Triton is not far, and then adds the requests."""

    def __init__(self, edits: Edits, make_requests: Callable[[], dict[str, Any]]) -> None:
        super().__init__()
        self._edits, self._make_requests = edits, make_requests
        self._requests: dict[str, Any] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = self.ask_others(name, path) if name in _MODULES and not self.is_asking(name) else None
        if spec is not None:
            spec.loader = InterposedLoader(spec.loader, self._execute)  # type: ignore[assignment]
        return spec

    def replace_requests(self, module: ModuleType) -> None:
        self._requests = self._requests or self._make_requests()
        for name, value in self._requests.items():
            self._edits.set(module, name, value)

    def _execute(self, module: ModuleType, run: Callable[[], None]) -> None:
        try:
            run()
        except Exception as error:
            module.__getattr__ = _explaining(module.__name__, f"{type(error).__name__}: {error}")  # type: ignore[method-assign]
            self._edits.on_undo(lambda: sys.modules.pop(module.__name__, None))
        self.replace_requests(module)


def _explaining(module: str, cause: str) -> Callable[[str], Any]:
    def missing(name: str) -> Any:
        if name == "AutoLigerKernelForCausalLM":  # It needs nothing of Liger but the requests.
            return getattr(importlib.import_module(f"{_PACKAGE}.auto_model"), name)
        if not name.lower().startswith("liger"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        raise ImportError(
            f"{module}.{name} is not available, because Liger does not load here ({cause}). npu_compat serves only "
            "`use_liger_kernel`, `apply_liger_kernel_to_*` and AutoLigerKernelForCausalLM. Write the layer in plain "
            "PyTorch, which npu_compat fuses, or install triton-ascend."
        )

    return missing
