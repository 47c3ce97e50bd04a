"""Makes a second derivative of attention raise, as it does for CUDA's fused kernels, where it would be dropped.

torch's ``once_differentiable`` is not enough. Its error is not connected to the inputs, so ``autograd.grad`` skips it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.torch_internals.backward import saved_tensors


def guarded(gradients: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
    """The gradients, which raise if they are differentiated with respect to what they were computed from."""
    sources = [each for each in inputs if isinstance(each, Tensor) and each.requires_grad]
    if not (sources and torch.is_grad_enabled()):
        return tuple(gradients)
    return tuple(_Refusal.apply(each, *sources) if isinstance(each, Tensor) else each for each in gradients)


def backward(function: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
    """Decorates a Function's ``backward(ctx, saved_tensors, *grads)``. Checkpointing unpacks those only once."""

    def run(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        saved = saved_tensors(ctx)
        with torch.no_grad():
            gradients = function(ctx, saved, *grads)
        return guarded(gradients, (*saved, *grads))

    return run


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise RuntimeError(
            "the second derivative of fused attention is not implemented. As on CUDA, call "
            "scaled_dot_product_attention under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )
