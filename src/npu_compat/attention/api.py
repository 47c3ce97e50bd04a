"""The public function."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from torch import Tensor

from npu_compat.attention import checks, engine, host_copies, in_graph
from npu_compat.attention.pattern import Pattern, Span, batch_samples, checked_spans, packed_samples
from npu_compat.attention.tracing import one_operator


def _describe(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, bool]:
    q, k, v = checks.inputs(q, k, v, "BNSD" if options.get("cu_seqlens") is None else "TND")
    return q.new_empty(*q.shape[:-1], v.shape[-1]), bool(options.get("dropout"))


@one_operator(_describe)
def fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    cu_seqlens_k: Tensor | Sequence[int] | None = None,
    causal: bool = False,
    spans: Tensor | Sequence[Any] | None = None,
    span_sees: Literal["prefix", "itself"] = "prefix",
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Attention on the NPU's fused operators; exact, in chunks, where they do not fit and on other devices.

    A query that sees no key gives zeros. Bad input raises a ValueError that names the argument.

    Args:
        q, k, v: [B, N, S, D], or [T, N, D] with `cu_seqlens`. k and v may have fewer heads, and v another head size.
        cu_seqlens: The boundaries of packed samples, starting with 0. A sequence on the host saves a read.
        cu_seqlens_k: Those of the keys, if they differ.
        causal: Hide later keys. The last query of a sample stands at its last key, as in flash-attn.
        spans: Half-open (start, end) ranges of queries whose tokens see each other: over the packed axis, or one
            list for each row of a batch.
        span_sees: With "prefix" a span also sees what precedes it in its sample; with "itself", nothing else.
        scale: The factor on the scores. The default is D ** -0.5.
        window: (left, right): how many keys a query sees before and after its own, -1 for all. It never hides a
            query's own span.
        dropout: The share of weights to drop. It applies whenever it is above 0.
        softcap: Scores become softcap * tanh(score / softcap).
        alibi_slopes: [N] or [samples, N]. Adds -slope * distance to the scores.
        sinks: [N]. One more logit for each head, which takes weight but has no value.
        mask: For a batch only, broadcastable to [B, N, Sq, Skv]: bool (True = visible), or a float to add.

    Returns:
        The output, in the layout of q and with the head size of v.
    """
    if span_sees not in ("prefix", "itself"):
        raise ValueError(f'span_sees must be "prefix" or "itself", not {span_sees!r}')
    if cu_seqlens is None and (cu_seqlens_k is not None or (isinstance(q, Tensor) and q.dim() == 3)):
        raise ValueError("packed inputs (a q of [T, N, D], or cu_seqlens_k) need cu_seqlens")
    if cu_seqlens is not None and mask is not None:
        raise ValueError("mask is for [B, N, S, D] inputs, and does not go with cu_seqlens")
    layout = "BNSD" if cu_seqlens is None else "TND"
    q, k, v = checks.inputs(q, k, v, layout)
    band = checks.band(causal, window)
    options = {"scale": scale, "dropout": dropout, "softcap": softcap, "alibi_slopes": alibi_slopes, "sinks": sinks}
    bounds: Any = (cu_seqlens, cu_seqlens if cu_seqlens_k is None else cu_seqlens_k)
    if spans is None and in_graph.must_follow(*bounds):
        scoring = checks.scoring(q, layout, len(bounds[0]) - 1, **options)  # type: ignore[arg-type]
        return in_graph.attend_packed(q, k, v, bounds[0], bounds[1], band, scoring, False)[0]
    if cu_seqlens is None:
        samples = batch_samples(len(q), q.shape[2], k.shape[2])
        ranges = _spans_of_rows(spans, len(q), q.shape[2])
    else:
        q_bounds = k_bounds = host_copies.integers("cu_seqlens", cu_seqlens)
        if cu_seqlens_k is not None and cu_seqlens_k is not cu_seqlens:
            k_bounds = host_copies.integers("cu_seqlens_k", cu_seqlens_k)
        names = ("cu_seqlens", "cu_seqlens, used for k too," if cu_seqlens_k is None else "cu_seqlens_k")
        samples = packed_samples(q_bounds, k_bounds, len(q), len(k), names)
        ranges = _pairs("spans", spans)
    pattern = Pattern(samples, band, checked_spans(ranges, samples) if ranges else (), span_sees)
    scoring = checks.scoring(q, layout, len(samples), **options)  # type: ignore[arg-type]
    if cu_seqlens is not None:
        return engine.attend_packed(q, k, v, pattern, scoring)[0]
    if mask is not None:
        return engine.attend_masked(q, k, v, checks.mask(mask, q, k), pattern, scoring)[0]
    if pattern.spans:
        return engine.attend_rows(q, k, v, pattern, scoring)[0].transpose(1, 2)
    return engine.attend_batch(q, k, v, layout, band, scoring)[0]


def _on_host(name: str, spans: Any) -> Any:
    """A tensor of ranges as nested lists, after one read."""
    if not isinstance(spans, Tensor):
        return spans
    return np.reshape(host_copies.flattened(name, spans) if spans.numel() else (), spans.shape).tolist()


def _pairs(name: str, spans: Any) -> tuple[Span, ...]:
    spans = () if spans is None else _on_host(name, spans)
    try:
        return tuple([(operator.index(start), operator.index(end)) for start, end in spans])
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a list of (start, end) integer pairs, not {spans!r:.80}") from None


def _spans_of_rows(spans: Any, batch: int, length: int) -> tuple[Span, ...]:
    """The spans of each row, moved to where that row is when all are laid end to end."""
    rows = _on_host("spans", spans)
    if rows is None:
        return ()
    if not hasattr(rows, "__len__") or len(rows) not in (0, batch):
        raise ValueError(f"spans must hold one list for each of the {batch} rows of the batch, not {rows!r:.80}")
    moved: list[Span] = []
    for number, row in enumerate(rows):
        name, offset = f"spans[{number}]", number * length
        # The cache is bypassed, since a batch's many rows would flush it.
        own = checked_spans.__wrapped__(_pairs(name, row), ((0, length, 0, length),), name)
        moved += [(start + offset, end + offset) for start, end in own]
    return tuple(moved)
