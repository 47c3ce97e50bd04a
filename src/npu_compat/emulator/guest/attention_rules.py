"""What the training and the inference attention operators share: layouts, bands and the softmax."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .memory import CPU

Arguments = Mapping[str, Any]

LOWEST, HIGHEST = torch.finfo(torch.float).min, torch.finfo(torch.float).max


def heads_first(t: Tensor, layout: str, heads: int) -> Tensor:
    """A [B, N, S, D] view of a dense tensor."""
    if layout in ("BSH", "SBH"):
        t = t.unflatten(-1, (heads, t.shape[-1] // heads))
    return t.permute({"BNSD": (0, 1, 2, 3), "SBH": (1, 2, 0, 3)}.get(layout, (0, 2, 1, 3)))


def cut(t: Tensor, ends: Sequence[int]) -> list[Tensor]:
    """An [N, S, D] view of each sequence in a TND tensor."""
    return [t[start:end].transpose(0, 1) for start, end in zip([0, *ends], ends, strict=False)]


def per_query_head(t: Tensor, heads: int) -> Tensor:
    return t.float().repeat_interleave(heads // len(t), 0)


def ahead(sq: int, skv: int) -> Tensor:
    """Key index minus query index."""
    return torch.arange(skv, device=CPU) - torch.arange(sq, device=CPU)[:, None]


def outside_band(mode: int, sq: int, skv: int, before: int, after: int) -> Tensor:
    """True for the pairs that a sparse mode skips."""
    before, after = (before, after) if mode in (0, 4) else (sq + skv, sq + skv if mode == 1 else 0)
    distance = ahead(sq, skv) - (skv - sq if mode >= 3 else 0)
    return (distance > after) | (-distance > before)


@functools.cache
def _compressed_mask(with_prefix: bool) -> Tensor:
    causal = torch.ones(2048, 2048, dtype=torch.bool, device=CPU).triu(1)
    return torch.cat([causal, causal[1023].expand(1024, -1)]) if with_prefix else causal


def is_compressed_mask(mask: Tensor, with_prefix: bool = False) -> bool:
    expected = _compressed_mask(with_prefix)
    if mask.shape != expected.shape:
        return False
    if torch.npu.is_current_stream_capturing():  # type: ignore[attr-defined]
        return True  # The mask may have no values before the replay, which checks it.
    # Every causal launch makes this comparison, so it takes eight elements at a time.
    aligned = mask.is_contiguous() and mask.storage_offset() % 8 == 0
    return torch.equal((mask if aligned else mask.contiguous().clone()).view(torch.long), expected.view(torch.long))


def softmax_statistics(scores: Tensor, zero_empty_rows: bool, sink: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Row maximum and row sum. Hidden scores are LOWEST, so a row with no key averages the values unless zeroed."""
    if sink is not None:
        scores = torch.cat([scores, sink.view(-1, 1, 1).expand(*scores.shape[:2], 1)], -1)
    top = scores.amax(-1, keepdim=True)
    total = (scores - top).exp_().sum(-1, keepdim=True)
    return top, total.masked_fill(top == LOWEST, HIGHEST) if zero_empty_rows else total


def probabilities(scores: Tensor, top: Tensor, total: Tensor) -> Tensor:
    return (scores - top).exp_().div_(total).masked_fill_(total == HIGHEST, 0)


def undefined(shape: Sequence[int], dtype: torch.dtype = torch.float) -> Tensor:
    """Stands for memory that the hardware leaves unwritten."""
    return torch.full(shape, torch.nan, dtype=dtype, device=CPU)
