"""Keys and values that lie in the pages of a cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from torch import Tensor

from npu_compat.attention import checks, decode, host_copies, training_operator
from npu_compat.attention.rows import to_card
from npu_compat.attention.scoring import Result, Scoring


class Pages:
    """The pages that hold the first `lengths` tokens of each sample, in a cache of [pages, page size, N, D]."""

    def __init__(self, block_table: Tensor, cache: Tensor, lengths: Sequence[int], lengths_name: str) -> None:
        checks.same_device("block_table", block_table, cache)
        if cache.dim() != 4 or not cache.shape[1]:
            raise ValueError(f"with block_table, the keys must be [pages, page size, N, D], not {list(cache.shape)}")
        if block_table.dim() != 2 or len(block_table) != len(lengths):
            raise ValueError(f"block_table must be [{len(lengths)}, pages of a sample], not {list(block_table.shape)}")
        self._table, self._lengths, self._size = block_table, list(lengths), cache.shape[1]
        width = block_table.shape[1]
        if max(lengths, default=0) > width * self._size:
            raise ValueError(f"{lengths_name} asks for {max(lengths)} keys, but block_table holds {width * self._size}")
        entries = host_copies.flattened("block_table", block_table)
        page_counts = [math.ceil(length / self._size) for length in lengths]
        self._used = [entries[row * width : row * width + count] for row, count in enumerate(page_counts)]
        self._all_used = list(itertools.chain.from_iterable(self._used))
        if self._all_used and not 0 <= min(self._all_used) <= max(self._all_used) < len(cache):
            raise ValueError(f"block_table points outside the {len(cache)} pages of the cache")

    def place(self, sample: int, token: int) -> tuple[int, int]:
        """The token's page, and its row in that page."""
        return self._used[sample][token // self._size], token % self._size

    def gathered(self, cache: Tensor) -> Tensor:
        """The pages in use, as [T, N, D]."""
        return cache.index_select(0, to_card(self._all_used, cache.device)).flatten(0, 1)

    @property
    def gathered_ranges(self) -> list[tuple[int, int]]:
        starts = itertools.accumulate((len(pages) * self._size for pages in self._used), initial=0)
        return [(start, start + length) for start, length in zip(starts, self._lengths, strict=False)]

    def decode(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, with_lse: bool) -> Result | None:
        """Attention of BSND queries to all their keys, read in place. None if the inference operator cannot."""
        if (
            q.shape[1] == 1
            and min(self._lengths, default=0) > 0
            and len(self._all_used) <= len(k)  # The operator demands this, which shared pages can break.
            and k.is_contiguous()
            and v.is_contiguous()
            and decode.takes_pages(k)
            and training_operator.fallback_reason(q, k, v, "BSND", scoring) is None
            and decode.fits(q, k, v, "BSND", scoring, max(self._lengths))
        ):
            return decode.attend(q, k, v, "BSND", scoring, with_lse, lengths=self._lengths, block_table=self._table)
        return None
