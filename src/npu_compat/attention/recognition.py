"""Finds the engine's pattern (samples, a band, spans) that gives a set of key ranges exactly, if there is one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from npu_compat.attention.key_ranges import Array, KeyRanges
from npu_compat.attention.pattern import UNBOUNDED, Band, Pattern, Span
from npu_compat.attention.rows import Unpadded


class EvenRows(NamedTuple):
    """Each row of the batch is one sample, over the same slice of keys."""

    band: Band
    keys: slice


class PackedRows(NamedTuple):
    """A pattern over the tokens that take part, laid end to end."""

    pattern: Pattern
    unpadded: Unpadded | None  # None if every token takes part.


def find(ranges: KeyRanges) -> EvenRows | PackedRows | None:
    batch, query_length, key_length = ranges.shape
    # From here on, padding is gone: only the other keys are counted, and only queries that see one.
    tokens_before = np.concatenate([[0], np.cumsum(ranges.key_mask)])
    start, stop = tokens_before[ranges.start], tokens_before[ranges.stop]
    queries = np.flatnonzero(stop > start)
    if not len(queries):
        return None
    start, stop = start[queries], stop[queries]

    # A sample ends where no key is shared between the queries before and after.
    lowest, highest = np.minimum.accumulate(start[::-1])[::-1], np.maximum.accumulate(stop)
    query_bounds = np.concatenate([[0], np.flatnonzero(lowest[1:] >= highest[:-1]) + 1, [len(queries)]])
    first_key, key_end = lowest[query_bounds[:-1]], highest[query_bounds[1:] - 1]
    query_counts, key_counts = np.diff(query_bounds), key_end - first_key
    own_key = np.arange(len(queries)) + np.repeat(key_end - query_bounds[1:], query_counts)
    pattern = _explain(
        behind=own_key - start,
        ahead=stop - 1 - own_key,
        room_behind=own_key - np.repeat(first_key, query_counts),
        room_ahead=np.repeat(key_end, query_counts) - 1 - own_key,
    )
    if pattern is None:
        return None

    key_bounds = np.concatenate([[0], np.cumsum(key_counts)])
    keys = np.flatnonzero(ranges.key_mask)[
        np.arange(key_bounds[-1]) + np.repeat(first_key - key_bounds[:-1], key_counts)
    ]
    is_even = len(query_counts) == batch and (query_counts == query_length).all() and not np.ptp(key_counts)
    if is_even and not pattern.spans:
        begin, end = int(keys[0]), int(keys[0] + key_counts[0])
        in_row = keys.reshape(batch, -1) - np.arange(batch)[:, None] * key_length
        if end <= key_length and (in_row == np.arange(begin, end)).all():
            return EvenRows(pattern.band, slice(begin, end))
    q_bounds, k_bounds = query_bounds.tolist(), key_bounds.tolist()
    samples = tuple(zip(q_bounds, q_bounds[1:], k_bounds, k_bounds[1:], strict=False))
    is_whole = len(queries) == batch * query_length and len(keys) == batch * key_length
    return PackedRows(pattern._replace(samples=samples), None if is_whole else Unpadded(queries, keys))


def _explain(behind: Array, ahead: Array, room_behind: Array, room_ahead: Array) -> Pattern | None:
    """The band and spans under which each query sees just so far to each side, given the room in its sample."""
    left, right = _reach(behind, room_behind), _reach(ahead, room_ahead)
    if left is not None and right is not None:
        return Pattern((), Band(left, right))
    spans = _spans(ahead)
    if not spans or (room_behind < 0).any():
        return None
    if left is not None:
        return Pattern((), Band(left, 0), spans, window_cuts_spans=True)
    into_span = np.zeros_like(behind)
    for first, end in spans:
        into_span[first:end] = np.arange(end - first)
    left = _reach(behind, room_behind, at_least=into_span)
    return None if left is None else Pattern((), Band(left, 0), spans)


def _reach(seen: Array, room: Array, at_least: Array | None = None) -> int | None:
    """The one distance that explains how far the queries see to one side, or None."""
    is_cut = seen < room
    if not is_cut.any():
        return UNBOUNDED
    reach = int(seen[is_cut].min())
    explained = np.minimum(room, reach if at_least is None else np.maximum(reach, at_least))
    return reach if reach >= 0 and (seen == explained).all() else None


def _spans(ahead: Array) -> tuple[Span, ...] | None:
    """The spans that explain how far ahead each query sees: up to the end of its own span, or not at all."""
    looks_ahead = ahead > 0
    if (ahead < 0).any() or (np.diff(ahead)[looks_ahead[:-1]] != -1).any():
        return None
    firsts = np.flatnonzero(looks_ahead & ~np.append(False, looks_ahead[:-1]))
    return tuple(zip(firsts.tolist(), (firsts + ahead[firsts] + 1).tolist(), strict=True))
