"""Causal attention in which the first query stands at the first key, as in sdpa and xformers.

The engine follows flash-attn, where the last query stands at the last key. The two agree for equal lengths.
"""

from __future__ import annotations

from collections.abc import Iterator

from npu_compat.attention.pattern import UNBOUNDED, Band, Pattern, Sample
from npu_compat.core import routes


def of_batch(queries: int, keys: int) -> tuple[int, Band]:
    """How many of the keys any query sees, and the band over those."""
    return min(queries, keys), Band(right=max(0, queries - keys))


def of_samples(samples: tuple[Sample, ...], left: int = UNBOUNDED) -> Pattern:
    return Pattern(tuple(piece for sample in samples for piece in _pieces(sample, left)), Band(left, 0))


def _pieces(sample: Sample, left: int) -> Iterator[Sample]:
    q_start, q_end, k_start, k_end = sample
    square = min(q_end - q_start, k_end - k_start)
    yield q_start, q_start + square, k_start, k_start + square
    if square and q_start + square < q_end:
        routes.fallback(
            "costly",
            "causal attention with more queries than keys",
            "a packed causal sample has more queries than keys, so its keys are copied for each further query.",
        )
        for query in range(q_start + square, q_end):
            first = k_start if left == UNBOUNDED else max(k_start, k_start + query - q_start - left)
            yield query, query + 1, min(first, k_end), k_end
