"""CUDA's int64 indices from max pools. The card gives a bit mask for two dimensions, and int32 for three."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.ascend import rules
from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.patches.operators.calls import finish
from npu_compat.torch_internals import modes, registry
from npu_compat.torch_internals.observers import OperatorCall

_Kernel = Callable[..., Any]
_aten = torch.ops.aten
_state = threading.local()


def apply(edits: Edits) -> None:
    for plain in (_aten.max_pool1d.default, _aten.max_pool2d.default):
        registry.wrap_kernel(edits, plain, _dropping_the_indices, above_autograd=True)
    for packet, forward, dimensions in (
        (_aten.max_pool2d_with_indices, _pool_2d, 2),
        (_aten.max_pool3d_with_indices, _pool_3d, 3),
        (_aten.adaptive_max_pool3d, _pool_3d, 3),
    ):
        if rules.of(packet.__name__).gives:
            registry.wrap_kernel(edits, packet.default, forward)
            registry.wrap_kernel(edits, packet.out, functools.partial(_into_outs, packet))
            backward = getattr(_aten, f"{packet.__name__}_backward").default
            registry.wrap_kernel(edits, backward, functools.partial(_backward, dimensions))


def _dropping_the_indices(proceed: _Kernel, /, *args: Any) -> Any:
    """Where only the backward pass reads the indices, the card's own kernel and its mask stay."""
    _state.drops_indices = not modes.is_transformed()  # The formula for a tangent reads the indices.
    try:
        return proceed(*args)
    finally:
        _state.drops_indices = False


def _into_outs(packet: Any, proceed: _Kernel, /, *args: Any, **outs: Tensor) -> Any:
    return finish(OperatorCall(packet.out, outs), (list(packet.default(*args)), None))


# https://github.com/Ascend/op-plugin/blob/517f2e7/op_plugin/ops/opapi/MaxPool2dWithIndicesKernelNpuOpApi.cpp#L136
def _pool_2d(
    proceed: _Kernel,
    /,
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    arguments = size, stride, padding, dilation, ceil_mode
    if getattr(_state, "drops_indices", False) or x.dim() not in (3, 4):
        return proceed(x, *arguments)
    if set(dilation) != {1}:  # aclnnMaxPool3dWithArgmax takes no dilation.
        routes.fallback(
            "cpu", "dilated pool", "the NPU gives no indices for a dilated max pool, so it runs on the CPU."
        )
        return tuple(part.to(x.device) for part in _aten.max_pool2d_with_indices(x.cpu(), *arguments))

    def deep(depth: int, pair: Sequence[int]) -> list[int]:
        return [depth, pair[0], pair[-1]]

    # With a depth of one, a position in the volume is the position in the plane.
    window = deep(1, size), deep(1, stride or size), deep(0, padding), [1, 1, 1], ceil_mode
    return tuple(part.squeeze(-3).clone() for part in _aten.max_pool3d_with_indices(x.unsqueeze(-3), *window))


def _pool_3d(proceed: _Kernel, /, *args: Any) -> Any:
    values, indices = proceed(*args)
    return values, indices.long()


def _backward(dimensions: int, proceed: _Kernel, /, grad: Tensor, x: Tensor, *rest: Any) -> Any:
    indices = rest[-1]
    if indices.dtype is not torch.int64:
        return proceed(grad, x, *rest)
    if dimensions == 3 and grad.dtype is not torch.float64:
        return proceed(grad, x, *rest[:-1], indices.to(torch.int32))
    zeros, indices, grad = (tensor.flatten(-dimensions) for tensor in (x.new_zeros(x.shape), indices, grad))
    return zeros.scatter_add_(-1, indices, grad).view(x.shape)
