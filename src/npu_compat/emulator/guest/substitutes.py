"""ATen operators whose CPU kernel is missing, is too slow, or does not behave like the card's."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import sync_batch_norm

_Kernel = Callable[..., Any]


def _in_float32(product: _Kernel, *args: Any, **kwargs: Any) -> Tensor:
    """The card sums 16-bit products in float32. Widening them first is far faster on a CPU without such types."""
    dtype, *others = {arg.dtype for arg in args if isinstance(arg, Tensor)}
    if others or dtype not in (torch.half, torch.bfloat16):
        return product(*args, **kwargs)
    return product(*(arg.float() if isinstance(arg, Tensor) else arg for arg in args), **kwargs).to(dtype)


def _with_out_dtype(product: _Kernel, _: _Kernel, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    """The CPU has no such kernels."""
    *tensors, dtype = args
    result = product(*(tensor.float() for tensor in tensors), **kwargs).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def matmul_gradients(
    product: _Kernel, gradient: Tensor | None, left: Tensor, right: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """torch_npu differentiates matmul as one operator."""
    if gradient is None:
        return None, None
    rows, columns = left, right
    if right.dim() == 1:
        columns, gradient = right.unsqueeze(-1), gradient.unsqueeze(-1)
    if left.dim() == 1:
        rows, gradient = left.unsqueeze(0), gradient.unsqueeze(-2)
    if columns.dim() == 2:  # One product, instead of one for each batch and then their sum.
        rows, gradient = rows.flatten(0, -2), gradient.flatten(0, -2)
    return (
        product(gradient, columns.mH).sum_to_size(rows.shape).reshape(left.shape) if wanted[0] else None,
        product(rows.mH, gradient).sum_to_size(columns.shape).reshape(right.shape) if wanted[1] else None,
    )


def _fused_adamw(kernel: _Kernel, *args: Any, **kwargs: Any) -> None:
    """torch_npu accepts a loss scale and an overflow flag, and uses neither."""
    kernel(*args, **{**kwargs, "grad_scale": None, "found_inf": None})


def _histc(kernel: _Kernel, values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The CPU kernel takes no integers."""
    if values.is_floating_point():
        return kernel(values, *args, **kwargs)
    return kernel(values.double(), *args, **kwargs).to(values.dtype)


def _instead(function: _Kernel) -> _Kernel:
    return lambda _, *args: function(*args)


# By name and overload. Each is handed the CPU kernel, then the arguments.
SUBSTITUTES: dict[str, _Kernel] = {
    **dict.fromkeys(("matmul", "mm", "bmm", "addmm", "baddbmm"), _in_float32),
    **{
        f"{name}.{form}": functools.partial(_with_out_dtype, getattr(torch, name))
        for name in ("mm", "bmm", "addmm", "baddbmm")
        for form in ("dtype", "dtype_out")
    },
    "matmul_backward": lambda _, *args: matmul_gradients(functools.partial(_in_float32, operator.matmul), *args),
    "_fused_adamw_": _fused_adamw,
    "_fused_adamw_.tensor_lr": _fused_adamw,
    "histc": _histc,
    **{name: _instead(function) for name, function in sync_batch_norm.OPERATORS.items()},
}
