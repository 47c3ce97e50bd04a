"""Turns a pattern into launches that the TND operator accepts. No torch here.

A launch is a list of sequences under one band, and a sequence's last query stands at its last key. The operator knows
no spans, so a causal sample is cut at each span. Take ten tokens with a span over 3..6 that sees its prefix:

    launch 1, causal:   queries 0..2 with keys 0..2, and queries 7..9 with keys 0..9
    launch 2, unmasked: queries 3..6 with keys 0..6

Only the pairs that count are visited, but 20 keys are gathered for 10 tokens. With many spans the copies would grow
quadratically, so beyond KEY_BUDGET the sample stays whole, and launch 2 holds only the pairs that causality hid:

    launch 1, causal:   queries 0..9 with keys 0..9
    launch 2, causal:   queries 5, 4, 3 with keys 6, 5, 4 (backwards, so that the keys ahead form a causal triangle)

The two parts of each softmax are then merged (`merged.py`). Spans that see only themselves need no merge: their rows
from launch 2 overwrite those from launch 1.
"""

from __future__ import annotations

import bisect
import functools
import sys
from collections.abc import Collection, Iterator
from itertools import accumulate, starmap
from typing import NamedTuple

from npu_compat.ascend import limits
from npu_compat.attention.pattern import CACHED_PATTERNS, CAUSAL, UNBOUNDED, Band, Pattern, PlacedSpan

# A sample's keys are copied for each piece that it is cut into. All copies stay within this multiple of the keys.
KEY_BUDGET = 4
_NO_MORE_SPANS = (sys.maxsize, sys.maxsize)


class Launch(NamedTuple):
    """Sequence n has the rows queries[n] and keys[n]. None is empty, and every query sees a key."""

    band: Band
    queries: list[range]
    keys: list[range]
    q_ends: list[int]
    k_ends: list[int]


class Plan(NamedTuple):
    launches: tuple[Launch, ...]
    # A query in several sequences takes the last result, unless they are parts of one softmax to be merged.
    merged: bool = False


class Unplannable(Exception):
    """The operator cannot serve this pattern. The message names what it lacks."""


class _Pass:
    """Any number of sequences under one band."""

    def __init__(self, band: Band, queries: list[range], keys: list[range]) -> None:
        self._band, self._rows = band, (queries, keys)
        self._lengths = [list(map(len, rows)) for rows in self._rows]
        self.key_count = sum(self._lengths[1])

    def launches(self) -> Iterator[Launch]:
        first = 0
        while first < len(self._rows[0]):
            ends = [list(accumulate(lengths[first : first + limits.ATTENTION_SEQUENCES])) for lengths in self._lengths]
            count = min(bisect.bisect_right(each, limits.ATTENTION_TOKENS) for each in ends)
            if not count:
                raise Unplannable(f"a sequence of over {limits.ATTENTION_TOKENS:,} tokens")
            own = slice(first, first + count)
            band = self._band.within(*(max(lengths[own]) for lengths in self._lengths))
            yield Launch(band, self._rows[0][own], self._rows[1][own], ends[0][:count], ends[1][:count])
            first += count


@functools.lru_cache(CACHED_PATTERNS)
def plan(pattern: Pattern) -> Plan:
    passes, merged = _span_passes(pattern) if pattern.spans else ([_band_pass(pattern)], False)
    return Plan(tuple(launch for each in passes for launch in each.launches()), merged)


def _span_passes(pattern: Pattern) -> tuple[list[_Pass], bool]:
    budget = KEY_BUDGET * sum(k_end - k_start for _, _, k_start, k_end in pattern.samples)
    is_causal, sees_prefix = pattern.band.right == 0, pattern.span_sees == "prefix"
    spans = _span_passes_alone(pattern)
    spare = budget - sum(each.key_count for each in spans)
    # Only a causal sample can be cut: in any other, a piece's last query does not stand at its last key.
    if is_causal and (len(spans) == 1 or not sees_prefix):
        text = _text_pass(pattern)
        if text.key_count <= spare:
            return [text, *spans], False
    if is_causal and sees_prefix:
        return [_band_pass(pattern), _beyond_band_pass(pattern)], True
    if is_causal:
        return [_text_pass(pattern, _spans_to_overwrite(pattern, spare)), *spans], False
    everything = _band_pass(pattern)
    if everything.key_count > spare:
        raise Unplannable("many spans that see their prefix in attention that is not causal")
    return [everything, *spans], False


def _band_pass(pattern: Pattern) -> _Pass:
    """Every sample whole, as if it had no spans."""
    samples = [sample for sample in map(pattern.band.trim, pattern.samples) if sample[0] < sample[1]]
    return _Pass(pattern.band, [range(s[0], s[1]) for s in samples], [range(s[2], s[3]) for s in samples])


def _text_pass(pattern: Pattern, overwritten: Collection[int] = ()) -> _Pass:
    """The causal pieces between spans. A piece runs on through each span whose start is in `overwritten`."""
    queries, keys, left = [], [], pattern.band.left
    spans = iter(pattern.spans)
    start, end = next(spans, _NO_MORE_SPANS)
    for q_start, q_end, k_start, k_end in pattern.samples:
        shift = k_end - q_end
        piece = q_start if q_start + shift >= k_start else k_start - shift
        while piece < q_end or start < q_end:
            stop = start if start < q_end else q_end
            if stop == q_end or piece == start or start not in overwritten:
                if piece < stop:
                    queries.append(range(piece, stop))
                    first = k_start if left == UNBOUNDED else max(k_start, piece + shift - left)
                    keys.append(range(first, stop + shift))
                piece = end if start < q_end else q_end
            if start < q_end:
                start, end = next(spans, _NO_MORE_SPANS)
    return _Pass(pattern.band, queries, keys)


def _spans_to_overwrite(pattern: Pattern, keys_allowed: int) -> set[int]:
    """The starts of the spans at which no cut fits the budget. Long spans save most for each copied key."""
    left = pattern.band.left
    cuts: list[tuple[int, int, int]] = []
    for (_, q_end, k_start, k_end), spans in pattern.spans_by_sample():
        keys_allowed -= k_end - k_start
        for start, end in spans:
            preceding = start + k_end - q_end - k_start
            cuts.append((start - end, start, preceding if left == UNBOUNDED else min(preceding, left)))
    overwritten = set()
    for _, start, copied in sorted(cuts):
        if copied <= keys_allowed:
            keys_allowed -= copied
        else:
            overwritten.add(start)
    return overwritten


def _span_passes_alone(pattern: Pattern) -> list[_Pass]:
    """Each span with all that it sees. A second pass takes the rows whose window starts inside their span."""
    sees_prefix, placed = pattern.span_sees == "prefix", pattern.placed_spans()
    left = pattern.band.left if sees_prefix or pattern.window_cuts_spans else UNBOUNDED
    if not sees_prefix:
        keys = [range(start + shift, end + shift) for start, end, _, shift in placed]
    elif left == UNBOUNDED:
        keys = [range(k_start, end + shift) for _, end, k_start, shift in placed]
    else:
        keys = [range(max(k_start, start + shift - left), end + shift) for start, end, k_start, shift in placed]
    spans = _Pass(Band(left), list(starmap(range, pattern.spans)), keys)
    long = _longer_than_the_window(pattern, left)
    if not long:
        return [spans]
    tails = [range(start + left + 1, end) for start, end, _, _ in long]
    return [spans, _Pass(Band(), tails, [range(start + shift, end + shift) for start, end, _, shift in long])]


def _longer_than_the_window(pattern: Pattern, left: int) -> list[PlacedSpan]:
    if left == UNBOUNDED or pattern.window_cuts_spans:
        return []
    return [span for span in pattern.placed_spans() if span[0] + left + 1 < span[1]]


def _beyond_band_pass(pattern: Pattern) -> _Pass:
    """The pairs within spans that the causal band leaves out. They form triangles, so this pass is causal too."""
    queries, keys, left = [], [], pattern.band.left
    for start, end, _, shift in pattern.placed_spans():
        if end - start > 1:  # The keys ahead, which precede their query when both run backwards.
            queries.append(range(end - 2, start - 1, -1))
            keys.append(range(end - 1 + shift, start + shift, -1))
    for start, end, _, shift in _longer_than_the_window(pattern, left):  # The keys behind the window.
        queries.append(range(start + left + 1, end))
        keys.append(range(start + shift, end + shift - left - 1))
    return _Pass(CAUSAL, queries, keys)
