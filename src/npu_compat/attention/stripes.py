"""Reduces a dense mask to key ranges on the card, a stripe of rows at a time, so that memory stays linear."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from npu_compat.attention import host_copies, key_ranges
from npu_compat.attention.key_ranges import Shape
from npu_compat.attention.prepared import PreparedMask

_STRIPE_ENTRIES = 1 << 18
# The host launches a few operators for each stripe, so the stripes of a long mask do not get thinner than this.
_MIN_ROWS = 128


def cut(rows: int, entries_per_row: int, multiple: int = 1) -> Iterator[slice]:
    height = max(_MIN_ROWS, _STRIPE_ENTRIES // max(1, entries_per_row))
    height = -(-height // multiple) * multiple
    return (slice(start, min(start + height, rows)) for start in range(0, rows, height))


class Summary:
    """Collects the first and the last key that each query sees, and their count, without waiting for the card."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._queries: list[Tensor] = []
        self._keys: Tensor | None = None

    def add(self, visible: Tensor) -> None:
        """Takes the next queries, as booleans of [batch or 1, rows, keys]."""
        keys = self._shape.keys
        # Floats count exactly up to 2**24, and are reduced on the card's vector units, unlike integers.
        marks, number = visible.float(), torch.arange(1, keys + 1, dtype=torch.float32, device=visible.device)
        start, stop = keys - (marks * number.flip(0)).amax(-1), (marks * number).amax(-1)
        self._queries.append(torch.stack([start, stop, marks.sum(-1)]).int())
        self._keys = visible.any(1) if self._keys is None else self._keys | visible.any(1)

    def read(self, flags: Sequence[Tensor] = ()) -> tuple[PreparedMask | None, list[bool]]:
        """The mask if samples, a window and spans describe it, and the caller's flags, for one wait."""
        assert self._keys is not None
        copies = host_copies.copy_together([torch.cat(self._queries, -1), self._keys, *flags])
        (start, stop, count), key_mask, *answers = (copy.values for copy in copies)
        # A key that no query sees is padding. A query's keys are one range if it sees all others from first to last.
        start, tokens_before = np.minimum(start, stop), np.pad(key_mask.cumsum(1), ((0, 0), (1, 0)))
        between = np.take_along_axis(tokens_before, stop, 1) - np.take_along_axis(tokens_before, start, 1)
        prepared = PreparedMask(key_ranges.of_rows(self._shape, start, stop, key_mask != 0))
        return prepared if (between == count).all() and prepared.is_regular else None, list(map(bool, answers))
