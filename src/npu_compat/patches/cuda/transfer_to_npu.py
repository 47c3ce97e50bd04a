"""Keeps Huawei's transfer_to_npu from patching torch a second time."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.table import Conflict

_MODULE = "torch_npu.contrib.transfer_to_npu"
_LINE = "`from torch_npu.contrib import transfer_to_npu`"


class _Empty:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == _MODULE else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        routes.fallback(
            "changed",
            "transfer_to_npu",
            f"transfer_to_npu was not loaded, since npu_compat does its job. Remove the line {_LINE}, "
            "and unset TORCH_TRANSFER_TO_NPU if it is set.",
        )


def apply(edits: Edits) -> None:
    if _MODULE in sys.modules:
        raise Conflict(
            "transfer_to_npu has already changed torch in ways that cannot be undone, and npu_compat replaces it. "
            f"Remove the line {_LINE}{_importers()} (or unset TORCH_TRANSFER_TO_NPU), or import npu_compat before it."
        )
    finder = _Empty()
    sys.meta_path.insert(0, finder)

    def withdraw() -> None:
        sys.meta_path = [other for other in sys.meta_path if other is not finder]
        if sys.modules.pop(_MODULE, None):
            vars(sys.modules["torch_npu.contrib"]).pop("transfer_to_npu", None)

    edits.on_undo(withdraw)


def _importers() -> str:
    namespaces = [
        getattr(module, "__dict__", {}) for name, module in list(sys.modules.items()) if "torch_npu" not in name
    ]
    files = [space.get("__file__") for space in namespaces if space.get("transfer_to_npu") is sys.modules[_MODULE]]
    return f" from {', '.join(filter(None, files))}" if any(files) else ""
