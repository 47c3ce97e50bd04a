"""Attention over samples whose tokens are shared out among ranks.

With R ranks, each sample is cut into 2R equal chunks, and rank r holds chunks r and 2R - 1 - r. That gives every rank
the same share of a causal mask. With two ranks and 8 tokens, rank 0 holds 0 1 6 7 and rank 1 holds 2 3 4 5.

Each rank gathers all keys and values, and attends its own queries to them in one launch. It keeps only its own keys
for backward and gathers again there, so that no more than one layer's are ever held whole.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from npu_compat.attention.key_ranges import Array
from npu_compat.attention.passes import Passes
from npu_compat.attention.pattern import CACHED_PATTERNS, FULL, UNBOUNDED, Band, Pattern
from npu_compat.attention.rows import to_card
from npu_compat.attention.scoring import Scoring
from npu_compat.standins.absent import refusal
from npu_compat.torch_internals import capture

from ..distributed import gather_along_first_dim, reduce_scatter_along_first_dim

FLAG = "--context-parallel-size"


def _chunk_size(length: int, ranks: int) -> int:
    if length % (2 * ranks):
        raise ValueError(
            f"context parallelism on {ranks} ranks needs each sample padded to a multiple of {2 * ranks} tokens, "
            f"but one has {length}"
        )
    return length // (2 * ranks)


def own_positions(length: int, ranks: int, rank: int) -> Array:
    """Where this rank's tokens stand in a sample of that whole length."""
    if ranks == 1:
        return np.arange(length)
    return np.arange(length).reshape(2 * ranks, _chunk_size(length, ranks))[[rank, -1 - rank]].ravel()


def own_tokens(bounds: Sequence[int], ranks: int, rank: int) -> Array:
    """Where this rank's tokens stand in the whole packed batch."""
    parts = [start + own_positions(end - start, ranks, rank) for start, end in itertools.pairwise(bounds)]
    return np.concatenate([np.arange(0), *parts])


class _Layout(NamedTuple):
    pattern: Pattern  # Each of this rank's chunks is a sample, with its own copy of the keys that it can see.
    key_rows: Tensor  # The rows of the gathered keys that make up those copies.


@capture.cache(CACHED_PATTERNS)
def _layout(
    bounds: tuple[int, ...],
    lengths: tuple[int, ...],
    band: Band,
    tokens: int,
    ranks: int,
    rank: int,
    device: torch.device,
) -> _Layout:
    """`bounds` are those of the whole padded samples, `lengths` leave out the padding, and a rank has `tokens` rows."""
    gathered_row = np.empty(bounds[-1], np.int64)
    for other in range(ranks):
        gathered_row[own_tokens(bounds, ranks, other)] = other * tokens + np.arange(bounds[-1] // ranks)
    samples, key_rows, keys = [], [np.arange(0)], 0
    for (start, end), length in zip(itertools.pairwise(bounds), lengths, strict=True):
        size = _chunk_size(end - start, ranks)
        for first_row, chunk in ((start // ranks, rank), (start // ranks + size, 2 * ranks - 1 - rank)):
            first, stop = chunk * size, min((chunk + 1) * size, length)
            if first < stop:
                first_key = 0 if band.left == UNBOUNDED else max(first - band.left, 0)
                key_rows.append(gathered_row[start + first_key : start + (length if band == FULL else stop)])
                samples.append((first_row, first_row + stop - first, keys, keys + len(key_rows[-1])))
                keys += len(key_rows[-1])
    return _Layout(Pattern(tuple(samples), band), to_card(np.concatenate(key_rows), device))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: tuple[int, ...],
    lengths: tuple[int, ...],
    band: Band,
    scoring: Scoring,
    group: Any,
) -> Tensor:
    """Self-attention of this rank's [T, N, D] tokens."""
    ranks = dist.get_world_size(group)
    if band != FULL and band.right != 0:
        raise refusal("context parallelism with a window that is not causal", FLAG)
    if len(q) != len(k) or bounds[-1] > len(q) * ranks:
        raise ValueError(
            f"the samples end at token {bounds[-1]}, but each of {ranks} ranks has {len(q)} queries and {len(k)} keys"
        )
    layout = _layout(bounds, lengths, band, len(q), ranks, dist.get_rank(group), q.device)
    passes = Passes("TND", layout.pattern, scoring._replace(sinks=None))
    return _GatheredAttention.apply(q, k, v, scoring.sinks, passes, layout.key_rows, group)


def _visible_keys(k: Tensor, v: Tensor, rows: Tensor, group: Any) -> list[Tensor]:
    gathered = gather_along_first_dim(torch.cat([k, v], -1), group)[0]
    return [part.index_select(0, rows) for part in gathered.split([k.shape[-1], v.shape[-1]], -1)]


class _GatheredAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, passes: Passes, rows: Tensor, group: Any
    ) -> Tensor:
        out, lse, ctx.random_state = passes.forward(q, *_visible_keys(k, v, rows, group))
        if sinks is not None:  # A sink is one more block of keys, whose value is zero.
            out = (out * (lse - sinks[:, None]).sigmoid().t()[..., None]).to(out.dtype)
            lse = torch.where(lse.isinf(), lse, torch.logaddexp(lse, sinks[:, None]))
        ctx.passes, ctx.rows, ctx.group = passes, rows, group
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        inputs = (q, *_visible_keys(k, v, ctx.rows, ctx.group))
        of_q, *of_copies = ctx.passes.backward(grad, inputs, out, lse, ctx.random_state)
        both = torch.cat(of_copies, -1)
        gathered = both.new_zeros(len(k) * dist.get_world_size(ctx.group), *both.shape[1:])
        gathered.index_add_(0, ctx.rows, both)
        of_k, of_v = reduce_scatter_along_first_dim(gathered, ctx.group)[0].split([k.shape[-1], v.shape[-1]], -1)
        of_sinks = None
        if ctx.needs_input_grad[3]:
            of_sinks = -((sinks[:, None] - lse).exp() * (grad.float() * out).sum(-1).t()).sum(-1)
        return of_q, of_k, of_v, of_sinks, None, None, None
