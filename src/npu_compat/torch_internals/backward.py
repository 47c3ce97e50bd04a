"""What a custom backward pass must know about its gradients and who watches them. torch's names for it are private."""

from typing import Any

import torch
from torch import Tensor

from npu_compat.torch_internals import modes


def apply(function: Any, *args: Any) -> Any:
    """``function.apply(*args)``, for an autograd function that replaces the user's plain operators."""
    # Compat: torch < 2.10. Under checkpointing it drops the hooks of a leaf that an autograd function has saved.
    if torch.compiler.is_compiling() or not any(map(_is_hooked_leaf, args)):
        return function.apply(*args)
    with modes.without_dispatch_modes():
        views = [each.view_as(each) if _is_hooked_leaf(each) else each for each in args]
    return function.apply(*views)


def _is_hooked_leaf(value: object) -> bool:
    return isinstance(value, Tensor) and bool(value._backward_hooks) and value.is_leaf


def has_gradient_hooks(weight: Tensor) -> bool:
    """Autograd calls these even if a backward function returns None for the weight."""
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def is_batched(grad: Tensor) -> bool:
    """Whether a vectorised Jacobian is at work, for which only torch's own operators have rules."""
    functorch = torch._C._functorch
    return bool(functorch.is_legacy_batchedtensor(grad) or functorch.is_batchedtensor(grad))
