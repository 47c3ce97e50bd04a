"""Refuses arguments that broadcasting would otherwise turn into a wrong result."""

from __future__ import annotations

import torch
from torch import Tensor


def require_shape(name: str, tensor: Tensor | None, *allowed: tuple[int, ...]) -> None:
    if tensor is not None and not any(tuple(tensor.shape) == tuple(shape) for shape in allowed):
        shapes = " or ".join(str(list(shape)) for shape in allowed)
        raise ValueError(f"{name} must have shape {shapes}, not {list(tensor.shape)}")


def require_layout(name: str, tensor: Tensor, *dimensions: str) -> None:
    if tensor.dim() != len(dimensions):
        raise ValueError(f"{name} must be [{', '.join(dimensions)}], not {list(tensor.shape)}")


def require_groups(heads: int, groups: int) -> None:
    if not groups or heads % groups:
        raise ValueError(f"{heads} heads or channels cannot be divided among {groups} groups")


def count_states(x: Tensor, samples: Tensor | None, bounds: Tensor | None) -> int:
    """Checks the boundaries against `x`, and returns how many states there are. Values on a card are not read."""
    batch, length = x.shape[:2]
    require_shape("seq_idx", samples, (batch, length))
    if bounds is None:
        return batch
    if bounds.dim() != 1 or len(bounds) < 2 or bounds.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"cu_seqlens must be a row of two or more integers, not {list(bounds.shape)} {bounds.dtype}")
    if batch != 1:
        raise ValueError(f"cu_seqlens needs a batch of one row, not {batch}. Flatten the samples into that row.")
    is_readable = bounds.is_cpu and not torch.compiler.is_compiling()
    if is_readable and (bounds[0] != 0 or bounds[-1] > length or (bounds.diff() < 0).any()):
        raise ValueError(f"cu_seqlens must rise from 0 to at most {length}, but is {bounds.tolist()}")
    return len(bounds) - 1
