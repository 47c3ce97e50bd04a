"""An attention mask as one range of keys for each query, which takes memory linear in length."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_compat.attention.pattern import UNBOUNDED, Band, Pattern

Array = NDArray[Any]


class Shape(NamedTuple):
    batch: int
    queries: int
    keys: int


class KeyRanges(NamedTuple):
    """Query t sees key j if `start[t] <= j < stop[t]` and `key_mask[j]`. Both axes run over all rows, end to end."""

    shape: Shape
    start: Array
    stop: Array
    key_mask: Array  # False at padding.

    def within(self, other: KeyRanges) -> KeyRanges:
        return self._replace(start=np.maximum(self.start, other.start), stop=np.minimum(self.stop, other.stop))


def of_rows(shape: Shape, start: Any, stop: Any, key_mask: Any = None, own_key: Array | None = None) -> KeyRanges:
    """Joins ranges that are counted within each row of a batch.

    Given `own_key`, the place of each query among the keys, padding tokens see nothing, as under flash-attn. They are
    kept where every query sees every key: that may be cross-attention, whose keys say nothing about the queries.
    """
    key_mask = np.broadcast_to(True if key_mask is None else key_mask, (shape.batch, shape.keys))
    start, stop = (np.broadcast_to(np.clip(edge, 0, shape.keys), shape[:2]) for edge in (start, stop))
    if own_key is not None and not key_mask.all() and (start.any() or (stop < shape.keys).any()):
        own_key = np.broadcast_to(own_key, shape[:2])
        is_a_key = (own_key >= 0) & (own_key < shape.keys)
        stop = np.where(is_a_key & ~np.take_along_axis(key_mask, np.where(is_a_key, own_key, 0), 1), start, stop)
    row_start = np.arange(shape.batch)[:, None] * shape.keys
    return KeyRanges(shape, (start + row_start).ravel(), (stop + row_start).ravel(), key_mask.ravel())


def clip_to_band(start: Any, stop: Any, own_key: Array, band: Band) -> tuple[Array, Array]:
    return (
        start if band.left == UNBOUNDED else np.maximum(start, own_key - band.left),
        stop if band.right == UNBOUNDED else np.minimum(stop, own_key + band.right + 1),
    )


def places(pattern: Pattern, queries: int) -> tuple[Array, Array]:
    """For each query, the key at which it stands and the number of its sample, which is -1 outside every sample."""
    q_start, q_end, _, k_end = np.array([*pattern.samples, (queries, queries, 0, 0)]).T
    query = np.arange(queries)
    sample = np.searchsorted(q_end, query, "right")
    return query + (k_end - q_end)[sample], np.where(query >= q_start[sample], sample, -1)


def of_pattern(shape: Shape, pattern: Pattern) -> KeyRanges:
    own_key, sample = places(pattern, shape.batch * shape.queries)
    _, _, k_start, k_end = np.array([*pattern.samples, (0, 0, 0, 0)])[sample].T  # Sample -1 has no keys.
    start, stop = (np.clip(edge, k_start, k_end) for edge in clip_to_band(k_start, k_end, own_key, pattern.band))
    for first, end, _, shift in pattern.placed_spans():
        if not pattern.window_cuts_spans:
            start[first:end] = np.minimum(start[first:end], first + shift)
        if pattern.span_sees == "itself":
            start[first:end] = np.maximum(start[first:end], first + shift)
        stop[first:end] = end + shift
    return KeyRanges(shape, start, stop, np.ones(shape.batch * shape.keys, bool))
