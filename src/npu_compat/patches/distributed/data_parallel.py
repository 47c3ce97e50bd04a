"""``DataParallel`` and ``torch.cuda.comm``. Their copies between cards exist only in torch's CUDA builds."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from npu_compat.core.edits import Edits

Tensors = Sequence[torch.Tensor]


def apply(edits: Edits) -> None:
    for copy in (_broadcast, _broadcast_out, _broadcast_coalesced, _scatter, _scatter_out, _gather, _gather_out):
        edits.set(torch._C, copy.__name__, copy)
    # parallel_apply imports torch.cuda's _get_device_index, which rejects NPU devices. The generic one accepts them.
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/parallel/parallel_apply.py#L7
    edits.set(sys.modules["torch.nn.parallel.parallel_apply"], "_get_device_index", torch._utils._get_device_index)


def _device(index: int | None) -> torch.device:
    return torch.device("cpu" if index == -1 else "npu" if index is None else f"npu:{index}")


def _broadcast(tensor: torch.Tensor, devices: Sequence[int]) -> list[torch.Tensor]:
    return [tensor.to(_device(index)) for index in devices]


def _broadcast_out(tensor: torch.Tensor, out: Tensors) -> list[torch.Tensor]:
    return _copied([tensor] * len(out), out)


def _broadcast_coalesced(tensors: Tensors, devices: Sequence[int], buffer_size: int) -> list[list[torch.Tensor]]:
    return [[tensor.to(_device(index)) for tensor in tensors] for index in devices]


def _scatter(
    tensor: torch.Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[torch.Tensor]:
    """`streams` is ignored: copies on the current streams are already in order with the work that follows."""
    parts = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return [part.to(_device(index)) for part, index in zip(parts, devices, strict=sizes is not None)]


def _scatter_out(tensor: torch.Tensor, out: Tensors, dim: int, streams: Any) -> list[torch.Tensor]:
    return _copied(tensor.split([target.shape[dim] for target in out], dim), out)


def _gather(tensors: Tensors, dim: int, destination: int | None) -> torch.Tensor:
    return torch.cat([tensor.to(_device(destination)) for tensor in tensors], dim)


def _gather_out(tensors: Tensors, out: torch.Tensor, dim: int) -> torch.Tensor:
    return _copied([torch.cat([tensor.to(out.device) for tensor in tensors], dim)], [out])[0]


def _copied(sources: Tensors, targets: Tensors) -> list[torch.Tensor]:
    for source, target in zip(sources, targets, strict=True):
        if source.shape != target.shape:
            raise RuntimeError(f"expected an output of shape {list(source.shape)}, but got {list(target.shape)}")
    return [target.copy_(source) for source, target in zip(sources, targets, strict=True)]
