"""Which keys each query sees, said without a mask and without torch."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

UNBOUNDED = -1
# The layers of one model share a few patterns: full and sliding, text and vision.
CACHED_PATTERNS = 8

Sample = tuple[int, int, int, int]  # Start and end of its queries, then of its keys.
Span = tuple[int, int]
PlacedSpan = tuple[int, int, int, int]  # Start, end, its sample's first key, and key index minus query index.


class Band(NamedTuple):
    """How far back and ahead a query sees. The last query of a sample stands at its last key."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED

    def trim(self, sample: Sample) -> Sample:
        """The sample without its fully masked first queries, and without the first keys that no query sees."""
        q_start, q_end, k_start, k_end = sample
        if q_start == q_end or k_start == k_end:
            return q_end, q_end, k_end, k_end
        if self.right != UNBOUNDED:
            q_start = max(q_start, q_end - (k_end - k_start) - self.right)
        if self.left != UNBOUNDED:
            k_start = max(k_start, k_end - (q_end - q_start) - self.left)
        return q_start, q_end, k_start, k_end

    def within(self, queries: int, keys: int) -> Band:
        """The band without any edge that hides nothing in samples up to this size."""
        return Band(
            UNBOUNDED if self.left >= keys - 1 else self.left, UNBOUNDED if self.right >= queries - 1 else self.right
        )


FULL, CAUSAL = Band(), Band(right=0)


class Pattern(NamedTuple):
    """Samples on a packed axis, in the order of their queries. A query outside every sample gives zeros."""

    samples: tuple[Sample, ...]
    band: Band = FULL
    spans: tuple[Span, ...] = ()  # Ranges of queries: in order, not empty, each inside one sample.
    span_sees: str = "prefix"
    window_cuts_spans: bool = False  # Whether the band's left edge hides a query's own span, too.

    def placed_spans(self) -> list[PlacedSpan]:
        samples, q_end, placed = iter(self.samples), 0, []
        for start, end in self.spans:
            while start >= q_end:
                _, q_end, k_start, k_end = next(samples)
            placed.append((start, end, k_start, k_end - q_end))
        return placed

    def spans_by_sample(self) -> Iterator[tuple[Sample, tuple[Span, ...]]]:
        starts = [start for start, _ in self.spans]
        first = 0
        for sample in self.samples:
            last = bisect.bisect_left(starts, sample[1], first)
            yield sample, self.spans[first:last]
            first = last


def batch_samples(batch: int, queries: int, keys: int) -> tuple[Sample, ...]:
    """The rows of a batch, laid end to end."""
    return tuple((row * queries, (row + 1) * queries, row * keys, (row + 1) * keys) for row in range(batch))


@functools.lru_cache(CACHED_PATTERNS)
def packed_samples(
    q_bounds: tuple[int, ...],
    k_bounds: tuple[int, ...],
    queries: int,
    keys: int,
    names: tuple[str, str] = ("cu_seqlens", "cu_seqlens_k"),
) -> tuple[Sample, ...]:
    """The samples between boundaries, which are checked against the token counts."""
    for name, bounds, tokens in zip(names, (q_bounds, k_bounds), (queries, keys), strict=True):
        if not bounds or bounds[0] != 0:
            raise ValueError(f"{name} must start with 0, not {list(bounds[:4])}")
        for index, (before, after) in enumerate(itertools.pairwise(bounds), 1):
            if after < before:
                raise ValueError(f"{name} must not decrease, but entry {index} is {after}, after {before}")
        if bounds[-1] > tokens:
            raise ValueError(f"{name} ends at {bounds[-1]}, but there are only {tokens} tokens")
    if len(q_bounds) != len(k_bounds):
        raise ValueError(f"{names[0]} has {len(q_bounds) - 1} samples, but {names[1]} has {len(k_bounds) - 1}")
    return tuple(zip(q_bounds, q_bounds[1:], k_bounds, k_bounds[1:], strict=False))


def with_used_keys(
    samples: tuple[Sample, ...], used: Sequence[int], skipped: Sequence[int] | None = None, name: str = "seqused_k"
) -> tuple[Sample, ...]:
    """The samples with only their first `used` keys, less the first `skipped` of those."""
    room = [k_end - k_start for _, _, k_start, k_end in samples]
    skipped = [0] * len(used) if skipped is None else skipped
    limits = zip(skipped, used, room, strict=False)
    if not len(used) == len(skipped) == len(room) or not all(0 <= first <= end <= most for first, end, most in limits):
        raise ValueError(f"{name} must count the keys used in each sample, up to {room!r:.60}, not {list(used)!r:.60}")
    return tuple(
        (q_start, q_end, k_start + first, k_start + end)
        for (q_start, q_end, k_start, _), first, end in zip(samples, skipped, used, strict=True)
    )


@functools.lru_cache(CACHED_PATTERNS)
def checked_spans(spans: tuple[Span, ...], samples: tuple[Sample, ...], name: str = "spans") -> tuple[Span, ...]:
    """The spans that hold a token, in order."""
    kept: list[Span] = []
    q_ends: Sequence[int] = [sample[1] for sample in samples]
    tokens = q_ends[-1] if samples else 0
    for span in sorted(spans):
        start, end = span
        if not 0 <= start <= end <= tokens:
            raise ValueError(f"{name} has {span}, which is not a range within the {tokens} tokens")
        if start == end:
            continue
        if kept and start < kept[-1][1]:
            raise ValueError(f"{name} must not overlap, but {kept[-1]} and {span} do")
        q_start, q_end, k_start, k_end = samples[bisect.bisect_right(q_ends, start)]
        if start < q_start or end > q_end:
            raise ValueError(f"{name} has {span}, which crosses the edge of the sample {(q_start, q_end)}")
        if q_end - start > k_end - k_start:
            raise ValueError(f"{name} has {span}, which starts before the first key of its sample")
        kept.append(span)
    return tuple(kept)
