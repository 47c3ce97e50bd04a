"""``memory_efficient_attention``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_compat.attention import checks, engine, top_left
from npu_compat.attention.pattern import FULL, Band, Pattern
from npu_compat.attention.scoring import Scoring
from npu_compat.attention.tracing import one_operator, traced_only_in_one_graph
from npu_compat.kernels.precision import without_autocast

from . import attn_bias, cutlass, flash
from .attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask, _BandMask, _PackedMask
from .common import AttentionOp, AttentionOpBase

MemoryEfficientAttentionCutlassOp = (cutlass.FwOp, cutlass.BwOp)
MemoryEfficientAttentionCutlassFwdFlashBwOp = (cutlass.FwOp, flash.BwOp)
MemoryEfficientAttentionFlashAttentionOp = (flash.FwOp, flash.BwOp)

__all__ = [
    "AttentionBias",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "attn_bias",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
]


@traced_only_in_one_graph
def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attention over [B, S, D], [B, S, N, D] or [B, S, groups, N, D] inputs."""
    ranks = [tensor.dim() if isinstance(tensor, Tensor) else None for tensor in (query, key, value)]
    if ranks not in ([3] * 3, [4] * 3, [5] * 3):
        raise ValueError(f"query, key and value must all have 3, 4 or 5 dimensions, not {ranks}")
    if query.dim() == 5 and key.stride(3) == value.stride(3) == 0:  # Heads that share their keys were expanded.
        key, value = key[:, :, :, :1], value[:, :, :, :1]
    q, k, v = (tensor[:, :, None] if tensor.dim() == 3 else tensor.flatten(2, -2) for tensor in (query, key, value))
    with without_autocast(q):  # xformers keeps the dtype that it is given.
        q, k, v = checks.inputs(q, k, v, "BSND", ("query", "key", "value"))
        out = _attend(q, k, v, attn_bias, checks.scoring(q, "BSND", len(q), scale=scale, dropout=p, names=_NAMES))
    return out.contiguous().view(*query.shape[:-1], value.shape[-1]).to(output_dtype or out.dtype)


memory_efficient_attention_forward = torch.no_grad()(memory_efficient_attention)
memory_efficient_attention_forward.__qualname__ = "memory_efficient_attention_forward"
_NAMES = ("scale", "p")


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Any, scoring: Scoring) -> Tensor:
    if isinstance(bias, _PackedMask):
        return _on_engine(q, k, v, bias._pattern(q.shape[:2], k.shape[1]), scoring)
    if isinstance(bias, Tensor) or hasattr(bias, "_bias"):
        added = bias if isinstance(bias, Tensor) else bias._bias
        if not added.is_floating_point():
            raise ValueError(f"attn_bias must hold floats to add to the scores, not {added.dtype}")
        added = added[:, None] if added.dim() == 3 else added.flatten(1, 2) if added.dim() == 5 else added
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        added, is_causal = checks.mask(added, q, k), not isinstance(bias, Tensor)
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, added, scoring.dropout, is_causal, scale=scoring.scale, enable_gqa=True
        )
        return out.transpose(1, 2)
    if bias is not None and not isinstance(bias, _BandMask):
        raise NotImplementedError(f"attn_bias of type {type(bias).__name__} is not supplied by npu_compat's xformers")
    band = FULL if bias is None else bias._band()
    if isinstance(bias, LowerTriangularMask):
        keys, band = top_left.of_batch(q.shape[1], k.shape[1])
        k, v = k[:, :keys], v[:, :keys]
    return _on_engine(q, k, v, band, scoring)


def _describe(q: Tensor, k: Tensor, v: Tensor, mask: Band | Pattern, scoring: Scoring) -> tuple[Tensor, bool]:
    return q.new_empty(*q.shape[:-1], v.shape[-1]), bool(scoring.dropout)


@one_operator(_describe)
def _on_engine(q: Tensor, k: Tensor, v: Tensor, mask: Band | Pattern, scoring: Scoring) -> Tensor:
    if isinstance(mask, Band):
        return engine.attend_batch(q, k, v, "BSND", mask, scoring)[0].contiguous()
    return engine.attend_packed(q[0], k[0], v[0], mask, scoring)[0][None].contiguous()
