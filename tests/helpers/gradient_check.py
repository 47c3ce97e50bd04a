"""Compares a result on the card, and its gradients, with a float64 formula on the CPU."""

import torch

from support import close

TOLERANCES = {torch.float32: 2e-4, torch.float16: 6e-3, torch.bfloat16: 4e-2}


def on_both(*tensors, dtype=torch.float32):
    """Leaves on the card and on the CPU, with the same rounded values."""
    rounded = [tensor.to(dtype) for tensor in tensors]
    return [t.cuda().requires_grad_() for t in rounded], [t.double().requires_grad_() for t in rounded]


def on_cpu(module):
    """Float64 leaves with the values of the module's parameters, by name."""
    return {name: each.detach().cpu().double().requires_grad_() for name, each in module.named_parameters()}


def same_with_gradients(actual, expected, ours, theirs):
    cotangent = torch.randn(expected.shape).to(actual.dtype)
    of_ours = torch.autograd.grad(actual, list(ours), cotangent.cuda(), allow_unused=True, materialize_grads=True)
    of_theirs = torch.autograd.grad(expected, list(theirs), cotangent, allow_unused=True, materialize_grads=True)
    for one, other in zip((actual, *of_ours), (expected, *of_theirs), strict=True):
        size = max(1.0, float(other.detach().abs().max())) if other.numel() else 1.0
        close(one.float() / size, other / size, TOLERANCES[actual.dtype])
