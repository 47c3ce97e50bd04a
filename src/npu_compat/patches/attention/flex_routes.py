"""Chooses between the fused operators and tiles for one call of flex_attention."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as upstream

from npu_compat.attention import checks, passes, prepared
from npu_compat.attention.pattern import FULL
from npu_compat.attention.scoring import Scoring, needs_gradient
from npu_compat.core import routes
from npu_compat.patches.attention import flex_tiles
from npu_compat.patches.attention.flex_masks import FlexMask
from npu_compat.patches.attention.flex_mods import RecordedMod
from npu_compat.patches.attention.sdpa_routes import in_order_of
from npu_compat.torch_internals import capture


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    with_lse: bool,
    with_top: bool,
) -> tuple[Tensor, Any, Any]:
    """The output and, at least if asked for, each row's log-sum-exp and largest score."""
    q, k, v = _checked(query, key, value, block_mask, enable_gqa)
    scoring = checks.scoring(q, "BNSD", len(q), scale=scale)
    if q.numel() and k.numel():
        out, lse, top = _route(q, k, v, score_mod, block_mask, scoring, with_lse, with_top)
    else:
        out = prepared.attend_band(q, k, v, FULL, scoring)[0].transpose(1, 2)
        lse = top = torch.full(q.shape[:3], -math.inf, device=q.device)
    return in_order_of(query, out), lse, top


def _checked(q: Tensor, k: Tensor, v: Tensor, block_mask: Any, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = checks.inputs(q, k, v, "BNSD", ("query", "key", "value"), same_batch=False)
    if q.shape[1] != k.shape[1] and not enable_gqa:
        raise ValueError(f"query has {q.shape[1]} heads and key has {k.shape[1]}, which needs enable_gqa=True")
    if len(k) not in (1, len(q)):
        raise ValueError(f"key has batch size {len(k)}, which does not broadcast to the {len(q)} of query")
    if block_mask is not None:
        checks.same_device("block_mask", block_mask.kv_num_blocks, q)
        lengths = (q.shape[2], k.shape[2])
        is_one_block = min(block_mask.BLOCK_SIZE) >= upstream._LARGE_SPARSE_BLOCK_SIZE
        made_for = tuple(getattr(block_mask, "seq_lengths", lengths))  # A compiled graph has checked them already.
        if made_for != lengths and not is_one_block:
            raise ValueError(f"block_mask was created for the lengths {made_for}, not {lengths}")
    return (q, k, v) if len(k) == len(q) else (q, k.expand(len(q), -1, -1, -1), v.expand(len(q), -1, -1, -1))


def _route(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: Any, scoring: Scoring, with_lse: bool, with_top: bool
) -> tuple[Tensor, Any, Any]:
    mask = None if block_mask is None else FlexMask(block_mask, q, k.shape[2])
    mod = None
    if score_mod is not None:
        recorded = RecordedMod(score_mod, q.device, torch.promote_types(q.dtype, torch.float32))
        mod = None if recorded.is_identity else recorded  # transformers always passes a score_mod.
    if mod is not None:
        reason = "a score_mod"
    elif with_top:
        reason = "max_scores"
    else:
        recognised = None if mask is None else mask.prepared()
        if mask is None or recognised is not None:
            return *_fused(q, k, v, recognised, scoring, with_lse), None
        irregular = "a mask_mod that is not made of documents, a window and prefixes"
        reason = "a block mask in a captured graph" if capture.is_capturing() else irregular
    routes.ATTENTION["flex_attention in tiles"] += 1
    why = f"there is no fused operator for flex_attention with {reason}, so it runs in tiles: exact, but slower."
    routes.fallback("unfused", f"flex_attention: {reason}", why)
    return flex_tiles.attend(q, k, v, mod, mask, scoring.scale)


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Any, scoring: Scoring, with_lse: bool) -> tuple[Tensor, Any]:
    def attend(q: Tensor, k: Tensor, v: Tensor, with_lse: bool = False) -> Any:
        if mask is None:
            return prepared.attend_band(q, k, v, FULL, scoring, with_lse)
        return mask.attend(q, k, v, scoring, with_lse)

    def tokens_first(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))[0]

    out, lse = attend(q, k, v, with_lse)
    if with_lse:
        if needs_gradient(q, k):
            lse = passes.with_gradient(lse, q.transpose(1, 2), k.transpose(1, 2), scoring.scale, tokens_first)
        lse = lse.masked_fill(lse == math.inf, -math.inf)  # The engine marks a fully masked row as flash-attn does.
    return out.transpose(1, 2), lse
