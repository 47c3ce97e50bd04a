"""flex_attention from ordinary operators, a tile of queries at a time, for any `score_mod` and `mask_mod`.

Each tile is computed again in backward, so memory is linear in length. Unlike the engine's chunked path, it is left
to autograd, which also finds the gradients of the tensors that `score_mod` captures.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from npu_compat.kernels.precision import upcast, without_autocast
from npu_compat.patches.attention.flex_masks import FlexMask
from npu_compat.patches.attention.flex_mods import RecordedMod

# A tile has as many scores as q and k have entries, but no fewer than these, or the host could not keep the card busy.
_MIN_SCORES, _MIN_ROWS = 1 << 18, 16


def attend(
    q: Tensor, k: Tensor, v: Tensor, score_mod: RecordedMod | None, mask: FlexMask | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output for BNSD inputs, and each row's log-sum-exp and largest score."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    height = max(_MIN_ROWS, max(_MIN_SCORES, q.numel() + k.numel()) // (batch * heads * keys))
    # As arguments, the captured tensors are saved, so autograd complains if one is changed before backward.
    captured = [tensor for mod in (score_mod, mask and mask.mod) if mod for tensor in mod.captured]
    k, v, results = upcast(k), upcast(v), []
    for start, part in zip(range(0, queries, height), q.split(height, 2), strict=True):
        rows = slice(start, start + part.shape[2])
        tile = functools.partial(
            _attend_tile, rows, mask.keys_of(rows) if mask else slice(0, keys), score_mod, mask, scale
        )
        if torch.is_grad_enabled():
            saved = [tensor for tensor in captured if not tensor.is_inference()]
            results.append(checkpoint(tile, part, k, v, *saved, use_reentrant=False, preserve_rng_state=False))
        else:
            results.append(tile(part, k, v))
    out, lse, top = (torch.cat(parts, 2) for parts in zip(*results, strict=True))
    return out, lse, top


def _attend_tile(
    rows: slice,
    keys: slice,
    score_mod: RecordedMod | None,
    mask: FlexMask | None,
    scale: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *captured: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, heads, height, _), groups = q.shape, k.shape[1]
    with without_autocast(q):
        # The query heads of a group become more rows, so that its keys are not repeated.
        scores = (upcast(q) * scale).reshape(batch, groups, -1, q.shape[-1]) @ k[:, :, keys].mT
        scores = scores.view(batch, heads, height, -1)
        if score_mod:
            ranges = ((0, batch), (0, heads), (rows.start, rows.stop), (keys.start, keys.stop))
            scores = score_mod.over([torch.arange(*ends, device=q.device) for ends in ranges], scores).to(k.dtype)
        if mask:
            scores = scores.masked_fill(~mask.visible(rows, keys), -math.inf)
        top = scores.detach().amax(-1, keepdim=True)
        is_fully_masked = top == -math.inf
        weights = (scores - top.masked_fill(is_fully_masked, 0)).exp()
        total = weights.sum(-1, keepdim=True).masked_fill(is_fully_masked, 1)
        out = (weights.reshape(batch, groups, -1, weights.shape[-1]) @ v[:, :, keys]).view(batch, heads, height, -1)
        return (out / total).to(q.dtype), (top + total.log())[..., 0], top[..., 0]
