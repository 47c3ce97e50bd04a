"""Gated activations: SwiGLU and GeGLU."""

import functools
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from npu_compat.kernels import announce_unfused, is_fusable
from npu_compat.kernels.gradients import differentiable_gradients, needs_own_backward
from npu_compat.kernels.precision import cast, upcast
from npu_compat.torch_internals import backward

Activation = Literal["silu", "gelu", "gelu_tanh"]


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    """silu(x) * y."""
    dtype = torch.promote_types(x.dtype, y.dtype)
    gate, up = (cast(each, dtype) for each in torch.broadcast_tensors(x, y))
    if (result := gated(gate, up)) is not None:
        return result
    announce_unfused("npu_swiglu", gate)
    return (functional.silu(upcast(gate)) * up).to(dtype)


def gated(gate: Tensor, up: Tensor | None = None, activation: Activation = "silu") -> Tensor | None:
    """activation(gate) * up, or None if the operator does not take these tensors.

    Without `up`, the two are the halves of the last dimension of `gate`.
    """
    if not (is_fusable(gate) and (up is None or is_fusable(up))):
        return None
    return activate(gate, up, activation=activation)


def activate(gate: Tensor, up: Tensor | None = None, *, activation: Activation) -> Tensor | None:
    """As `gated`, for a caller that knows the tensors to be plain, on a card and of the operator's dtypes."""
    shape = gate.shape
    if not 1 <= len(shape) <= 8 or 0 in shape:
        return None
    if activation != "silu" and torch.is_grad_enabled() and torch.compiler.is_compiling():
        return None  # torch_npu's meta kernel of npu_geglu_grad returns two tensors, where the operator has one.
    if up is None:
        if shape[-1] % 2:
            return None
        both = gate
    elif up.shape == shape and up.dtype is gate.dtype:
        both = torch.cat((gate, up), -1)
    else:
        return None
    if not both.is_contiguous():
        both = both.contiguous()
    return _Gated.apply(both, activation) if needs_own_backward(both) else _launch(both, activation)[0]


def _launch(both: Tensor, activation: Activation) -> tuple[Tensor, ...]:
    """The result, and whatever else the backward operator needs."""
    if activation == "silu":
        return (torch.ops.npu.npu_swiglu(both, -1),)
    return torch.ops.npu.npu_geglu(both, -1, int(activation == "gelu_tanh"), True)


def _plain(both: Tensor, activation: Activation) -> Tensor:
    gate, up = both.chunk(2, -1)
    if activation == "silu":
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, activation: Activation) -> Tensor:
        result, *kept = _launch(both, activation)
        ctx.activation = activation
        ctx.save_for_backward(both, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        both, *kept = backward.saved_tensors(ctx)
        if torch.is_grad_enabled():
            return *differentiable_gradients(functools.partial(_plain, activation=ctx.activation), grad, both), None
        if ctx.activation == "silu":
            # CANN 8.5 refuses a strided gradient, such as the slice that `cat` hands back (swi_glu_grad_def.cpp).
            return torch.ops.npu.npu_swiglu_backward(grad.contiguous(), both, -1), None
        return torch.ops.npu.npu_geglu_grad(grad, both, *kept, -1, int(ctx.activation == "gelu_tanh"), True), None
