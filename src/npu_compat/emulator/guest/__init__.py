"""The emulator's part inside an emulated process, where it is the top-level package ``npu_compat_emulator``.

It never imports npu_compat, so its imports are relative. Every Python of a session reads this file at start-up,
so all else waits for torch_npu.
"""

from __future__ import annotations

import os
import sys

from . import packages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def start() -> None:
    """Make torch_npu importable, and have it get its kernels when it is imported."""
    if not os.environ.get("NPU_COMPAT_EMULATED"):
        return
    sys.path += packages.cached_folders(os.environ.get(packages.CACHE_VARIABLE), sys.path)
    sys.meta_path.insert(0, _AfterTorchNpu())


class _AfterTorchNpu:
    """Changes the innermost loader, so the kernels are in place before any other import hook hears of torch_npu."""

    def __init__(self) -> None:
        self._asking = False  # Python imports one module in one thread at a time.

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch_npu" or self._asking:
            return None
        self._asking = True
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._asking = False
        if spec is not None and spec.origin is not None:
            # A loader that stands in front of another passes the look-up of this method on to it.
            method = getattr(spec.loader, "get_code", None)
            _install_after(getattr(method, "__self__", spec.loader))
        return spec


def _install_after(loader: Any) -> None:
    execute = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        del loader.exec_module
        execute(module)
        from . import registration

        registration.install()

    loader.exec_module = exec_module
