"""Copies and casts that the card refuses: those of float8, and those over too many dimensions."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from npu_compat.ascend import rules
from npu_compat.core import routes
from npu_compat.patches.operators.rare_tensors import FLOAT8
from npu_compat.torch_internals import capture


def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if target.dtype != source.dtype and source.dtype in FLOAT8:
        source = _decoded(source, target.dtype)
    elif target.dtype != source.dtype and target.dtype in FLOAT8:
        routes.fallback("cpu", "cast to float8", "the NPU cannot round to float8, so such casts run on the CPU.")
        source = source.cpu().to(target.dtype)
    if target.dtype in FLOAT8:
        _copy_in_slices(target.view(torch.uint8), source.view(torch.uint8).expand_as(target))
    else:
        _copy_in_slices(target, source.expand_as(target))
    return target


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return copy(tensor.new_empty(tensor.shape, dtype=dtype), tensor)


def _decoded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """float8 has 256 values, which are looked up."""
    codes = tensor.view(torch.uint8).reshape(-1).int()
    return _values(tensor.dtype, dtype, tensor.device).index_select(0, codes).view(tensor.shape)


@capture.cache(16)
def _values(narrow: torch.dtype, wide: torch.dtype, device: torch.device) -> Tensor:
    values = torch.arange(256, dtype=torch.uint8, device="cpu").view(narrow).float().to(wide)
    return capture.to_device(values, device)


def _copy_in_slices(target: Tensor, source: Tensor) -> None:
    """Merge the neighbouring dimensions that both tensors lay out as one. If too many are left, split the shortest."""
    limit = rules.of("copy_").most_dimensions
    if target.dim() > limit and target.numel():
        shape: list[int] = []
        strides = (0, 0)
        for size, *steps in zip(target.shape, target.stride(), source.stride(), strict=True):
            if size > 1:
                joins = bool(shape) and strides == (steps[0] * size, steps[1] * size)
                shape.append(shape.pop() * size if joins else size)
                strides = (steps[0], steps[1])
        target, source = target.view(shape), source.view(shape)
    if target.dim() <= limit:
        target.copy_(source)
    elif target.numel():
        shortest = min(range(target.dim()), key=functools.partial(Tensor.size, target))
        for parts in zip(target.unbind(shortest), source.unbind(shortest), strict=True):
            _copy_in_slices(*parts)
