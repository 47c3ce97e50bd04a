"""Counts the operators that torch_npu itself sends to the CPU.

Its own warning cannot be counted: C++ prints it straight to stderr, and only once for each operator.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip

_NPU = "PrivateUse1"
_SERVE_THE_NPU = (
    _NPU,
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)


def _operators_without_a_kernel() -> list[str]:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return [
        name
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
        if name.startswith("aten::") and not any(has_kernel(name, key) for key in _SERVE_THE_NPU)
    ]


def _counted(name: str) -> Callable[..., Any]:
    fallback = torch.library.get_kernel(name, _NPU)
    why = f"the NPU has no kernel for {name}, so torch_npu runs it on the CPU."

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = fallback.call_boxed(keys, *args, **kwargs)
        routes.fallback("cpu", name, why)
        return result

    return kernel


def count_cpu_fallbacks(edits: Edits) -> None:
    """Only operators that leave the card anyway are wrapped, so no fast path is slowed."""
    if not hasattr(torch.library, "get_kernel"):
        raise Skip("this torch has no torch.library.get_kernel; `npu-compat explain` finds the fallbacks in the log")
    library = torch.library.Library("aten", "IMPL")
    edits.on_undo(library._destroy)
    for name in _operators_without_a_kernel():
        library.impl(name.removeprefix("aten::"), _counted(name), _NPU, with_keyset=True)
