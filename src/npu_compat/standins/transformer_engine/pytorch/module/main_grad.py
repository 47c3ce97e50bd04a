"""Sends a weight's gradient to its `main_grad`, the float32 buffer in which Megatron sums the microbatches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from npu_compat.kernels.precision import cast

from .base import get_dummy_wgrad


def for_product(
    weights: Sequence[Tensor], dtype: torch.dtype, accumulates: bool, is_first_microbatch: bool | None
) -> Sequence[Tensor]:
    """The weights as `dtype`. With `accumulates`, the first microbatch sets `main_grad` and the others add to it."""
    if accumulates and torch.is_grad_enabled() and any(weight.requires_grad for weight in weights):
        weights = _IntoMainGrad.apply(bool(is_first_microbatch), *weights)
    return [cast(weight, dtype) for weight in weights]


class _IntoMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replaces: bool, *weights: Tensor) -> tuple[Tensor, ...]:
        # The parameters themselves are kept, since a saved tensor may come back without its attributes.
        ctx.replaces, ctx.weights = replaces, weights
        return tuple(weight.detach() for weight in weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(
            _accumulate(weight, grad, ctx.replaces) if is_needed else None
            for weight, grad, is_needed in zip(ctx.weights, grads, ctx.needs_input_grad[1:], strict=True)
        )


def _accumulate(weight: Any, grad: Tensor, replaces: bool) -> Tensor | None:
    """Returns what autograd is given in place of the gradient."""
    main_grad = weight.get_main_grad() if hasattr(weight, "__fsdp_param__") else getattr(weight, "main_grad", None)
    if main_grad is None:
        raise RuntimeError(
            "fuse_wgrad_accumulation needs a `main_grad` on each weight. In Megatron, wrap the model in its "
            "DistributedDataParallel, or set gradient_accumulation_fusion to False."
        )
    if replaces or getattr(weight, "overwrite_main_grad", False):
        main_grad.copy_(grad)
    else:
        main_grad.add_(grad)
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    return get_dummy_wgrad(weight.shape, weight.dtype, getattr(weight, "zero_out_wgrad", False), weight.device)
