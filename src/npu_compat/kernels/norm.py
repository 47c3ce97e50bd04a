"""RMS norm."""

import functools
from typing import Any

import torch
from torch import Tensor

from npu_compat.kernels import announce_unfused, is_fusable
from npu_compat.kernels.gradients import differentiable_gradients, needs_own_backward
from npu_compat.kernels.precision import cast, upcast


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if (result := fused_rms_norm(x, weight, eps=eps, dtype=x.dtype)) is not None:
        return result
    announce_unfused("npu_rms_norm", x)
    return _plain(x, weight, eps)


def fused_rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float, dtype: torch.dtype) -> Tensor | None:
    """The norm over the last dimension as `dtype`, or None if the operator does not take these tensors."""
    if not (is_fusable(x) and x.dim() and (weight is None or (is_fusable(weight) and weight.shape == x.shape[-1:]))):
        return None
    # The operator computes in float32, and rounds once to the dtype of its input.
    rows = x if x.dtype == dtype else cast(x, torch.float32)
    if weight is None:
        weight = rows.new_ones(rows.shape[-1])
    elif weight.dtype != rows.dtype:
        weight = cast(weight, torch.float32)
    has_other_rank = not 2 <= x.dim() <= 8  # From op-plugin's manual for npu_rms_norm.
    if has_other_rank:
        rows = rows.reshape(-1, x.shape[-1])
    if needs_own_backward(rows, weight):
        result = _RmsNorm.apply(rows, weight, eps)
    else:
        result = torch.ops.npu.npu_rms_norm(rows, weight, eps)[0]
    return cast(result.view(x.shape) if has_other_rank else result, dtype)


def _plain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = upcast(x)
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        result, reciprocal_rms = torch.ops.npu.npu_rms_norm(x, weight, eps)
        ctx.eps = eps
        ctx.save_for_backward(x, weight, reciprocal_rms)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, reciprocal_rms = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *differentiable_gradients(functools.partial(_plain, eps=ctx.eps), grad, x, weight), None
        return *torch.ops.npu.npu_rms_norm_backward(grad, x, weight, reciprocal_rms), None
