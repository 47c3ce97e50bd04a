"""Chooses the route for checked inputs. The public function, flash_attn and transformers all come through here."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_compat.attention import batched, chunked, decode, key_ranges, packed, training_operator
from npu_compat.attention.pattern import CACHED_PATTERNS, FULL, Band, Pattern, batch_samples
from npu_compat.attention.plan import Unplannable, plan
from npu_compat.attention.rows import RangesOnCard, Unpadded, to_card
from npu_compat.attention.scoring import Result, Scoring
from npu_compat.core import routes
from npu_compat.kernels.precision import without_autocast
from npu_compat.torch_internals import capture
from npu_compat.torch_internals.cards import on_card

_UNEQUAL_ALIBI = "ALiBi where queries and keys differ in number"


def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    scoring: Scoring,
    with_lse: bool = False,
    unpadded: Unpadded | None = None,
) -> Result:
    """Attention over [T, N, D] inputs."""
    with without_autocast(q):
        reason = training_operator.fallback_reason(q, k, v, "TND", scoring) or plan_reason(pattern, scoring)
        if reason is None and plan(pattern).launches:
            decoded = decode.attend_packed(q, k, v, pattern, scoring, with_lse) if unpadded is None else None
            return decoded or packed.attend(q, k, v, pattern, scoring, with_lse, unpadded)
        if unpadded is None:
            out, lse = attend_packed_unfused(q, k, v, pattern, scoring, reason)
        else:
            queries, keys = _sent_to_card(unpadded, q.device)
            out, lse = attend_packed_unfused(q[queries], k[keys], v[keys], pattern, scoring, reason)
            out = out.new_zeros(len(q), *out.shape[1:]).index_copy(0, queries, out)
            lse = lse.new_full((len(lse), len(q)), torch.inf).index_copy(1, queries, lse)
        return out, lse if with_lse else None


@capture.cache(CACHED_PATTERNS)
def _sent_to_card(unpadded: Unpadded, device: torch.device) -> tuple[Tensor, Tensor]:
    return to_card(unpadded.queries, device).long(), to_card(unpadded.keys, device).long()


def attend_packed_unfused(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scoring: Scoring, reason: str | None
) -> tuple[Tensor, Tensor]:
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    out, lse = _attend_unfused(q, k, v, pattern, scoring, None, reason)
    return out[0].transpose(0, 1), lse[0]


def attend_batch(
    q: Tensor, k: Tensor, v: Tensor, layout: str, band: Band, scoring: Scoring, with_lse: bool = False
) -> Result:
    """Attention over BNSD or BSND inputs, in which each row is one sample."""
    axis = layout.index("S")
    sample = (0, q.shape[axis], 0, k.shape[axis])
    with without_autocast(q):
        reason = training_operator.fallback_reason(q, k, v, layout, scoring)
        reason = reason or _alibi_reason(scoring, band.trim(sample))
        if reason is None and q.numel() and k.numel():
            return batched.attend(q, k, v, layout, band, scoring, with_lse)
        q, k, v = (tensor.transpose(axis, 2) for tensor in (q, k, v))
        out, lse = _attend_unfused(q, k, v, Pattern((sample,) if len(q) else (), band), scoring, None, reason)
        return out.transpose(axis, 2), lse if with_lse else None


def attend_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    scoring: Scoring,
    with_lse: bool = False,
    unpadded: Unpadded | None = None,
) -> Result:
    """Attention over BNSD inputs, under a pattern over their rows laid end to end. The output is BSND."""
    rows = (len(q), q.shape[2])
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v))
    out, lse = attend_packed(q, k, v, pattern, scoring, with_lse, unpadded)
    return out.unflatten(0, rows), None if lse is None else lse.unflatten(1, rows).transpose(0, 1)


def attend_masked(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, pattern: Pattern | None, scoring: Scoring, with_lse: bool = False
) -> Result:
    """Attention over BNSD inputs, under a four-dimensional mask and, if given, a pattern over `batch_samples`."""
    batch, queries, keys = len(q), q.shape[2], k.shape[2]
    pattern = pattern or Pattern(())
    one_row = Pattern(batch_samples(min(batch, 1), queries, keys), pattern.band.within(queries, keys))
    is_bool = mask.dtype == torch.bool
    with without_autocast(q):
        if pattern.spans:
            mask = masked_by(mask, _ranges(pattern, batch, queries, keys, q.device).dense())
            one_row = one_row._replace(band=FULL)
        reason = training_operator.fallback_reason(q, k, v, "BNSD", scoring)
        reason = reason or _alibi_reason(scoring, (0, queries, 0, keys))
        reason = reason or (None if is_bool else "an additive mask")
        if reason or not (q.numel() and k.numel()):
            out, lse = _attend_unfused(q, k, v, one_row, scoring, mask, reason)
            return out, lse if with_lse else None
        if one_row.band != FULL:
            mask = mask & _ranges(one_row, 1, queries, keys, q.device).dense()
        return batched.attend_masked(q, k, v, mask, scoring, with_lse)


@capture.cache(CACHED_PATTERNS)
def _ranges(pattern: Pattern, batch: int, queries: int, keys: int, device: torch.device) -> RangesOnCard:
    return RangesOnCard(key_ranges.of_pattern(key_ranges.Shape(batch, queries, keys), pattern), device)


def masked_by(mask: Tensor, visible: Tensor) -> Tensor:
    """A bool or additive mask that also hides what `visible` hides."""
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -torch.inf)


def _alibi_reason(scoring: Scoring, sample: tuple[int, int, int, int]) -> str | None:
    q_start, q_end, k_start, k_end = sample
    return _UNEQUAL_ALIBI if scoring.alibi_slopes is not None and q_end - q_start != k_end - k_start else None


def plan_reason(pattern: Pattern, scoring: Scoring) -> str | None:
    try:
        launches = plan(pattern)
    except Unplannable as error:
        return str(error)
    if scoring.alibi_slopes is None or packed.takes_slopes(launches):
        return None
    return "ALiBi with spans" if pattern.spans else _UNEQUAL_ALIBI


def _attend_unfused(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scoring: Scoring, mask: Tensor | None, reason: str | None
) -> tuple[Tensor, Tensor]:
    """Without a reason to fall back there is nothing to compute, and this only makes zeros that have a gradient."""
    if reason:
        routes.ATTENTION["chunked"] += 1
    if on_card(q) and q.dtype == torch.float64:
        routes.fallback(
            "cpu", "attention: float64", "the NPU multiplies no float64, so such attention runs on the CPU."
        )
        mask, slopes, sinks = (None if t is None else t.cpu() for t in (mask, scoring.alibi_slopes, scoring.sinks))
        scoring = scoring._replace(alibi_slopes=slopes, sinks=sinks)
        out, lse = chunked.attend(q.cpu(), k.cpu(), v.cpu(), pattern, scoring, mask)
        return out.to(q.device), lse.to(q.device)
    if reason:
        why = f"there is no fused attention operator for {reason}, so it runs in chunks: exact, but slower."
        routes.fallback("unfused", f"attention: {reason}", why)
    return chunked.attend(q, k, v, pattern, scoring, mask)
