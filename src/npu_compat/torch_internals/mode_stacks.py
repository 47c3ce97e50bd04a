"""Questions about torch's modes that a fused layer asks at every call, so they must be cheap."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext

_C: Any = torch._C
_NOTHING = contextlib.nullcontext()

count_function_modes = _C._len_torch_function_stack


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Hides the operators in the block from dispatch modes. Saved-tensor hooks still apply."""
    return _python_dispatch._disable_current_modes() if _C._len_torch_dispatch_stack() else _NOTHING


def are_functions_intercepted() -> bool:
    """Whether a TorchFunctionMode may change what torch's functions do. A default device changes only factories."""
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())
