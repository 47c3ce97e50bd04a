"""Moves between NPU tensors and CPU tensors without going through an operator."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import internals

CPU = torch.device("cpu")


def host_view(tensor: Tensor) -> Tensor:
    """A CPU tensor over the bytes of an NPU tensor, which it does not keep alive. A CPU tensor is its own."""
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():
        return internals.empty(tensor.size(), dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    view = internals.empty(0, dtype=tensor.dtype, device=CPU).set_(
        internals.storage_at(storage.data_ptr(), CPU, storage.nbytes()),
        tensor.storage_offset(),
        tensor.size(),
        tensor.stride(),
    )
    if tensor.is_conj():
        internals.set_conj(view, True)
    if tensor.is_neg():
        internals.set_neg(view, True)
    return view


def copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    """A contiguous copy, as the card's kernels give."""
    if tensor.layout != torch.strided:  # torch moves a sparse tensor as its dense parts.
        return tensor.to(device)
    source = host_view(tensor)
    copy = internals.empty(source.shape, dtype=source.dtype, device=device)
    if source.is_contiguous() and not source.is_conj() and not source.is_neg() and source.data_ptr():
        ctypes.memmove(copy.data_ptr(), source.data_ptr(), source.nbytes)
    else:
        host_view(copy).copy_(source)
    return copy


def results_to(result: Any, device: torch.device, copy: Callable[..., Any] = copy_to) -> Any:
    if isinstance(result, Tensor):
        return copy(result, device)
    if isinstance(result, (tuple, list)):
        return type(result)([results_to(part, device, copy) for part in result])
    return result


class Move(torch.autograd.Function):
    """A copy that autograd follows."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, device: torch.device) -> Tensor:
        if internals.dispatches_in_python(tensor):
            raise NotImplementedError(f"this operator is not emulated for {type(tensor).__name__}")
        context.source = tensor.device
        return copy_to(tensor, device)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return Move.apply(gradient, context.source), None
