"""One attention pattern, made ready once and then run by every layer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from npu_compat.attention import checks, engine, fused_attention
from npu_compat.core import routes
from npu_compat.integrations.transformers.attention import layout
from npu_compat.integrations.transformers.attention.key_ranges import KeyRanges
from npu_compat.integrations.transformers.attention.snapshots import Array


class Plan:
    """Attention within `ranges`, and within the dense mask that `irregular` builds, if there is one."""

    def __init__(self, ranges: KeyRanges, irregular: Callable[[], torch.Tensor] | None = None) -> None:
        self._ranges, self._irregular = ranges, irregular
        self._on_device: dict[tuple[str, torch.device], torch.Tensor] = {}

    @functools.cached_property
    def _layout(self) -> layout.Rows | layout.Packed | None:
        return None if self._irregular else layout.find(self._ranges)

    def run(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
        """Takes [batch, heads, length, size], and returns [batch, length, heads, size]."""
        found = self._layout
        if isinstance(found, layout.Rows):
            return run_rows(found, q, k, v, **options)
        batch, length, _ = self._ranges.shape
        # In decoding the mask is one row, and packing would copy the whole cache at every step.
        if found is not None and length > 1:
            return self._run_packed(found, q, k, v, options).unflatten(0, (batch, length))
        if length > 1:
            routes.fallback(
                "costly",
                "dense attention mask",
                "this model's attention pattern is not made of samples, windows and spans, so it is computed through a "
                "dense mask, which takes memory and work quadratic in length.",
            )
        return fused_attention(q, k, v, mask=self.visible(q.device), **options).transpose(1, 2)

    def visible(self, device: torch.device) -> torch.Tensor:
        """The pattern as [batch, 1, queries, keys] booleans."""
        return self._kept("visible", device, lambda: self._build_visible(device))

    def _build_visible(self, device: torch.device) -> torch.Tensor:
        (batch, length, key_length), start, stop, live = self._ranges
        row_start = np.repeat(np.arange(batch) * key_length, length)
        if ((stop > start) & ((start < row_start) | (stop > row_start + key_length))).any():
            raise ValueError("cu_seq_lens_k lets a sample reach into another row, which this attention cannot follow")
        edges = torch.from_numpy(np.stack([start, stop]) - row_start).to(device).view(2, batch, 1, length, 1)
        key = torch.arange(key_length, device=device)
        visible = (key >= edges[0]) & (key < edges[1]) & torch.from_numpy(live).to(device).view(batch, 1, 1, -1)
        return visible & self._irregular().to(device) if self._irregular else visible

    def _run_packed(
        self, found: layout.Packed, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        queries, keys = self._index("queries", found.queries, q.device), self._index("keys", found.keys, q.device)
        q, k, v = checks.inputs(_pack(q, queries), _pack(k, keys), _pack(v, keys), "TND")
        scoring = checks.scoring(q, "TND", len(found.pattern.samples), **options)
        out, _ = engine.attend_packed(q, k, v, found.pattern, scoring)
        if queries is None:
            return out
        return out.new_zeros(len(self._ranges.start), *out.shape[1:]).index_copy(0, queries, out)

    def _index(self, name: str, index: Array | None, device: torch.device) -> torch.Tensor | None:
        return None if index is None else self._kept(name, device, lambda: torch.from_numpy(index).to(device))

    def _kept(self, name: str, device: torch.device, build: Callable[[], torch.Tensor]) -> torch.Tensor:
        if (name, device) not in self._on_device:
            with torch.inference_mode(False):  # The same mask may serve a training step next.
                self._on_device[name, device] = build()
        return self._on_device[name, device]


def run_rows(rows: layout.Rows, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
    """As `Plan.run`, for rows that need no packing."""
    # Keys from a cache lie head by head, and fresh ones token by token. Following them spares the operator a copy.
    order = "BNSD" if k.is_contiguous() else "BSND"
    axis = order.index("S")
    if rows.keys not in (slice(None), slice(0, k.shape[2])):
        k, v = k[:, :, rows.keys], v[:, :, rows.keys]
    q, k, v = checks.inputs(q.transpose(2, axis), k.transpose(2, axis), v.transpose(2, axis), order)
    out, _ = engine.attend_batch(q, k, v, order, rows.band, checks.scoring(q, order, len(q), **options))
    return out.transpose(axis, 1)


def _pack(states: torch.Tensor, index: torch.Tensor | None) -> torch.Tensor:
    tokens = states.transpose(1, 2).flatten(0, 1)
    return tokens if index is None else tokens.index_select(0, index)
