"""An attention pattern as one range of keys for each query, which takes memory linear in length."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from npu_compat.attention.pattern import Band
from npu_compat.integrations.transformers.attention.snapshots import Array


class Shape(NamedTuple):
    batch: int
    queries: int
    keys: int


class KeyRanges(NamedTuple):
    """Query t sees key j if `start[t] <= j < stop[t]` and `live[j]`. Both axes run over all rows, end to end."""

    shape: Shape
    start: Array
    stop: Array
    live: Array

    def within(self, other: KeyRanges) -> KeyRanges:
        return self._replace(start=np.maximum(self.start, other.start), stop=np.minimum(self.stop, other.stop))


def of_rows(shape: Shape, start: Array, stop: Array, live: Array, own_key: Array) -> KeyRanges:
    """Joins ranges that are counted within each row. `own_key` is the place of each query among the keys.

    Padding tokens see nothing, as under flash-attn. Where every query sees every key they are kept, since that may
    be cross-attention, in which the keys' padding says nothing about the queries.
    """
    start, stop = (np.broadcast_to(np.clip(edge, 0, shape.keys), shape[:2]) for edge in (start, stop))
    if not live.all() and (start.any() or (stop < shape.keys).any()):
        own_key = np.broadcast_to(own_key, shape[:2])
        is_a_key = (own_key >= 0) & (own_key < shape.keys)
        is_padding = is_a_key & ~np.take_along_axis(live, np.where(is_a_key, own_key, 0), 1)
        stop = np.where(is_padding, start, stop)
    row_start = np.arange(shape.batch)[:, None] * shape.keys
    return KeyRanges(shape, (start + row_start).ravel(), (stop + row_start).ravel(), live.ravel())


def _clip_to_band(start: Array, stop: Array, own_key: Array, band: Band) -> tuple[Array, Array]:
    return (
        start if band.left < 0 else np.maximum(start, own_key - band.left),
        stop if band.right < 0 else np.minimum(stop, own_key + band.right + 1),
    )


def of_padding(shape: Shape, padding: Array | None, band: Band) -> KeyRanges:
    """A 2-D mask as flash-attn reads it: the last query is its last token, and keys past that are unused cache."""
    live = np.ones((shape.batch, shape.keys), bool)
    used = shape.keys
    if padding is not None:
        if padding.shape[0] not in (1, shape.batch):
            raise ValueError(f"attention_mask has {padding.shape[0]} rows, but the batch has {shape.batch}")
        used = min(shape.keys, padding.shape[1])
        live[:, :used], live[:, used:] = padding[:, padding.shape[1] - used :] != 0, False
    own_key = np.arange(used - shape.queries, used)
    return of_rows(shape, *_clip_to_band(np.array(0), np.array(shape.keys), own_key, band), live, own_key)


def of_boundaries(shape: Shape, of_queries: Array, of_keys: Array, band: Band) -> KeyRanges:
    """Samples laid end to end. Queries past the last boundary see nothing."""
    query_count, key_count = shape.batch * shape.queries, shape.batch * shape.keys
    _check_boundaries("cu_seq_lens_q", of_queries, query_count)
    _check_boundaries("cu_seq_lens_k", of_keys, key_count)
    if len(of_queries) != len(of_keys):
        raise ValueError(f"cu_seq_lens_q has {len(of_queries)} entries, but cu_seq_lens_k has {len(of_keys)}")
    sample = np.repeat(np.arange(len(of_queries) - 1), np.diff(of_queries))
    own_key = np.arange(len(sample)) - of_queries[sample + 1] + of_keys[sample + 1]
    edges = _clip_to_band(of_keys[sample], of_keys[sample + 1], own_key, band)
    start, stop = (np.pad(np.clip(edge, 0, key_count), (0, query_count - len(sample))) for edge in edges)
    return KeyRanges(shape, start, stop, np.ones(key_count, bool))


def _check_boundaries(name: str, boundaries: Array, tokens: int) -> None:
    if boundaries.ndim != 1 or len(boundaries) < 2 or boundaries[0] != 0:
        raise ValueError(f"{name} must be one row of at least two boundaries that starts at 0")
    if (np.diff(boundaries) < 0).any():
        raise ValueError(f"{name} must not decrease")
    if boundaries[-1] > tokens:
        raise ValueError(f"{name} ends at {boundaries[-1]}, but there are only {tokens} tokens")


def restarts(shape: Shape, position_ids: Array) -> Array | None:
    """The boundaries of packed samples, which begin at their row's lowest position. None if nothing is packed."""
    positions = np.broadcast_to(position_ids, shape[:2])
    begins = positions == positions.min(1, keepdims=True)
    if not begins[:, 1:].any():
        return None
    begins[:, 0] = True
    return np.append(np.flatnonzero(begins), positions.size)
