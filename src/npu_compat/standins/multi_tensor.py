"""Operations on lists of tensors, which apex and transformer_engine both offer.

Each takes a chunk size, which means nothing here, and a flag on the card that it sets on meeting an inf or a NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.kernels.precision import cast

Lists = Sequence[Sequence[Tensor]]
aten = torch.ops.aten


def local(tensor: Tensor) -> Tensor:
    """The values on this rank, outside autograd. A DTensor gives its shard."""
    values = tensor.data
    return values.to_local() if hasattr(values, "to_local") else values


class MultiTensorApply:
    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(self, op: Callable[..., Any], noop_flag_buffer: Tensor, tensor_lists: Lists, *args: Any) -> Any:
        return op(self.chunk_size, noop_flag_buffer, [list(map(local, each)) for each in tensor_lists], *args)


multi_tensor_applier = MultiTensorApply(2048 * 32)


def _norms(tensors: Sequence[Tensor], order: int, noop_flag: Tensor) -> Tensor:
    """Each tensor's norm in float32. The flag is set unless all are finite."""
    if not tensors:
        return noop_flag.new_zeros(0, dtype=torch.float32)
    if all(tensor.dtype == torch.float32 and tensor.numel() for tensor in tensors):
        norms = torch.stack(aten._foreach_norm(list(tensors), order))
    else:
        norms = torch.stack([torch.linalg.vector_norm(tensor.float(), order) for tensor in tensors])
    noop_flag.masked_fill_(~norms.sum().isfinite(), 1)
    return norms


@torch.no_grad()
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """The norm of all the tensors together, as one element, and with `per_tensor` the norm of each."""
    norms = _norms(tensor_lists[0], 2, noop_flag)
    return torch.linalg.vector_norm(norms).reshape(1), norms if per_tensor else norms[:0]


@torch.no_grad()
def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: float | Tensor) -> None:
    """Writes each tensor of the first list, times `scale`, into its partner in the second."""
    sources, targets = tensor_lists
    _norms(sources, 1, noop_flag)
    is_tensor = isinstance(scale, Tensor)
    factor = scale.reshape(()) if isinstance(scale, Tensor) else scale
    in_place = []
    for source, target in zip(sources, targets, strict=True):
        if source.dtype == torch.float32 and _is_same_view(source, target):
            in_place.append(target)
        elif not is_tensor and factor == 1:
            target.copy_(source.view_as(target))
        else:
            target.copy_((cast(source, torch.float32) * factor).view_as(target))
    if in_place:
        aten._foreach_mul_(in_place, factor)


def _is_same_view(one: Tensor, other: Tensor) -> bool:
    return one.data_ptr() == other.data_ptr() and (one.dtype, one.stride()) == (other.dtype, other.stride())
