"""RMS norm, under the names of flash-attn's CUDA extension."""

from typing import Any

import torch
from torch import Tensor

from .._norm import DropoutAddNorm, Norm, dropout_add_norm_function, normalised

dropout_add_rms_norm = dropout_add_norm_function("dropout_add_rms_norm", __name__, is_rms=True)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return normalised(x, weight, None, epsilon, True, x.dtype)


class RMSNorm(Norm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, device: Any = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(hidden_size, eps, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class DropoutAddRMSNorm(DropoutAddNorm):
    _has_bias = False
    _function = staticmethod(dropout_add_rms_norm)
