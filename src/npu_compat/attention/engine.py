"""Chooses the route for checked inputs. The public function, flash_attn and transformers all come through here."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from npu_compat.attention import batched, chunked, decode, operators, packed
from npu_compat.attention.pattern import FULL, Band, Pattern, batch_samples
from npu_compat.attention.plan import Unplannable, plan
from npu_compat.attention.scoring import Result, Scoring
from npu_compat.core import routes
from npu_compat.kernels.precision import without_autocast

_UNEQUAL_ALIBI = "ALiBi where queries and keys differ in number"


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scoring: Scoring, with_lse: bool = False
) -> Result:
    """Attention over [T, N, D] inputs."""
    with without_autocast(q):
        obstacle = operators.obstacle(q, k, v, "TND", scoring) or _plan_obstacle(pattern, scoring)
        if obstacle is None and plan(pattern).launches:
            arguments = (q, k, v, pattern, scoring, with_lse)
            return decode.attend_packed(*arguments) or packed.attend(*arguments)
        out, lse = attend_packed_unfused(q, k, v, pattern, scoring, obstacle)
        return out, lse if with_lse else None


def attend_packed_unfused(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scoring: Scoring, obstacle: str | None
) -> tuple[Tensor, Tensor]:
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    out, lse = _attend_unfused(q, k, v, pattern, scoring, None, obstacle)
    return out[0].transpose(0, 1), lse[0]


def attend_batch(
    q: Tensor, k: Tensor, v: Tensor, layout: str, band: Band, scoring: Scoring, with_lse: bool = False
) -> Result:
    """Attention over BNSD or BSND inputs, in which each row is one sample."""
    axis = layout.index("S")
    sample = (0, q.shape[axis], 0, k.shape[axis])
    with without_autocast(q):
        obstacle = operators.obstacle(q, k, v, layout, scoring) or _alibi_obstacle(scoring, band.trim(sample))
        if obstacle is None and q.numel() and k.numel():
            return batched.attend(q, k, v, layout, band, scoring, with_lse)
        q, k, v = (tensor.transpose(axis, 2) for tensor in (q, k, v))
        out, lse = _attend_unfused(q, k, v, Pattern((sample,) if len(q) else (), band), scoring, None, obstacle)
        return out.transpose(axis, 2), lse if with_lse else None


def attend_rows(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scoring: Scoring) -> Tensor:
    """Attention over BNSD inputs, under a pattern over their rows laid end to end."""
    rows = (len(q), q.shape[2])
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v))
    return attend_packed(q, k, v, pattern, scoring)[0].unflatten(0, rows).transpose(1, 2)


def attend_masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, pattern: Pattern, scoring: Scoring) -> Tensor:
    """Attention over BNSD inputs, under both a four-dimensional mask and a pattern over `batch_samples`."""
    batch, queries, keys = len(q), q.shape[2], k.shape[2]
    one_row = Pattern(batch_samples(min(batch, 1), queries, keys), pattern.band.within(queries, keys))
    is_bool = mask.dtype == torch.bool
    with without_autocast(q):
        if pattern.spans:
            visible = chunked.visible(pattern, batch, queries, keys, q.device)
            mask = mask & visible if is_bool else torch.where(visible, mask, -math.inf)
            one_row = one_row._replace(band=FULL)
        obstacle = operators.obstacle(q, k, v, "BNSD", scoring) or _alibi_obstacle(scoring, (0, queries, 0, keys))
        obstacle = obstacle or (None if is_bool else "an additive mask")
        if obstacle or not (q.numel() and k.numel()):
            return _attend_unfused(q, k, v, one_row, scoring, mask, obstacle)[0]
        if one_row.band != FULL:
            mask = mask & chunked.visible(one_row, 1, queries, keys, q.device)
        return batched.attend_masked(q, k, v, mask, scoring)


def _alibi_obstacle(scoring: Scoring, sample: tuple[int, int, int, int]) -> str | None:
    q_start, q_end, k_start, k_end = sample
    return _UNEQUAL_ALIBI if scoring.alibi_slopes is not None and q_end - q_start != k_end - k_start else None


def _plan_obstacle(pattern: Pattern, scoring: Scoring) -> str | None:
    try:
        launches = plan(pattern)
    except Unplannable as reason:
        return str(reason)
    if scoring.alibi_slopes is None or packed.takes_slopes(launches):
        return None
    return "ALiBi with spans" if pattern.spans else _UNEQUAL_ALIBI


def _attend_unfused(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scoring: Scoring, mask: Tensor | None, obstacle: str | None
) -> tuple[Tensor, Tensor]:
    """Without an obstacle there is nothing to compute, and this only makes zeros that have a gradient."""
    if obstacle:
        routes.ATTENTION["chunked"] += 1
    if q.device.type == "npu" and q.dtype == torch.float64:
        routes.fallback(
            "cpu", "attention: float64", "the NPU multiplies no float64, so such attention runs on the CPU."
        )
        mask, slopes, sinks = (None if t is None else t.cpu() for t in (mask, scoring.alibi_slopes, scoring.sinks))
        scoring = scoring._replace(alibi_slopes=slopes, sinks=sinks)
        out, lse = chunked.attend(q.cpu(), k.cpu(), v.cpu(), pattern, scoring, mask)
        return out.to(q.device), lse.to(q.device)
    if obstacle:
        why = f"there is no fused attention operator for {obstacle}, so it runs in chunks: exact, but slower."
        routes.fallback("unfused", f"attention: {obstacle}", why)
    return chunked.attend(q, k, v, pattern, scoring, mask)
