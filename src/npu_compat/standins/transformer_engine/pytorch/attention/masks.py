"""Puts Transformer Engine's mask types, windows and boundaries in the attention engine's terms."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_compat.attention import checks, host_copies
from npu_compat.attention.pattern import FULL, UNBOUNDED, Band, Sample, packed_samples
from npu_compat.standins.absent import refusal

_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)


def canonical(mask_type: str) -> str:
    mask_type = mask_type.replace(",", "_").replace("causal_padding", "padding_causal")
    if mask_type not in _TYPES:
        raise ValueError(f"attn_mask_type must be one of {_TYPES}, not {mask_type!r}")
    return mask_type


def band_of(mask_type: str, window_size: Any) -> Band:
    """(-1, 0) is the window that a causal layer stores, and means none once a call asks for another mask type."""
    band = checks.band("causal" in mask_type, window_size, "window_size")
    return FULL if "causal" not in mask_type and band == (UNBOUNDED, 0) else band


def starts_top_left(mask_type: str) -> bool:
    """Whether the first query stands at the first key. In the engine, the last query stands at the last key."""
    return mask_type.endswith("causal")


class Boundaries(NamedTuple):
    """Where packed samples start, with the padding between them, and how many real tokens each has."""

    bounds: tuple[int, ...]
    lengths: tuple[int, ...]

    @classmethod
    def read(cls, name: str, cu_seqlens: Tensor | None, padded: Tensor | None) -> Boundaries:
        if cu_seqlens is None:
            raise ValueError(f'qkv_format "thd" needs {name}')
        real = host_copies.integers(name, cu_seqlens)
        bounds = real if padded is None else host_copies.integers(f"{name}_padded", padded)
        lengths, room = ([end - start for start, end in itertools.pairwise(each)] for each in (real, bounds))
        fits = len(lengths) == len(room) and all(
            0 <= length <= most for length, most in zip(lengths, room, strict=True)
        )
        if bounds[:1] != (0,) or not fits:
            raise ValueError(
                f"{name} must rise from 0, and each sample must fit its padded room: got {list(real)!r:.80}"
            )
        return cls(bounds, tuple(lengths))


def packed(of_q: Boundaries, of_kv: Boundaries, queries: int, keys: int, is_top_left: bool) -> tuple[Sample, ...]:
    padded = packed_samples(of_q.bounds, of_kv.bounds, queries, keys, ("cu_seqlens_q", "cu_seqlens_kv"))
    samples = []
    for (q_start, _, k_start, _), q_length, k_length in zip(padded, of_q.lengths, of_kv.lengths, strict=True):
        if is_top_left and q_length > k_length > 0:
            raise refusal('a "padding_causal" packed sample with more queries than keys')
        seen = min(q_length, k_length) if is_top_left else k_length
        samples.append((q_start, q_start + q_length, k_start, k_start + seen))
    return tuple(samples)


def real_tokens(
    attention_mask: Any, cu_seqlens_q: Tensor | None, cu_seqlens_kv: Tensor | None, queries: int, keys: int
) -> tuple[Tensor, Tensor]:
    """Which queries and which keys of a batch are not padding, as [B, 1, Sq, 1] and [B, 1, 1, Skv]."""
    if cu_seqlens_q is not None and cu_seqlens_kv is not None:
        of_q, of_kv = (
            torch.arange(size, device=bounds.device) < (bounds[1:] - bounds[:-1])[:, None]
            for size, bounds in ((queries, cu_seqlens_q), (keys, cu_seqlens_kv))
        )
    elif attention_mask is None:
        raise ValueError("a padding mask type needs attention_mask, or cu_seqlens_q and cu_seqlens_kv")
    else:
        pair = (attention_mask, attention_mask) if isinstance(attention_mask, Tensor) else attention_mask
        for mask, size in zip(pair, (queries, keys), strict=True):
            if mask.numel() != len(mask) * size:
                raise ValueError(f"a padding attention_mask must be [B, 1, 1, {size}], not {list(mask.shape)}")
        of_q, of_kv = (mask.reshape(len(mask), -1).logical_not() for mask in pair)
    return of_q[:, None, :, None], of_kv[:, None, None, :]


def within_band(band: Band, offset: Tensor | int, queries: int, keys: int, device: torch.device) -> Tensor:
    """A dense mask of the band, where query i stands at key i + offset."""
    ahead = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None] - offset
    left, right = (queries + keys if edge == UNBOUNDED else edge for edge in band)
    return (ahead >= -left) & (ahead <= right)


def default_slopes(heads: int) -> list[float]:
    """ALiBi's slopes: a geometric series for the largest power of two, then the values between its first terms."""
    whole = 1 << (heads.bit_length() - 1)
    exponents = [*range(1, whole + 1), *(n + 0.5 for n in range(heads - whole))]
    return [2 ** (-8 * exponent / whole) for exponent in exponents]
