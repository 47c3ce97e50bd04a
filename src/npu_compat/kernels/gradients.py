"""torch_npu's backward operators have no gradients of their own, so a second derivative takes the plain formula."""

from collections.abc import Callable

import torch
from torch import Tensor


def needs_own_backward(*tensors: Tensor) -> bool:
    """Compiled code has no second derivative, so the operator's own backward pass serves it."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return not torch.compiler.is_compiling()
    return False


def differentiable_gradients(formula: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> list[Tensor | None]:
    """The gradient of each input, for a backward pass with ``create_graph=True``."""
    # Views keep the inputs apart, where one was computed from another.
    inputs = tuple(each.view_as(each) for each in inputs)
    wanted = [each for each in inputs if each.requires_grad]
    gradients = iter(torch.autograd.grad(formula(*inputs), wanted, grad, create_graph=True))
    return [next(gradients) if each.requires_grad else None for each in inputs]
