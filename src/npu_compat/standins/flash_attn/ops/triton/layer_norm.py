"""Layer norm and RMS norm, after dropout and a residual."""

from typing import Any

import torch
from torch import Tensor

from npu_compat.kernels.precision import autocast_dtype, upcast

from ..._norm import Norm, normalised, summed


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Gives the norm; then a second one if `weight1`, the sum if `prenorm`, and two masks if `return_dropout_mask`."""
    if x1 is not None and rowscale is not None:
        raise ValueError("rowscale does not go with x1")
    total = summed([x] if x1 is None else [x, x1], residual, dropout_p, residual_in_fp32, rowscale)
    dtype = (out_dtype or x.dtype) if out is None else out.dtype
    results: list[Any] = [
        normalised(total.unrounded, upcast(gain) + 1 if zero_centered_weight else gain, shift, eps, is_rms_norm, dtype)
        for gain, shift in ((weight, bias), (weight1, bias1))
        if gain is not None
    ]
    if out is not None:
        _fill(out, results[0])
    if residual_out is not None:
        _fill(residual_out, total.unrounded)
    if prenorm:
        results.append(total.stream if residual_out is None else total.unrounded.to(residual_out.dtype))
    if return_dropout_mask:
        results += [*total.kept, None][:2]
    return results[0] if len(results) == 1 else tuple(results)


def _fill(buffer: Tensor, values: Tensor) -> None:
    buffer.detach().copy_(values.detach().reshape(buffer.shape))


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """`layer_norm_fn` with `is_rms_norm`."""
    tensors = (x, weight, bias, residual, x1, weight1, bias1)
    options = (eps, dropout_p, rowscale, prenorm, residual_in_fp32, zero_centered_weight)
    return layer_norm_fn(*tensors, *options, True, return_dropout_mask, out_dtype, out, residual_out)


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """A norm, then a linear layer in the dtype of x or of autocast."""
    dtype = autocast_dtype(x) or x.dtype
    total = summed([x], residual, 0.0, residual_in_fp32)
    out = torch.nn.functional.linear(
        normalised(total.unrounded, norm_weight, norm_bias, eps, is_rms_norm, dtype),
        linear_weight.to(dtype),
        None if linear_bias is None else linear_bias.to(dtype),
    )
    return (out, total.stream) if prenorm else out


class RMSNorm(Norm):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, False, device, dtype)
        self.drop = torch.nn.Dropout(dropout_p) if dropout_p > 0 else None
        self.zero_centered_weight = zero_centered_weight
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0 if self.zero_centered_weight else 1)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        options = (self.drop.p if self.drop is not None and self.training else 0.0, None, prenorm, residual_in_fp32)
        return rms_norm_fn(
            x, self.weight, self.bias, residual, None, None, None, self.eps, *options, self.zero_centered_weight
        )
