"""A custom operator's Python kernel for CUDA also serves the NPU, unless that has its own."""

from __future__ import annotations

from typing import Any

import torch
from torch._library.custom_ops import OPDEFS

from npu_compat.core.callers import IS_APPLICATION
from npu_compat.core.edits import Edits
from npu_compat.patches.devices.translation import to_npu
from npu_compat.torch_internals import registry

_NPU_KEYS = {f"{layer}CUDA": f"{layer}PrivateUse1" for layer in ("", "Autograd", "Autocast")}


def apply(edits: Edits) -> None:
    edits.wrap_with(torch.library.CustomOpDef, "register_kernel", _register_kernel)
    edits.wrap_with(torch.library.Library, "impl", _impl)
    for earlier in list(OPDEFS.values()):  # These were defined before the layer was on.
        registry.share_cuda_kernel(earlier)


def _register_kernel(original: Any, self: Any, device_types: Any, *args: Any, **kwargs: Any) -> Any:
    kinds = [device_types] if isinstance(device_types, str) else device_types
    if kinds and "cuda" in kinds and "npu" not in self._backend_fns:
        device_types = list(dict.fromkeys(map(to_npu, kinds)))
    return original(self, device_types, *args, **kwargs)


def _impl(original: Any, self: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
    original(self, op_name, fn, dispatch_key, **options)
    key = _NPU_KEYS.get(dispatch_key or self.dispatch_key)
    if key is None or self.ns == "aten" or not IS_APPLICATION[getattr(fn, "__module__", None)]:
        return
    name = (op_name if isinstance(op_name, str) else op_name.name()).rpartition("::")[2]
    registry.add_to_library(self, name, key, fn, options.get("with_keyset", False))
