"""Forms of operators for which torch_npu has no working kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import registry

_aten = torch.ops.aten


def apply(edits: Edits) -> None:
    kernels: dict[Any, Any] = {
        _aten.conj_physical_.default: _conjugate_in_place,
        _aten.mode.values: _mode_into,
        _aten.nanmean.out: _nanmean_into,
    }
    for operator, kernel in kernels.items():
        if not registry.has_kernel(operator, registry.NPU):
            registry.replace(edits, operator, kernel)


def _conjugate_in_place(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor.imag.neg_()
    return tensor


def _mode_into(
    tensor: Tensor, dim: int = -1, keepdim: bool = False, *, values: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor]:
    for out, result in zip((values, indices), torch.mode(tensor, dim, keepdim), strict=True):
        out.resize_(result.shape).copy_(result)
    return values, indices


def _nanmean_into(tensor: Tensor, *args: Any, dtype: torch.dtype | None = None, out: Tensor) -> Tensor:
    mean = torch.nanmean(tensor, *args, dtype=dtype or out.dtype)
    return out.resize_(mean.shape).copy_(mean)
