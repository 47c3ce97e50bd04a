"""Exact attention from ordinary operators, a tile at a time. Backward computes each tile again, so memory is linear."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_compat.attention import first_order, key_ranges
from npu_compat.attention.pattern import CACHED_PATTERNS, Pattern
from npu_compat.attention.rows import RangesOnCard, to_card
from npu_compat.attention.scoring import Scoring
from npu_compat.attention.tiles import Tile, tiles
from npu_compat.kernels.precision import without_autocast
from npu_compat.torch_internals import capture, generators

_Operands = tuple[Tensor | None, ...]  # q, k, v, mask, slopes and sinks


class _Layout(NamedTuple):
    tiles: list[Tile]
    ranges: RangesOnCard
    own_key: Tensor
    sample: Tensor


@capture.cache(CACHED_PATTERNS)
def _layout(pattern: Pattern, queries: int, keys: int, scores_per_pair: int, device: torch.device) -> _Layout:
    ranges = key_ranges.of_pattern(key_ranges.Shape(1, queries, keys), pattern)
    own_key, sample = (to_card(column, device) for column in key_ranges.places(pattern, queries))
    return _Layout(tiles(pattern, ranges, scores_per_pair), RangesOnCard(ranges, device), own_key, sample.clamp(min=0))


def attend(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scoring: Scoring, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Output and log-sum-exp for BNSD inputs. Every row of the batch has the same pattern."""
    layout = _layout(pattern, q.shape[2], k.shape[2], len(q) * q.shape[1], q.device)
    slopes = scoring.alibi_slopes
    if slopes is not None:  # To [B or 1, N, Sq or 1, 1].
        per_sample = slopes.dim() == 2 and len(pattern.samples) > 1
        slopes = slopes.index_select(0, layout.sample).T[None] if per_sample else torch.atleast_2d(slopes)[..., None]
        slopes = slopes[..., None]
    sinks = None if scoring.sinks is None else scoring.sinks.view(1, -1, 1, 1)
    numbers = scoring._replace(alibi_slopes=None, sinks=None)
    return _Chunked.apply(layout, numbers, q, k, v, mask, slopes, sinks)


def _parts(operands: _Operands, tile: Tile) -> list[Tensor | None]:
    """Views of what one tile reads from each operand."""
    q, k, v, *broadcast = operands
    parts = [None if t is None else t[:, :, rows] for t, rows in ((q, tile.queries), (k, tile.keys), (v, tile.keys))]
    for t in broadcast:
        for axis, rows in enumerate(tile, 2):
            if t is not None and t.shape[axis] > 1:
                t = t.narrow(axis, rows.start, rows.stop - rows.start)
        parts.append(t)
    return parts


def _upcast(parts: list[Tensor | None], dtype: torch.dtype) -> list[Any]:
    return [part if part is None or part.dtype == torch.bool else part.detach().to(dtype) for part in parts]


def _attend_tile(
    parts: list[Any], tile: Tile, layout: _Layout, scoring: Scoring, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    q, k, v, mask, slopes, sinks = parts
    (batch, heads, rows, _), groups = q.shape, k.shape[1]
    # The query heads of a group become more rows, so that its keys are not repeated.
    scores = ((q * scoring.scale).reshape(batch, groups, -1, q.shape[-1]) @ k.mT).view(batch, heads, rows, -1)
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    key = torch.arange(tile.keys.start, tile.keys.stop, dtype=torch.int32, device=q.device)
    if slopes is not None:
        scores = scores - slopes * (key - layout.own_key[tile.queries, None]).abs().to(scores.dtype)
    hidden = ~layout.ranges.covers(key, tile.queries)
    if mask is not None and mask.dtype == torch.bool:
        hidden = hidden | ~mask
    elif mask is not None:
        scores = scores + mask
    scores = scores.masked_fill(hidden, -math.inf)
    top = scores.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    if sinks is not None:
        top = torch.maximum(top, sinks.detach())
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + (sinks - top).exp()
    is_fully_masked = total == 0
    total = total.masked_fill(is_fully_masked, 1)
    if scoring.dropout:
        chance = torch.rand(weights.shape, dtype=torch.float32, device=q.device, generator=generator)
        weights = weights.masked_fill(chance < scoring.dropout, 0) / (1 - scoring.dropout)
    out = (weights.view(batch, groups, -1, len(key)) @ v).view(batch, heads, rows, -1) / total
    return out, (top + total.log()).masked_fill(is_fully_masked, math.inf)[..., 0]


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: _Layout, scoring: Scoring, *operands: Any) -> tuple[Tensor, Tensor]:
        q, _, v = operands[:3]
        ctx.layout, ctx.scoring, ctx.dtype = layout, scoring, torch.promote_types(q.dtype, torch.float32)
        ctx.random_state = generators.default_generator(q.device).get_state() if scoring.dropout else None
        # The output follows the query's memory order, so that it is contiguous again in the caller's layout.
        heads_first = q.stride(1) > q.stride(2)
        shape = (*q.shape[:3], v.shape[-1])
        out = q.new_zeros(shape) if heads_first else q.new_zeros([shape[n] for n in (0, 2, 1, 3)]).transpose(1, 2)
        lse = q.new_full(shape[:3], math.inf, dtype=ctx.dtype)
        for tile in layout.tiles:
            parts = _upcast(_parts(operands, tile), ctx.dtype)
            out[:, :, tile.queries], lse[:, :, tile.queries] = _attend_tile(parts, tile, layout, scoring, None)
        ctx.save_for_backward(*operands)
        return out.detach(), lse

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: Any, grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
        operands, needed = saved, ctx.needs_input_grad[2:]
        wanted = [n for n, is_needed in enumerate(needed) if is_needed]
        totals = tuple(torch.zeros_like(t, dtype=ctx.dtype) if n in wanted else None for n, t in enumerate(operands))
        generator = None
        if ctx.random_state is not None:
            generator = torch.Generator(grad.device)
            generator.set_state(ctx.random_state)
        for tile in ctx.layout.tiles:
            parts = _upcast(_parts(operands, tile), ctx.dtype)
            leaves = [parts[n].requires_grad_() for n in wanted]
            with torch.enable_grad(), without_autocast(grad):
                results: tuple[Tensor, ...] = _attend_tile(parts, tile, ctx.layout, ctx.scoring, generator)
                results = results[: 1 + results[1].requires_grad]  # The log-sum-exp does not depend on v.
                grads = [each[:, :, tile.queries].to(ctx.dtype) for each in (grad, lse_grad)]
                shares = torch.autograd.grad(results, leaves, grads[: len(results)])
            for total, share in zip((t for t in _parts(totals, tile) if t is not None), shares, strict=True):
                total.add_(share)
        return None, None, *(None if t is None else t.to(like.dtype) for t, like in zip(totals, operands, strict=True))
