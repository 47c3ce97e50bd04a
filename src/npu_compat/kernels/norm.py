"""RMS norm."""

import functools
from typing import Any

import torch
from torch import Tensor

from npu_compat.kernels import announce_unfused, is_fusable
from npu_compat.kernels.gradients import differentiable_gradients, needs_own_backward
from npu_compat.kernels.precision import cast, upcast
from npu_compat.torch_internals import backward

RANKS = range(2, 9)  # From op-plugin's manual for npu_rms_norm.


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if torch.jit.is_tracing():  # A trace can neither save an autograd function nor export torch_npu's operator.
        return plain_rms_norm(x, weight, eps)
    if (result := fused_rms_norm(x, weight, eps=eps, dtype=x.dtype)) is not None:
        return result
    announce_unfused("npu_rms_norm", x)
    return plain_rms_norm(x, weight, eps)


def fused_rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float, dtype: torch.dtype) -> Tensor | None:
    """The norm over the last dimension as `dtype`, or None if the operator does not take these tensors."""
    if not (is_fusable(x) and x.dim() and (weight is None or (is_fusable(weight) and weight.shape == x.shape[-1:]))):
        return None
    return normalize(x, weight, eps=eps, dtype=dtype)


def normalize(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float,
    dtype: torch.dtype,
    formula_saves: tuple[bool, ...] | None = None,
) -> Tensor | None:
    """As `fused_rms_norm`, for a caller that knows the tensors' types, devices, dtypes and widths to fit.

    `formula_saves` says whether the code that this call replaces saves x and the weight themselves for backward. A
    program may overwrite one that it does not save, as in ``x += f(norm(x))``, so the operator saves a copy of that.
    """
    if not x.numel():
        return None
    # The operator computes in float32, and rounds once to the dtype of its input.
    rows = x if x.dtype is dtype else cast(x, torch.float32)
    scale = rows.new_ones(rows.shape[-1]) if weight is None else weight
    if scale.dtype is not rows.dtype:
        scale = cast(scale, torch.float32)
    needs_backward = needs_own_backward(rows, scale)
    if needs_backward and formula_saves is not None:
        # The formula saves them only for the gradient of x.
        if rows is x and not (x.requires_grad and formula_saves[0]):
            rows = x.clone(memory_format=torch.contiguous_format)
        if scale is weight and not (x.requires_grad and formula_saves[1]):
            scale = scale.clone()
    has_other_rank = x.dim() not in RANKS
    if has_other_rank:
        rows = rows.reshape(-1, x.shape[-1])
    result = _RmsNorm.apply(rows, scale, eps) if needs_backward else torch.ops.npu.npu_rms_norm(rows, scale, eps)[0]
    if has_other_rank:
        result = result.view(x.shape)
    return result if result.dtype is dtype else result.to(dtype)


def plain_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    wide = upcast(x)
    out = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return cast(out if weight is None else out * weight, x.dtype)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        result, reciprocal_rms = torch.ops.npu.npu_rms_norm(x, weight, eps)
        ctx.eps = eps
        ctx.save_for_backward(x, weight, reciprocal_rms)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, reciprocal_rms = backward.saved_tensors(ctx)
        if torch.is_grad_enabled():
            return *differentiable_gradients(functools.partial(plain_rms_norm, eps=ctx.eps), grad, x, weight), None
        return *torch.ops.npu.npu_rms_norm_backward(grad, x, weight, reciprocal_rms), None
