"""Cross-entropy over a vocabulary that is shared out among ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .distributed import SumOverRanks


def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Any = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
) -> Tensor:
    """The float32 loss of each token of [B, S, V / ranks] logits, or with `reduce_loss` the mean of those counted."""
    group, words = dist_process_group, inp.shape[-1]
    ranks, rank = (1, 0) if group is None else (dist.get_world_size(group), dist.get_rank(group))
    logits, target = inp.float(), target.reshape(inp.shape[:-1])
    index = target - rank * words
    is_on_another_rank = (index < 0) | (index >= words)
    chosen = logits.gather(-1, index.clamp(0, words - 1)[..., None])[..., 0].masked_fill(is_on_another_rank, 0)
    if label_smoothing:
        chosen = (1 - label_smoothing) * chosen + label_smoothing * logits.sum(-1) / (words * ranks)
    normaliser = logits.logsumexp(-1)
    if ranks > 1:
        largest = normaliser.detach().clone()
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        share, chosen = SumOverRanks.apply(torch.stack([(normaliser - largest).exp(), chosen]), group, False)
        normaliser = share.log() + largest
    is_ignored = target == ignore_idx
    loss = (normaliser - chosen).masked_fill(is_ignored, 0)
    return loss.sum() / (~is_ignored).sum().clamp(min=1) if reduce_loss else loss
