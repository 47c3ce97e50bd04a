"""Puts flash-attn's arguments in the engine's terms."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_compat.attention import checks, engine, host_copies, in_graph
from npu_compat.attention.pages import Pages
from npu_compat.attention.pattern import FULL, UNBOUNDED, Band, Pattern, batch_samples, packed_samples
from npu_compat.attention.scoring import Scoring, needs_gradient
from npu_compat.attention.tracing import one_operator
from npu_compat.core import routes

from ._probabilities import attend_with_probabilities


class FlashOptions(NamedTuple):
    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: Sequence[int]
    softcap: float
    alibi_slopes: Tensor | None
    deterministic: bool = False

    def band(self) -> Band:
        window = self.window_size
        if isinstance(window, tuple | list):  # flash-attn reads any negative size as no limit.
            window = [max(size, UNBOUNDED) if isinstance(size, int) else size for size in window]
        return checks.band(self.causal, window, "window_size")

    def scoring(self, q: Tensor, layout: str, samples: int) -> Scoring:
        slopes = self.alibi_slopes
        return checks.scoring(
            q,
            layout,
            samples,
            scale=self.softmax_scale,
            dropout=self.dropout_p,
            softcap=self.softcap,
            alibi_slopes=slopes.detach() if isinstance(slopes, Tensor) else slopes,  # flash-attn never trains them.
            names=("softmax_scale", "dropout_p"),
        )

    def announce_determinism(self, has_backward: bool) -> None:
        if self.deterministic and has_backward and not torch.are_deterministic_algorithms_enabled():
            routes.fallback(
                "changed",
                "flash_attn deterministic",
                "the NPU's attention has no deterministic=True of its own, so gradients may differ in their last "
                "bits from run to run. Call torch.use_deterministic_algorithms(True), which torch_npu passes to CANN.",
            )


class Boundaries(NamedTuple):
    q: Tensor
    k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    names: tuple[str, str] = ("cu_seqlens_q", "cu_seqlens_k")

    def read(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        q_bounds = host_copies.integers(self.names[0], self.q)
        return q_bounds, q_bounds if self.k is self.q else host_copies.integers(self.names[1], self.k)

    def is_span_cut_off(self, bounds: tuple[int, ...], tokens: int) -> bool:
        """Whether this is HY-Embodied's call for a sequence that ends on an image: one token short of its span."""
        return (
            self.k is self.q
            and len(bounds) > 1
            and bounds[-2] < tokens == bounds[-1] - 1
            and isinstance(self.max_seqlen_q, int)
            and self.max_seqlen_q == max(end - start for start, end in itertools.pairwise(bounds))
        )


def unpacked(name: str, tensor: Tensor, layout: str) -> tuple[Tensor, ...]:
    if not isinstance(tensor, Tensor) or tensor.dim() != len(layout) or tensor.shape[-3] != int(layout[-3]):
        found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ValueError(f"{name} must be [{', '.join(layout)}], not {found}")
    return tensor.unbind(-3)


def _describe(
    q: Tensor, v: Tensor, lse_shape: Sequence[int], options: FlashOptions, with_details: bool
) -> tuple[Any, bool]:
    """What the compiler must know of a call: its results' shapes, and whether it is random."""
    if with_details and options.dropout_p:
        raise NotImplementedError("return_attn_probs with dropout cannot be compiled as one graph")
    lse = q.new_empty(lse_shape, dtype=torch.promote_types(q.dtype, torch.float32)) if with_details else None
    return _returned(q.new_empty(*q.shape[:-1], v.shape[-1]), lse), bool(options.dropout_p)


def _describe_batch(q: Tensor, k: Tensor, v: Tensor, options: FlashOptions, with_details: bool) -> tuple[Any, bool]:
    q, k, v = checks.inputs(q, k, v, "BSND", keep_half=True)
    return _describe(q, v, (q.shape[0], q.shape[2], q.shape[1]), options, with_details)


def _describe_packed(
    q: Tensor, k: Tensor, v: Tensor, _: Boundaries, options: FlashOptions, with_details: bool, block_table: Any = None
) -> tuple[Any, bool]:
    q, k, v = checks.inputs(q, k.flatten(0, -3), v.flatten(0, -3), "TND", keep_half=True)
    return _describe(q, v, (q.shape[1], q.shape[0]), options, with_details)


@one_operator(_describe_batch)
def attend_batch(q: Tensor, k: Tensor, v: Tensor, options: FlashOptions, with_details: bool) -> Any:
    q, k, v = checks.inputs(q, k, v, "BSND", keep_half=True)
    band, scoring = options.band(), options.scoring(q, "BSND", len(q))
    options.announce_determinism(needs_gradient(q, k, v))
    if with_details and scoring.dropout:
        rows, pattern = q.shape[:2], Pattern(batch_samples(len(q), q.shape[1], k.shape[1]), band)
        q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
        out, every_lse, probabilities = attend_with_probabilities(q, k, v, pattern, scoring)
        return out.unflatten(0, rows), every_lse.unflatten(1, rows).transpose(0, 1).contiguous(), probabilities
    return _returned(*engine.attend_batch(q, k, v, "BSND", band, scoring, with_details))


@one_operator(_describe_packed)
def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    boundaries: Boundaries,
    options: FlashOptions,
    with_details: bool,
    block_table: Tensor | None = None,
) -> Any:
    if block_table is None and in_graph.must_follow(boundaries.q, boundaries.k):
        q, k, v = checks.inputs(q, k, v, "TND", keep_half=True)
        band, scoring = options.band(), options.scoring(q, "TND", len(boundaries.q) - 1)
        return _returned(*in_graph.attend_packed(q, k, v, boundaries.q, boundaries.k, band, scoring, with_details))
    band, (q_bounds, k_bounds) = options.band(), boundaries.read()
    if block_table is None:
        q, k, v = checks.inputs(q, k, v, "TND", keep_half=True)
        if band == FULL and len(q) == len(k) and boundaries.is_span_cut_off(q_bounds, len(q)):
            q_bounds = k_bounds = (*q_bounds[:-1], len(q))
            routes.fallback(
                "changed",
                "flash_attn cu_seqlens past the end",
                "cu_seqlens ends one token past the tensors, where flash-attn would read and write memory that is "
                "not theirs. The last sample was cut to the tokens that exist.",
            )
        samples = packed_samples(q_bounds, k_bounds, len(q), len(k), boundaries.names)
    else:
        samples = packed_samples(q_bounds, k_bounds, len(q), max(k_bounds, default=0), boundaries.names)
        pages = Pages(block_table, k, [k_end - k_start for _, _, k_start, k_end in samples], "cu_seqlens_k")
        q, k, v = checks.inputs(q, pages.gathered(k), pages.gathered(v), "TND", keep_half=True)
        samples = tuple((*sample[:2], *keys) for sample, keys in zip(samples, pages.gathered_ranges, strict=True))
    pattern, scoring = Pattern(samples, band), options.scoring(q, "TND", len(samples))
    options.announce_determinism(needs_gradient(q, k, v))
    if with_details and scoring.dropout:
        return attend_with_probabilities(q, k, v, pattern, scoring)
    return _returned(*engine.attend_packed(q, k, v, pattern, scoring, with_details))


def _returned(out: Tensor, lse: Tensor | None) -> Any:
    """Callers use .view() on the output. Without dropout, flash-attn's probabilities are empty too."""
    return out.contiguous() if lse is None else (out.contiguous(), lse.detach().contiguous(), out.new_empty(0))
