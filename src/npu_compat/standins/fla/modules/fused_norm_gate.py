"""A norm whose result is multiplied by a gate."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from npu_compat.kernels.precision import upcast
from npu_compat.kernels.recurrent.norms import gated_norm


def layer_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
    is_rms_norm: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The residual is added first. `prenorm` returns that sum too."""
    total = x if residual is None else upcast(x) + residual
    out = gated_norm(total, g, weight, bias, eps=eps, activation=activation, is_centered=not is_rms_norm).to(x.dtype)
    if not prenorm:
        return out
    return out, total.to(residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype)


def rms_norm_gated(*args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, Tensor]:
    return layer_norm_gated(*args, **{**kwargs, "is_rms_norm": True})


class FusedLayerNormGated(nn.Module):
    _is_rms_norm = False

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        activation: str = "swish",
        eps: float = 1e-5,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.elementwise_affine = hidden_size, elementwise_affine
        self.eps, self.activation = eps, activation
        ones = torch.ones(hidden_size, device=device, dtype=dtype)
        self.weight = nn.Parameter(ones) if elementwise_affine else None
        self.bias = nn.Parameter(torch.zeros_like(ones)) if elementwise_affine and bias else None

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        return layer_norm_gated(
            x,
            g,
            self.weight,
            self.bias,
            self.activation,
            residual,
            prenorm,
            residual_in_fp32,
            self.eps,
            self._is_rms_norm,
        )


class FusedRMSNormGated(FusedLayerNormGated):
    _is_rms_norm = True

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, False, activation, eps, device, dtype)


class FusedRMSNormSwishGate(FusedRMSNormGated):
    """The same norm under its earlier name."""
