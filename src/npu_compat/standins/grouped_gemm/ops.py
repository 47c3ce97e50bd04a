"""The grouped product, and the sorting of tokens by expert that goes with it."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_compat.kernels.precision import upcast
from npu_compat.standins.grouped import grouped_linear


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """`a` is [M, K], and `b` is [E, K, N], or [E, N, K] with `trans_b`. Expert e takes the next batch_sizes[e] rows."""
    if a.dim() != 2 or b.dim() != 3:
        raise ValueError(f"gmm takes a of [M, K] and b of three dimensions, not {list(a.shape)} and {list(b.shape)}")
    b = b.contiguous()
    return grouped_linear(a, batch_sizes, [b.mT if trans_b else b], "batch_sizes")


def permute(
    input_act: Tensor, indices: Tensor, num_out_tokens: int | None = None, max_token_num: int = 0
) -> tuple[Tensor, Tensor | None]:
    """Each token's k copies, sorted by expert and cut to `num_out_tokens`, and the map that `unpermute` needs.

    The map is [k * T]: the row of every token's first copy, then of every token's second, with -1 for a dropped one.
    """
    if not input_act.numel():
        return input_act, None
    if len(indices) != len(input_act):
        raise ValueError(f"indices has {len(indices)} rows, but input_act has {len(input_act)} tokens")
    indices = indices.reshape(len(indices), -1)
    # The card sorts integers on its slow AI CPU, and float32 holds every expert's number.
    order = indices.flatten().float().argsort(stable=True)
    if num_out_tokens and num_out_tokens > 0:
        order = order[:num_out_tokens]
    places = torch.arange(len(order), dtype=torch.int32, device=order.device)
    row_of_copy = places.new_full((indices.numel(),), -1).scatter_(0, order, places)
    return input_act.index_select(0, order // indices.shape[1]), row_of_copy.view(indices.shape).t().flatten()


def unpermute(input_act: Tensor, row_id_map: Tensor, probs: Tensor | None = None) -> Tensor:
    """The sum of each token's rows, each times its entry of the [T, k] `probs`. Without them, k is 1."""
    if not input_act.numel():
        return input_act
    tokens, top_k = (len(input_act), 1) if probs is None else probs.shape
    if probs is not None and len(row_id_map) != probs.numel():
        raise ValueError(f"row_id_map has {len(row_id_map)} entries, but probs is {list(probs.shape)}")
    row_id_map = row_id_map[: tokens * top_k]
    copies = input_act.index_select(0, row_id_map.clamp(min=0))
    if len(input_act) < len(row_id_map):
        copies = copies.masked_fill((row_id_map < 0)[:, None], 0)
    if probs is None:
        return copies
    return (upcast(copies).view(top_k, tokens, -1) * probs.t()[..., None]).sum(0).to(input_act.dtype)
