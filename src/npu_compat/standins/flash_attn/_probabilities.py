"""The probabilities that `return_attn_probs` gives with dropout, whose sign tells which were dropped."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from npu_compat.attention import engine
from npu_compat.attention.pattern import Pattern
from npu_compat.attention.scoring import Scoring
from npu_compat.kernels.precision import without_autocast

_PADDED_TO = 128


def attend_with_probabilities(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scoring: Scoring
) -> tuple[Tensor, Tensor, Tensor]:
    """For [T, N, D] inputs: the output, lse of [N, T] and probabilities of [samples, N, Sq, Skv], padded."""
    most_queries = max((end - start for start, end, _, _ in pattern.samples), default=0)
    most_keys = max((end - start for _, _, start, end in pattern.samples), default=0)
    rows, columns = (math.ceil(length / _PADDED_TO) * _PADDED_TO for length in (most_queries, most_keys))
    # With one more channel of the values for each key of a sample, the output holds the weights themselves.
    marks = torch.zeros(len(k), columns, dtype=torch.float32, device="cpu")
    for _, _, start, end in pattern.samples:
        marks[start:end].diagonal().fill_(1)
    marks = marks.to(v.device)[:, None].expand(-1, v.shape[1], -1)

    def weighted(values: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        reason = "return_attn_probs with dropout"
        return engine.attend_packed_unfused(q.float(), k.float(), values, pattern, scoring, reason)

    with without_autocast(q):
        both, lse = weighted(torch.cat([v.float(), marks], -1), scoring)
        out, kept = both.split([v.shape[-1], columns], -1)
        with torch.no_grad():
            weights, _ = weighted(marks, scoring._replace(dropout=0.0))
    signed = torch.where(kept > 0, weights, -weights)
    probabilities = q.new_zeros(len(pattern.samples), q.shape[1], rows, columns)
    for own, (start, end, _, _) in zip(probabilities, pattern.samples, strict=True):
        own[:, : end - start] = signed[start:end].transpose(0, 1)
    return out.to(q.dtype).contiguous(), lse.detach(), probabilities
