"""Attention over a cache of keys and values, which it extends in place."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.attention import checks, engine, host_copies
from npu_compat.attention.pages import Pages
from npu_compat.attention.pattern import CACHED_PATTERNS, FULL, Pattern
from npu_compat.attention.rows import to_card
from npu_compat.attention.tracing import is_in_graph, traced_only_in_one_graph
from npu_compat.kernels.precision import autocast_dtype, without_autocast
from npu_compat.torch_internals import capture

from . import _kvcache_in_graph
from ._attend import FlashOptions
from .ops.triton.rotary import apply_rotary

_on_card = capture.cache(CACHED_PATTERNS)(to_card)


@traced_only_in_one_graph
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, then attends over old and new keys. It has no backward.

    `num_splits` only tunes the CUDA kernel, and changes no result.
    """
    if autocast_dtype(q):  # The caches cannot be cast, so they choose the dtype.
        q = q.to(k_cache.dtype)
        k, v = (None if new is None else new.to(k_cache.dtype) for new in (k, v))
    with torch.no_grad(), without_autocast(q):
        _check_tensors(q, k_cache, v_cache, k, v)
        batch, queries, added = *q.shape[:2], 0 if k is None else k.shape[1]
        options = FlashOptions(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
        if cache_seqlens is None and k is not None:
            raise ValueError("k and v need cache_seqlens, which says where they go")
        if block_table is not None and cache_batch_idx is not None:
            raise ValueError("cache_batch_idx does not go with block_table")
        rotary = None if rotary_cos is None or rotary_sin is None else (rotary_cos, rotary_sin, rotary_interleaved)
        if (rotary_cos is not None or rotary_sin is not None) and (k is None or rotary is None):
            raise ValueError("rotary_cos and rotary_sin go together, and need the new k and v")
        if is_in_graph():
            new = None if k is None or v is None else (k, v)
            where = (cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
            return _kvcache_in_graph.attend(q, (k_cache, v_cache), new, rotary, *where, options, return_softmax_lse)
        band, scoring = options.band(), options.scoring(q, "BSND", batch)
        capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
        used = _per_row("cache_seqlens", capacity if cache_seqlens is None else cache_seqlens, batch, capacity - added)
        ends = [length + added for length in used]
        firsts = _per_row("cache_leftpad", 0 if cache_leftpad is None else cache_leftpad, batch, capacity)
        if any(first > end for first, end in zip(firsts, ends, strict=True)):
            raise ValueError(f"cache_leftpad is {list(firsts)}, which is beyond the keys: they end at {ends}")
        if block_table is None:
            pages, rows = None, _cache_rows(cache_batch_idx, batch, len(k_cache))
        else:
            pages = Pages(block_table, k_cache, ends, "cache_seqlens")

        if rotary is not None and k is not None:
            q, k = _rotated(q, k, *rotary[:2], used, rotary_interleaved, queries_advance=band != FULL)
        if k is not None and v is not None and k.numel():
            places = [(row, length + n) for row, length in enumerate(used) for n in range(added)]
            places = [pages.place(row, token) if pages else (rows[row], token) for row, token in places]
            indices = tuple(_on_card(column, q.device) for column in zip(*places, strict=True))
            k_cache.index_put_(indices, k.flatten(0, 1))
            v_cache.index_put_(indices, v.flatten(0, 1))

        result = None
        if pages and band.within(queries, max(ends, default=0)) == FULL and not any(firsts):
            result = pages.decode(q, k_cache, v_cache, scoring, return_softmax_lse)
        if result is None:
            starts = [start for start, _ in pages.gathered_ranges] if pages else [row * capacity for row in rows]
            keys, values = (pages.gathered(cache) if pages else cache.flatten(0, 1) for cache in (k_cache, v_cache))
            samples = tuple(
                (row * queries, (row + 1) * queries, start + first, start + end)
                for row, (start, first, end) in enumerate(zip(starts, firsts, ends, strict=True))
            )
            pattern = Pattern(samples, band)
            out, lse = engine.attend_packed(q.flatten(0, 1), keys, values, pattern, scoring, return_softmax_lse)
            lse = None if lse is None else lse.unflatten(1, (batch, queries)).transpose(0, 1)
            result = out.unflatten(0, (batch, queries)), lse
    out, lse = result
    return out.contiguous() if lse is None else (out.contiguous(), lse.contiguous())


def _check_tensors(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None) -> None:
    checks.inputs(q, k_cache, v_cache, "BSND", ("q", "k_cache", "v_cache"), same_batch=False)
    if (k is None) != (v is None):
        raise ValueError("k and v go together, but only one was given")
    if k is not None and v is not None:
        checks.inputs(q, k, v, "BSND")
        for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
            if new.shape[2:] != cache.shape[2:]:
                raise ValueError(
                    f"{name} is {list(new.shape)}, whose heads do not fit {name}_cache {list(cache.shape)}"
                )


def _per_row(name: str, given: Any, batch: int, largest: int) -> tuple[int, ...]:
    is_each = isinstance(given, Sequence) or (isinstance(given, Tensor) and given.dim())
    values = host_copies.integers(name, given) if is_each else (operator.index(given),) * batch
    if len(values) != batch:
        raise ValueError(f"{name} must have one entry for each of the {batch} rows of q, not {len(values)}")
    for value in values:
        if not 0 <= value <= largest:
            raise ValueError(f"{name} has {value}, but the cache has room for 0 to {largest} in this call")
    return values


def _cache_rows(cache_batch_idx: Tensor | None, batch: int, cache_rows: int) -> Sequence[int]:
    if cache_batch_idx is not None:
        return _per_row("cache_batch_idx", cache_batch_idx, batch, cache_rows - 1)
    if cache_rows < batch:
        raise ValueError(f"k_cache has batch size {cache_rows}, but q has {batch}")
    return range(batch)


def _rotated(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, used: tuple[int, ...], interleaved: bool, queries_advance: bool
) -> tuple[Tensor, Tensor]:
    needed = max(used, default=0) + max(k.shape[1], q.shape[1] if queries_advance else 1)
    if len(cos) < needed:
        raise ValueError(f"rotary_cos has {len(cos)} positions, but this call needs {needed}")
    offsets = used[0] if len(set(used)) == 1 else _on_card(used, q.device)
    # Queries that share one position are rotated as if they were more heads of one token.
    tokens = q if queries_advance else q.flatten(1, 2)[:, None]
    tokens, k = (apply_rotary(each, cos, sin, offsets, interleaved=interleaved) for each in (tokens, k))
    return tokens.reshape(q.shape), k
