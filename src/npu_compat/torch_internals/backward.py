"""What a custom backward pass must know about its gradients and who watches them. torch's names for it are private."""

from typing import Any

import torch
from torch import Tensor

from npu_compat.torch_internals import modes


def saved_tensors(ctx: Any) -> tuple[Any, ...]:
    """``ctx.saved_tensors``, for an autograd function that replaces the user's plain operators."""
    # Compat: torch < 2.10. Checkpointing and offloading unpack a leaf as a new tensor, and if Python is the last to
    # hold that, torch drops the gradient hooks of the leaf. A view holds it for longer.
    saved: tuple[Any, ...] = ctx.saved_tensors
    if torch.compiler.is_compiling() or not any(map(_may_be_an_unpacked_leaf, saved)):
        return saved
    with modes.without_dispatch_modes():
        return tuple(each.view_as(each) if _may_be_an_unpacked_leaf(each) else each for each in saved)


def _may_be_an_unpacked_leaf(value: object) -> bool:
    return type(value) is Tensor and value.requires_grad and value.is_leaf


def has_gradient_hooks(weight: Tensor) -> bool:
    """Autograd calls these even if a backward function returns None for the weight."""
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def is_batched(grad: Tensor) -> bool:
    """Whether a vectorised Jacobian is at work, for which only torch's own operators have rules."""
    functorch = torch._C._functorch
    return bool(functorch.is_legacy_batchedtensor(grad) or functorch.is_batchedtensor(grad))
