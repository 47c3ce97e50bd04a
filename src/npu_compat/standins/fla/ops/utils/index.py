"""Lengths and boundaries of packed samples."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from npu_compat.kernels.recurrent.packing import samples_of_bounds


def prepare_lens(cu_seqlens: Tensor) -> Tensor:
    return cu_seqlens[1:] - cu_seqlens[:-1]


def prepare_lens_from_mask(mask: Tensor) -> Tensor:
    return mask.sum(-1, dtype=torch.int32)


def prepare_cu_seqlens_from_mask(mask: Tensor, dtype: torch.dtype | None = torch.int32) -> Tensor:
    return functional.pad(prepare_lens_from_mask(mask).cumsum(0, dtype=dtype), (1, 0))


def prepare_sequence_ids(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    length = int((cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu)[-1])
    return samples_of_bounds(cu_seqlens, length).long()
