"""Fused layers on torch_npu's operators: one file for each, with the plain formula beside it."""

import torch

from npu_compat.ascend import chips
from npu_compat.core import routes

# op-plugin's manuals give these dtypes for npu_rms_norm, npu_rotary_mul and npu_swiglu.
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def can_fuse(operator: str, x: torch.Tensor, fits: bool = True) -> bool:
    if x.numel() and fits and x.dtype in DTYPES and chips.is_on_fusing_card(x):
        return True
    if x.numel() and not x.is_cpu:
        why = f"{operator} does not take this chip, dtype or shape, so several ordinary operators do its work."
        routes.fallback("unfused", operator, why)
    return False
