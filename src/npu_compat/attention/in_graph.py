"""Attention whose lengths stay on the card, so that a captured graph follows them from one replay to the next.

The fused operators take lengths as host integers, which a capture would freeze. They take a mask as a tensor, so the
lengths become a mask here, by operators that are themselves captured.
"""

from __future__ import annotations

import torch
from torch import Tensor

from npu_compat.attention import engine
from npu_compat.attention.pattern import UNBOUNDED, Band
from npu_compat.attention.scoring import Result, Scoring
from npu_compat.core import routes
from npu_compat.torch_internals import capture

# Packed samples need a mask over all their tokens. This allows 8,192 of them, for 64 MiB.
_MOST_PAIRS = 2**26


def must_follow(*boundaries: object) -> bool:
    """Whether a graph is being captured, and these are tensors on the card, which may change before a replay."""
    return capture.is_capturing() and all(isinstance(each, Tensor) and not each.is_cpu for each in boundaries)


def attend(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, own: Tensor, end: Tensor, band: Band, scoring: Scoring, lse: bool
) -> Result:
    """BNSD inputs. A query stands at the key `own`, and sees those from `first` up to `end` that are in the band.

    The three are [B, Sq or 1]. ALiBi's slopes must be broadcastable to [B, N, Sq].
    """
    routes.fallback(
        "costly",
        "attention lengths in a graph",
        "the NPU's attention takes lengths on the host, so in a graph they become a mask, and each replay reads the "
        "whole cache or all packed tokens. Make these no longer than you need.",
    )
    if band.left != UNBOUNDED:
        first = torch.maximum(first, own - band.left)
    if band.right != UNBOUNDED:
        end = torch.minimum(end, own + (band.right + 1))
    key = torch.arange(k.shape[2], dtype=own.dtype, device=q.device)
    mask = (key >= first[:, None, :, None]) & (key < end[:, None, :, None])
    slopes = scoring.alibi_slopes
    if slopes is not None:
        mask = engine.masked_by(-slopes[..., None] * (key - own[:, None, :, None]).abs(), mask)
    return engine.attend_masked(q, k, v, mask, None, scoring._replace(alibi_slopes=None), lse)


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, q_bounds: Tensor, k_bounds: Tensor, band: Band, scoring: Scoring, with_lse: bool
) -> Result:
    """[T, N, D] inputs, with the boundaries of their samples. Tokens after the last sample give zeros."""
    if q_bounds.dim() != 1 or q_bounds.shape != k_bounds.shape or len(q_bounds) < 2:
        shapes = f"{list(q_bounds.shape)} and {list(k_bounds.shape)}"
        raise ValueError(f"the cu_seqlens of queries and keys must both be [samples + 1], not {shapes}")
    if len(q) * len(k) > _MOST_PAIRS:
        raise RuntimeError(
            f"packed attention over {len(q):,} queries and {len(k):,} keys cannot be captured in a graph: following "
            "cu_seqlens there takes a mask over all of them. Run it outside the graph."
        )
    query, key = (torch.arange(len(each), dtype=q_bounds.dtype, device=q.device) for each in (q, k))
    sample = (query[:, None] >= q_bounds[1:-1]).sum(-1)
    first, end, q_end = (bounds.index_select(0, sample) for bounds in (k_bounds[:-1], k_bounds[1:], q_bounds[1:]))
    own, is_padding = query + end - q_end, query >= q_bounds[-1]
    # Padding may hold anything, and a weight of zero does not hide a NaN.
    q = q.masked_fill(is_padding[:, None, None], 0)
    k, v = (each.masked_fill((key >= k_bounds[-1])[:, None, None], 0) for each in (k, v))
    slopes = scoring.alibi_slopes
    if slopes is not None:
        scoring = scoring._replace(alibi_slopes=slopes[:, None] if slopes.dim() == 1 else slopes[sample].T)
    q, k, v = (each.transpose(0, 1)[None] for each in (q, k, v))
    out, lse = attend(q, k, v, first[None], own[None], end.masked_fill(is_padding, 0)[None], band, scoring, with_lse)
    return out[0].transpose(0, 1), None if lse is None else lse[0]
