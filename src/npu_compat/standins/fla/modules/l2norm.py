"""Scales the last dimension to unit length."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from npu_compat.kernels.recurrent import norms


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    dtype = output_dtype or x.dtype
    return norms.l2_norm(x.to(torch.promote_types(x.dtype, dtype)), eps).to(dtype)


l2_norm = l2norm


class L2Norm(nn.Module):
    def __init__(self, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.eps, self.output_dtype = eps, output_dtype

    def forward(self, x: Tensor) -> Tensor:
        return l2norm(x, self.eps, self.output_dtype)
