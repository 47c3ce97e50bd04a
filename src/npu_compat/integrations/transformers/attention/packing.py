"""Turns flash-attn's arguments (a 2-D mask, boundaries, positions) into a prepared mask, once for all the layers."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from npu_compat.attention import host_copies, key_ranges
from npu_compat.attention.host_copies import HostCopy
from npu_compat.attention.key_ranges import KeyRanges, Shape
from npu_compat.attention.pattern import CACHED_PATTERNS, Band, Pattern, packed_samples
from npu_compat.attention.prepared import PreparedMask
from npu_compat.torch_internals import capture

_NAMES = ("cu_seq_lens_q", "cu_seq_lens_k")


class Packing(NamedTuple):
    """The arguments that may say where samples begin. As under flash-attn, they count only if nothing is padded."""

    cu_seq_lens_q: torch.Tensor | None = None
    cu_seq_lens_k: torch.Tensor | None = None
    position_ids: torch.Tensor | None = None

    @classmethod
    def of(cls, shape: Shape, arguments: dict[str, Any]) -> Packing:
        of_queries, of_keys = map(arguments.get, _NAMES)
        if of_queries is not None and of_keys is not None:
            return cls(torch.as_tensor(of_queries), torch.as_tensor(of_keys))
        if of_queries is not None or of_keys is not None:
            raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
        positions = arguments.get("position_ids")
        if not isinstance(positions, torch.Tensor) or positions.is_floating_point():
            return cls()
        positions = torch.atleast_2d(positions)  # Compat: transformers < 5. Its Pixtral passes no batch axis.
        has_a_row_for_each = positions.ndim == 2 and len(positions) in (1, shape.batch)
        if has_a_row_for_each and positions.shape[1] == shape.keys == shape.queries > 1:
            return cls(position_ids=positions)
        return cls()

    @property
    def is_given(self) -> bool:
        return not is_empty(self)


def is_empty(packing: Packing) -> bool:
    # Compat: torch < 2.13. Dynamo cannot trace `is_given`, a property of a named tuple.
    return packing.position_ids is None and packing.cu_seq_lens_q is None


def samples(shape: Shape, band: Band, *packing: HostCopy | None) -> KeyRanges | None:
    """The packed samples, if there are any. Without boundaries, each begins at its row's lowest position."""
    of_queries, of_keys, positions = packing
    if of_queries and of_keys:
        if len(of_queries.shape) != 1 or len(of_keys.shape) != 1 or of_queries.shape[0] < 2:
            raise ValueError("cu_seq_lens_q and cu_seq_lens_k must each be one row of at least two boundaries")
        q_bounds, k_bounds = tuple(of_queries.values.tolist()), tuple(of_keys.values.tolist())
    elif positions:
        begins = np.broadcast_to(positions.values == positions.values.min(1, keepdims=True), shape[:2]).copy()
        if not begins[:, 1:].any():
            return None
        begins[:, 0] = True
        q_bounds = k_bounds = (*np.flatnonzero(begins).tolist(), begins.size)
    else:
        return None
    found = packed_samples(q_bounds, k_bounds, shape.batch * shape.queries, shape.batch * shape.keys, _NAMES)
    return key_ranges.of_pattern(shape, Pattern(found, band))


def for_padding(shape: Shape, mask: torch.Tensor | None, band: Band, packing: Packing, call: object) -> PreparedMask:
    """For flash-attn's arguments: a 2-D mask or none, and the layer's own band."""
    return _for_padding(shape, band, *host_copies.read([mask, *packing], call))


@capture.cache(CACHED_PATTERNS)
def _for_padding(shape: Shape, band: Band, mask: HostCopy | None, *packing: HostCopy | None) -> PreparedMask:
    """As in flash-attn, the last query is the mask's last token, and keys past that are unused cache."""
    key_mask, used = np.ones((shape.batch, shape.keys), bool), shape.keys
    if mask:
        if mask.shape[0] not in (1, shape.batch):
            raise ValueError(f"attention_mask has {mask.shape[0]} rows, but the batch has {shape.batch}")
        used = min(shape.keys, mask.shape[1])
        key_mask[:, :used], key_mask[:, used:] = mask.values[:, mask.shape[1] - used :] != 0, False
    if key_mask.all() and (packed := samples(shape, band, *packing)):
        return PreparedMask(packed)
    own_key = np.arange(used - shape.queries, used)
    start, stop = key_ranges.clip_to_band(0, shape.keys, own_key, band)
    return PreparedMask(key_ranges.of_rows(shape, start, stop, key_mask, own_key))
