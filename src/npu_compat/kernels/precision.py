"""Autocast chooses the inputs' dtype, and must then leave a kernel's float32 steps alone."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As `x.to(dtype)`, without the cost of that call when it would do nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def upcast(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    kind = tensor.device.type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(tensor.device.type, enabled=False) if autocast_dtype(tensor) else contextlib.nullcontext()
