"""RMS norm."""

import functools
from typing import Any

import torch
from torch import Tensor

from npu_compat.kernels import announce_unfused, is_fusable
from npu_compat.kernels.gradients import differentiable_gradients, needs_own_backward
from npu_compat.kernels.precision import cast, upcast
from npu_compat.kernels.saved_inputs import WriteHistory, WriteWatch
from npu_compat.torch_internals import backward, modes

RANKS = range(2, 9)  # From op-plugin's manual for npu_rms_norm.


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if torch.jit.is_tracing():  # A trace can neither save an autograd function nor export torch_npu's operator.
        return _plain(x, weight, eps)
    if (result := fused_rms_norm(x, weight, eps=eps, dtype=x.dtype)) is not None:
        return result
    announce_unfused("npu_rms_norm", x)
    return _plain(x, weight, eps)


def fused_rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float, dtype: torch.dtype) -> Tensor | None:
    """The norm over the last dimension as `dtype`, or None if the operator does not take these tensors."""
    if not (is_fusable(x) and x.dim() and (weight is None or (is_fusable(weight) and weight.shape == x.shape[-1:]))):
        return None
    return normalize(x, weight, eps=eps, dtype=dtype)


def normalize(
    x: Tensor, weight: Tensor | None = None, *, eps: float, dtype: torch.dtype, writes: WriteHistory | None = None
) -> Tensor | None:
    """As `fused_rms_norm`, for a caller that knows the tensors' types, devices, dtypes and widths to fit.

    With `writes`, the caller may change x and the weight in place before the backward pass.
    """
    if not x.numel():
        return None
    # The operator computes in float32, and rounds once to the dtype of its input.
    rows = x if x.dtype is dtype else cast(x, torch.float32)
    given_weight = weight
    if weight is None:
        weight = rows.new_ones(rows.shape[-1])
    elif weight.dtype is not rows.dtype:
        weight = cast(weight, torch.float32)
    has_other_rank = x.dim() not in RANKS
    if has_other_rank:
        rows = rows.reshape(-1, x.shape[-1])
    if not needs_own_backward(rows, weight):
        result = torch.ops.npu.npu_rms_norm(rows, weight, eps)[0]
    elif writes is None or (x.dtype is torch.float32 and x.requires_grad):  # The plain formula saves such an x too.
        result = _RmsNorm.apply(_keeping_hooks(rows), _keeping_hooks(weight), eps, None)
    else:
        watch = WriteWatch(writes, writes.owner_of(given_weight), rows, weight)
        result = _RmsNorm.apply(*map(_keeping_hooks, watch.to_save(rows, weight)), eps, watch)
    if has_other_rank:
        result = result.view(x.shape)
    return result if result.dtype is dtype else result.to(dtype)


def _keeping_hooks(tensor: Tensor) -> Tensor:
    # Compat: torch < 2.10. Under checkpointing it drops the hooks of a leaf that an autograd function has saved.
    if not (tensor.is_leaf and tensor.requires_grad and backward.has_gradient_hooks(tensor)):
        return tensor
    with modes.without_dispatch_modes():
        return tensor.view_as(tensor)


def _plain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = upcast(x)
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, watch: WriteWatch | None) -> Tensor:
        result, reciprocal_rms = torch.ops.npu.npu_rms_norm(x, weight, eps)
        ctx.eps, ctx.watch = eps, watch
        ctx.save_for_backward(x, weight, reciprocal_rms, watch and watch.spare(x, result))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, reciprocal_rms, spare = ctx.saved_tensors
        if ctx.watch is not None and ctx.watch.finish(x, spare):
            x = _input_from(spare, weight, reciprocal_rms, ctx.watch)
        if torch.is_grad_enabled():
            return *differentiable_gradients(functools.partial(_plain, eps=ctx.eps), grad, x, weight), None, None
        return *torch.ops.npu.npu_rms_norm_backward(grad, x, weight, reciprocal_rms), None, None


def _input_from(result: Tensor, weight: Tensor, reciprocal_rms: Tensor, watch: WriteWatch) -> Tensor:
    """Inverts the norm, for the one step in which a program first overwrites an input that it used to leave alone."""
    if torch.is_grad_enabled() or not watch.has_spare() or not weight.all():
        raise RuntimeError(
            "npu_compat: the input of a fused RMS norm was changed in place before the backward pass, although earlier "
            "steps left it alone, and it cannot be recovered from the result. Set NPU_COMPAT_DISABLE=fused-norm."
        )
    return (result.float() / weight / reciprocal_rms.reshape(*result.shape[:-1], 1)).to(result.dtype)
