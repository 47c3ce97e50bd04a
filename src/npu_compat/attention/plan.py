"""Turns a pattern into launches that the TND operator accepts. No torch here."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import NamedTuple

from npu_compat.attention.pattern import CACHED_PATTERNS, CAUSAL, UNBOUNDED, Band, Pattern

MAX_SEQUENCES = 1024
MAX_TOKENS = 1_000_000
# A sample's keys are copied for each piece that it is cut into. All copies stay within this multiple of the keys.
KEY_BUDGET = 4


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


class _Pass(NamedTuple):
    """Any number of sequences under one band."""

    band: Band
    queries: list[range]
    keys: list[range]

    def key_count(self) -> int:
        return sum(map(len, self.keys))

    def launches(self) -> Iterator[Launch]:
        q_ends, k_ends = ([0, *accumulate(map(len, rows))] for rows in (self.queries, self.keys))
        first = 0
        while first < len(self.queries):
            fitting = (bisect.bisect_right(ends, ends[first] + MAX_TOKENS) - 1 for ends in (q_ends, k_ends))
            last = min(first + MAX_SEQUENCES, *fitting)
            if last == first:
                raise Unplannable(f"a sequence of over {MAX_TOKENS:,} tokens")
            queries, keys = self.queries[first:last], self.keys[first:last]
            q_lengths, k_lengths = list(map(len, queries)), list(map(len, keys))
            band = self.band.within(max(q_lengths), max(k_lengths))
            yield Launch(band, queries, keys, list(accumulate(q_lengths)), list(accumulate(k_lengths)))
            first = last


@functools.lru_cache(CACHED_PATTERNS)
def plan(pattern: Pattern) -> Plan:
    passes, merged = _span_passes(pattern) if pattern.spans else ([_band_pass(pattern)], False)
    return Plan(tuple(launch for each in passes for launch in each.launches()), merged)


def _span_passes(pattern: Pattern) -> tuple[list[_Pass], bool]:
    budget = KEY_BUDGET * sum(k_end - k_start for _, _, k_start, k_end in pattern.samples)
    is_causal, sees_prefix = pattern.band.right == 0, pattern.span_sees == "prefix"
    spans = _span_passes_alone(pattern)
    spare = budget - sum(each.key_count() for each in spans)
    # Only a causal sample can be cut: in any other, a piece's last query does not stand at its last key.
    if is_causal and (len(spans) == 1 or not sees_prefix):
        text = _text_pass(pattern)
        if text.key_count() <= spare:
            return [text, *spans], False
    if is_causal and sees_prefix:
        return [_band_pass(pattern), _beyond_band_pass(pattern)], True
    if is_causal:
        return [_text_pass(pattern, _spans_to_overwrite(pattern, spare)), *spans], False
    everything = _band_pass(pattern)
    if everything.key_count() > spare:
        raise Unplannable("many spans that see their prefix in attention that is not causal")
    return [everything, *spans], False


def _band_pass(pattern: Pattern) -> _Pass:
    """Every sample whole, as if it had no spans."""
    samples = [sample for sample in map(pattern.band.trim, pattern.samples) if sample[0] < sample[1]]
    return _Pass(pattern.band, [range(s[0], s[1]) for s in samples], [range(s[2], s[3]) for s in samples])


def _text_pass(pattern: Pattern, overwritten: Collection[int] = ()) -> _Pass:
    """The causal pieces between spans. A piece runs on through each span whose start is in `overwritten`."""
    text = _Pass(pattern.band, [], [])
    left = pattern.band.left
    for (q_start, q_end, k_start, k_end), spans in pattern.spans_by_sample():
        shift = k_end - q_end
        piece = max(q_start, k_start - shift)
        for start, end in (*spans, (q_end, q_end)):
            if piece < start:
                if start < end and start in overwritten:
                    continue
                text.queries.append(range(piece, start))
                first = k_start if left == UNBOUNDED else max(k_start, piece + shift - left)
                text.keys.append(range(first, start + shift))
            piece = end
    return text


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
    sees_prefix = pattern.span_sees == "prefix"
    left = pattern.band.left if sees_prefix or pattern.window_cuts_spans else UNBOUNDED
    spans, tails = _Pass(Band(left), [], []), _Pass(Band(), [], [])
    for (_, q_end, k_start, k_end), own in pattern.spans_by_sample():
        shift = k_end - q_end
        for start, end in own:
            first = k_start if sees_prefix else start + shift
            if left != UNBOUNDED:
                first = max(first, start + shift - left)
                if start + left + 1 < end and not pattern.window_cuts_spans:
                    tails.queries.append(range(start + left + 1, end))
                    tails.keys.append(range(start + shift, end + shift))
            spans.queries.append(range(start, end))
            spans.keys.append(range(first, end + shift))
    return [spans, tails] if tails.queries else [spans]


def _beyond_band_pass(pattern: Pattern) -> _Pass:
    """The pairs within spans that the causal band leaves out. They form triangles, so this pass is causal too."""
    triangles = _Pass(CAUSAL, [], [])
    left = UNBOUNDED if pattern.window_cuts_spans else pattern.band.left
    for (_, q_end, _, k_end), spans in pattern.spans_by_sample():
        shift = k_end - q_end
        for start, end in spans:
            if end - start > 1:  # The keys ahead, which precede their query when both run backwards.
                triangles.queries.append(range(end - 2, start - 1, -1))
                triangles.keys.append(range(end - 1 + shift, start + shift, -1))
            if left != UNBOUNDED and start + left + 1 < end:  # The keys behind the window.
                triangles.queries.append(range(start + left + 1, end))
                triangles.keys.append(range(start + shift, end + shift - left - 1))
    return triangles
