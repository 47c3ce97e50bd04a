"""Sorts tokens by expert, and back, without waiting for the card where the number of rows is given.

The `row_id_map` that passes from one function to the other is ours: for each row, expert * tokens + token.
It is -1 for the spare rows that remain where `num_out_tokens` exceeds the number of routed pairs.
"""

from __future__ import annotations

import torch
from torch import Tensor

from npu_compat.kernels.precision import upcast
from npu_compat.standins.absent import refusal


def _check(map_type: str) -> None:
    if map_type != "mask":
        raise refusal(f"a permutation with map_type={map_type!r} in place of 'mask'", "--moe-permute-fusion")


def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int = -1, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """One row of the [T, H] tokens for each true entry of the [T, E] map, in the order of the experts."""
    _check(map_type)
    if len(routing_map) != len(inp):
        raise ValueError(f"routing_map has {len(routing_map)} rows, but there are {len(inp)} tokens")
    is_routed = routing_map.t().flatten().bool()
    rows = int(is_routed.sum() if num_out_tokens is None or num_out_tokens < 0 else num_out_tokens)
    # Every pair that is not routed is written to one spare place at the end.
    row_of_pair = (is_routed.cumsum(0) - 1).masked_fill_(~is_routed, rows).clamp_(max=rows)
    pairs = torch.arange(len(is_routed), device=inp.device)
    row_id_map = pairs.new_full((rows + 1,), -1).scatter_(0, row_of_pair, pairs)[:rows]
    return inp.index_select(0, row_id_map % max(len(inp), 1)), row_id_map


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    rows, row_id_map = moe_permute(inp, routing_map, num_out_tokens)
    return rows, _of_rows(probs, row_id_map), row_id_map


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: torch.Size | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
) -> Tensor:
    """The float32 sum of each token's rows, each times its entry of the [T, E] `merging_probs`."""
    _check(map_type)
    shape, weights = restore_shape or inp.shape, probs if merging_probs is None else merging_probs
    rows = upcast(inp)
    if weights is not None:
        rows = rows * _of_rows(weights, row_id_map)[:, None]
    # The spare rows are added to one more token, which is dropped.
    tokens = (row_id_map % max(shape[0], 1)).masked_fill_(row_id_map < 0, shape[0])
    return rows.new_zeros(shape[0] + 1, *shape[1:]).index_add_(0, tokens, rows)[:-1].to(inp.dtype, copy=True)


def _of_rows(probs: Tensor, row_id_map: Tensor) -> Tensor:
    return probs.t().flatten().index_select(0, row_id_map.clamp(min=0))


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Splits the rows into chunks of these sizes, and joins the chunks in the order of `sorted_index`."""
    return inp.index_select(0, _sorted_rows(inp, split_sizes, sorted_index))


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    rows = _sorted_rows(inp, split_sizes, sorted_index)
    return inp.index_select(0, rows), probs.index_select(0, rows)


def _sorted_rows(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    sizes, order = split_sizes.to(inp.device, torch.int64), sorted_index.to(inp.device, torch.int64)
    old_ends, new_ends = sizes.cumsum(0)[order], sizes[order].cumsum(0)
    rows = torch.arange(len(inp), device=inp.device)
    return rows + (old_ends - new_ends)[torch.searchsorted(new_ends, rows, right=True)]
