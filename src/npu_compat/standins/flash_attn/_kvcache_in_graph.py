"""`flash_attn_with_kvcache` in a graph: lengths, rows and pages are never read, so a replay follows their changes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_compat.attention import in_graph
from npu_compat.attention.tracing import one_operator

from ._attend import FlashOptions
from .ops.triton.rotary import apply_rotary


def attend(
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    new: tuple[Tensor, Tensor] | None,
    rotary: tuple[Tensor, Tensor, bool] | None,
    cache_seqlens: Any,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    options: FlashOptions,
    with_lse: bool,
) -> Any:
    batch, page_size = len(q), caches[0].shape[1]
    # A cache without pages is one with a single page for each row.
    table = block_table
    if table is None:
        rows = torch.arange(batch, device=q.device) if cache_batch_idx is None else cache_batch_idx
        table = _per_row("cache_batch_idx", rows, q)[:, None]
    elif table.dim() != 2 or len(table) != batch:
        raise ValueError(f"block_table must be [{batch}, pages of a sample], not {list(table.shape)}")
    end = _per_row("cache_seqlens", page_size * table.shape[1] if cache_seqlens is None else cache_seqlens, q)
    if new is not None:
        k, v = new
        if rotary is not None:
            cos, sin, interleaved = rotary
            # Queries that all stand at one position are rotated like further heads of one token.
            queries_advance = options.causal or max(options.window_size) >= 0
            tokens = q if queries_advance else q.flatten(1, 2)[:, None]
            q = apply_rotary(tokens, cos, sin, end, interleaved=interleaved).reshape(q.shape)
            k = apply_rotary(k, cos, sin, end, interleaved=interleaved)
        places = _places(table, end[:, None] + torch.arange(k.shape[1], device=q.device), page_size)
        caches[0].index_put_(places, k)
        caches[1].index_put_(places, v)
        end = end + k.shape[1]
    first = _per_row("cache_leftpad", 0 if cache_leftpad is None else cache_leftpad, q)
    return _attend_to_cache(q, *caches, table, first[:, None], end[:, None], options, with_lse)


def _per_row(name: str, given: Any, q: Tensor) -> Tensor:
    if isinstance(given, int):
        return torch.full((len(q),), given, dtype=torch.long, device=q.device)
    if not isinstance(given, Tensor) or given.device != q.device:
        raise ValueError(f"in a graph, {name} must be an int or a tensor on {q.device}")
    if given.dim() > 1 or (given.dim() and len(given) != len(q)) or given.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must have one integer for each of the {len(q)} rows of q, not {list(given.shape)}")
    return given.long().expand(len(q))


def _places(table: Tensor, tokens: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """The page of each token, and its row in that page."""
    return table.gather(1, tokens // page_size).long(), tokens % page_size


def _describe(q: Tensor, k_cache: Tensor, v_cache: Tensor, *others: Any) -> tuple[Any, bool]:
    out, with_lse = q.new_empty(*q.shape[:3], v_cache.shape[-1]), others[-1]
    lse = q.new_empty(q.shape[0], q.shape[2], q.shape[1], dtype=torch.float32)
    return (out, lse) if with_lse else out, False


@one_operator(_describe)
def _attend_to_cache(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, first: Tensor, end: Tensor, options: FlashOptions, with_lse: bool
) -> Any:
    (pages, page_size, heads, _), queries = k.shape, q.shape[1]
    # The unused part of a cache may hold NaN, which a weight of zero does not hide, so a used token is read instead.
    tokens = torch.arange(table.shape[1] * page_size, device=q.device).maximum(first).minimum(end - 1).clamp(min=0)
    page, row = _places(table, tokens, page_size)
    slots = page.clamp(0, pages - 1) * page_size + row  # The table of an empty row may hold anything.
    index = slots[:, None] * heads + torch.arange(heads, device=q.device)[:, None]
    k, v = (cache.flatten(0, 2).index_select(0, index.flatten()).unflatten(0, index.shape) for cache in (k, v))
    scoring = options.scoring(q, "BSND", len(q))
    if scoring.alibi_slopes is not None:
        scoring = scoring._replace(alibi_slopes=scoring.alibi_slopes[..., None])
    own = end + torch.arange(-queries, 0, device=q.device)
    out, lse = in_graph.attend(q.transpose(1, 2), k, v, first, own, end, options.band(), scoring, with_lse)
    out = out.transpose(1, 2).contiguous()
    return out if lse is None else (out, lse.contiguous())
