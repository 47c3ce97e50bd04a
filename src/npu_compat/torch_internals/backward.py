"""What a custom backward pass must know about its gradients and who watches them. torch's names for it are private."""

import torch
from torch import Tensor


def has_gradient_hooks(weight: Tensor) -> bool:
    """Autograd calls these even if a backward function returns None for the weight."""
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def is_batched(grad: Tensor) -> bool:
    """Whether a vectorised Jacobian is at work, for which only torch's own operators have rules."""
    functorch = torch._C._functorch
    return bool(functorch.is_legacy_batchedtensor(grad) or functorch.is_batchedtensor(grad))
