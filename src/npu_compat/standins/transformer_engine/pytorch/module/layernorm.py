"""The two norms as layers of their own. Their result has the weight's dtype, or autocast's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from npu_compat.kernels.precision import autocast_dtype, cast
from npu_compat.standins.norms import as_shape

from .base import WithExtraState, factory_options, is_meta, norm


class _Norm(WithExtraState):
    _parameter_names: tuple[str, ...]
    weight: Tensor

    def __init__(
        self,
        normalized_shape: Any = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
        sm_margin: Any = 0,
    ) -> None:
        """`hidden_size` is the older name of the shape. `sm_margin` leaves part of an NVIDIA card free."""
        super().__init__()
        if (normalized_shape is None) == (hidden_size is None):
            raise RuntimeError(f"{type(self).__name__} needs either normalized_shape or hidden_size")
        self.eps, self.sequence_parallel, self.zero_centered_gamma = eps, sequence_parallel, zero_centered_gamma
        shape = as_shape(hidden_size if normalized_shape is None else normalized_shape)
        for name in self._parameter_names:
            setattr(self, name, nn.Parameter(torch.empty(shape, **factory_options(device, params_dtype or dtype))))
        self.reset_parameters(defer_init=is_meta(device))

    def reset_parameters(self, defer_init: bool | None = None) -> None:
        if defer_init:
            return
        for name in self._parameter_names:
            if getattr(self, name).is_meta:
                setattr(self, name, nn.Parameter(torch.empty_like(getattr(self, name), device="cuda")))
            parameter = getattr(self, name)
            nn.init.constant_(parameter, float(name == "weight" and not self.zero_centered_gamma))
            if self.sequence_parallel is not None:
                parameter.sequence_parallel = self.sequence_parallel

    def forward(self, input: Tensor) -> Tensor:
        x = cast(input, autocast_dtype(input) or self.weight.dtype)
        bias = self.bias if "bias" in self._parameter_names else None
        return norm(x, self.weight, bias, self.eps, self.zero_centered_gamma)  # type: ignore[arg-type]


class LayerNorm(_Norm):
    _parameter_names = ("weight", "bias")


class RMSNorm(_Norm):
    _parameter_names = ("weight",)
