"""``flex_attention`` and ``create_block_mask`` on the NPU, in memory linear in length, compiled or not."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as upstream

from npu_compat.attention import checks, passes, prepared, stripes
from npu_compat.attention.pattern import FULL
from npu_compat.attention.scoring import Scoring, needs_gradient
from npu_compat.attention.tracing import never_traced
from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.patches.attention import flex_tiles
from npu_compat.patches.attention.flex_masks import FlexMask, indices_for
from npu_compat.patches.attention.flex_mods import RecordedMod
from npu_compat.patches.attention.sdpa_routes import in_order_of


def apply(edits: Edits) -> None:
    edits.wrap(upstream, "flex_attention", _flex_attention)
    edits.wrap(upstream, "create_block_mask", _create_block_mask)
    edits.wrap(upstream, "_validate_device", _accepting_the_card)


def _accepting_the_card(original: Callable[..., None]) -> Callable[..., None]:
    def validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
        if not query.is_npu:  # type: ignore[attr-defined]
            original(query, key, value)

    return validate_device


def _flex_attention(original: Callable[..., Any]) -> Callable[..., Any]:
    def flex_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_ours = type(query) in (Tensor, torch.nn.Parameter) and query.is_npu  # type: ignore[attr-defined]
        return (_attend if is_ours else original)(query, key, value, *args, **kwargs)

    return flex_attention


@never_traced
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    if return_lse and return_aux is not None:
        raise ValueError("pass either return_lse or return_aux, not both")
    q, k, v = _checked(query, key, value, block_mask, enable_gqa)
    scoring = checks.scoring(q, "BNSD", len(q), scale=scale)
    with_lse, with_top = return_lse or bool(return_aux and return_aux.lse), bool(return_aux and return_aux.max_scores)
    if not (q.numel() and k.numel()):
        out, _ = prepared.attend_band(q, k, v, FULL, scoring)
        lse = top = torch.full(q.shape[:3], -math.inf, device=q.device)
        out = out.transpose(1, 2)
    else:
        out, lse, top = _route(q, k, v, score_mod, block_mask, scoring, with_lse, with_top)
    out = in_order_of(query, out)
    if return_aux is not None:
        return out, upstream.AuxOutput(lse if with_lse else None, top if with_top else None)
    return (out, lse) if return_lse else out


def _checked(q: Tensor, k: Tensor, v: Tensor, block_mask: Any, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = checks.inputs(q, k, v, "BNSD", ("query", "key", "value"), same_batch=False)
    if q.shape[1] != k.shape[1] and not enable_gqa:
        raise ValueError(f"query has {q.shape[1]} heads and key has {k.shape[1]}, which needs enable_gqa=True")
    if len(k) not in (1, len(q)):
        raise ValueError(f"key has batch size {len(k)}, which does not broadcast to the {len(q)} of query")
    if block_mask is not None:
        checks.same_device("block_mask", block_mask.kv_num_blocks, q)
        lengths, is_one_block = (
            (q.shape[2], k.shape[2]),
            min(block_mask.BLOCK_SIZE) >= upstream._LARGE_SPARSE_BLOCK_SIZE,
        )
        if tuple(block_mask.shape[-2:]) != lengths and not is_one_block:
            raise ValueError(f"block_mask was created for the lengths {tuple(block_mask.shape[-2:])}, not {lengths}")
    return (q, k, v) if len(k) == len(q) else (q, k.expand(len(q), -1, -1, -1), v.expand(len(q), -1, -1, -1))


def _route(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: Any, scoring: Scoring, with_lse: bool, with_top: bool
) -> tuple[Tensor, Any, Any]:
    mask = None if block_mask is None else FlexMask(block_mask, q, k.shape[2])
    mod = score_mod and RecordedMod(score_mod, q.device, torch.promote_types(q.dtype, torch.float32))
    mod = None if mod is None or mod.is_identity else mod  # transformers always passes a score_mod.
    if mod:
        reason = "a score_mod"
    elif with_top:
        reason = "max_scores"
    elif (found := mask and mask.prepared()) or not mask:
        return *_fused(q, k, v, found, scoring, with_lse), None
    else:
        reason = "a mask_mod that is not made of documents, a window and prefixes"
    routes.ATTENTION["flex_attention in tiles"] += 1
    why = f"there is no fused operator for flex_attention with {reason}, so it runs in tiles: exact, but slower."
    routes.fallback("unfused", f"flex_attention: {reason}", why)
    return flex_tiles.attend(q, k, v, mod, mask, scoring.scale)


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Any, scoring: Scoring, with_lse: bool) -> tuple[Tensor, Any]:
    def attend(q: Tensor, k: Tensor, v: Tensor, with_lse: bool = False) -> Any:
        if mask is None:
            return prepared.attend_band(q, k, v, FULL, scoring, with_lse)
        return mask.attend(q, k, v, scoring, with_lse)

    def tokens_first(*tensors: Tensor) -> Tensor:
        return attend(*(tensor.transpose(1, 2) for tensor in tensors))[0]

    out, lse = attend(q, k, v, with_lse)
    if with_lse:
        if needs_gradient(q, k):
            lse = passes.with_gradient(lse, q.transpose(1, 2), k.transpose(1, 2), scoring.scale, tokens_first)
        lse = lse.masked_fill(lse == math.inf, -math.inf)  # The engine marks a fully masked row as flash-attn does.
    return out.transpose(1, 2), lse


def _create_block_mask(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @never_traced
    def create_block_mask(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        device = torch.empty(0, device="npu" if given["device"] is None else given["device"]).device
        if device.type != "npu" or given.get("compute_dq_write_order") or not (given["Q_LEN"] and given["KV_LEN"]):
            return original(*args, **kwargs)
        size = given["BLOCK_SIZE"]
        height, width = (size, size) if isinstance(size, int) else size
        leading, lengths = (given["B"] or 1, given["H"] or 1), (given["Q_LEN"], given["KV_LEN"])
        partial, full = _blocks(RecordedMod(given["mask_mod"], device), leading, lengths, height, width, device)
        blocks = (partial, full) if given.get("separate_full_blocks", True) else (partial | full, None)
        return upstream._create_sparse_block_from_block_mask(blocks, given["mask_mod"], lengths, height, width)

    return create_block_mask


@torch.no_grad()
def _blocks(
    mod: RecordedMod, leading: tuple[int, int], lengths: tuple[int, int], height: int, width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Which blocks are partly visible, and which fully. torch's own function builds the whole mask at once."""
    parts = []
    for rows in stripes.cut(lengths[0], math.prod(leading) * lengths[1], height):
        visible = mod.over(indices_for(mod, *leading, rows, slice(0, lengths[1]), device))
        parts.append(upstream._convert_mask_to_block_mask(visible, height, width, separate_full_blocks=True))
    partial, full = (torch.cat(each, 2).expand(*leading, -1, -1) for each in zip(*parts, strict=True))
    return partial, full
