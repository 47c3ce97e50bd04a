"""Cuts a pattern into tiles of bounded size for the chunked path. No torch here."""

from __future__ import annotations

from typing import NamedTuple

from npu_compat.attention.key_ranges import KeyRanges
from npu_compat.attention.pattern import Pattern

# Scores in one tile, over all heads and batch rows: 16 MiB in float32.
TILE_SCORES = 1 << 22
_MIN_ROWS, _MAX_ROWS = 16, 512
# Short samples share a tile up to this many queries and keys, or the host could not keep the card busy.
_SHARED_TILE = 128


class Tile(NamedTuple):
    queries: slice
    keys: slice  # All that these queries see, so no softmax is split.


def tiles(pattern: Pattern, ranges: KeyRanges, scores_per_pair: int) -> list[Tile]:
    cut: list[Tile] = []
    left, right = pattern.band
    for q_start, q_end, k_start, k_end in map(pattern.band.trim, pattern.samples):
        width = k_end - k_start
        if min(left, right) >= 0 and not pattern.spans:
            width = min(width, left + right + _MAX_ROWS)
        height = min(_MAX_ROWS, max(_MIN_ROWS, TILE_SCORES // max(1, scores_per_pair * width)))
        for start in range(q_start, q_end, height):
            own = slice(start, min(start + height, q_end))
            tile = Tile(own, slice(int(ranges.start[own].min()), int(ranges.stop[own].max())))
            if cut and _can_share(cut[-1], tile):
                last = cut.pop()
                tile = Tile(slice(last.queries.start, own.stop), slice(last.keys.start, tile.keys.stop))
            cut.append(tile)
    return cut


def _can_share(first: Tile, second: Tile) -> bool:
    """A tile never reaches across a gap, which may hold NaN: an unused part of a cache, or padding."""
    return all(a.stop == b.start and b.stop - a.start <= _SHARED_TILE for a, b in zip(first, second, strict=True))
