"""A plan's row numbers as tensors on the card, made once for all layers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from npu_compat.attention.key_ranges import Array, KeyRanges
from npu_compat.attention.pattern import CACHED_PATTERNS, Pattern
from npu_compat.attention.plan import Launch, plan
from npu_compat.torch_internals import capture

STATISTICS_LANES = 8  # The operator repeats each softmax statistic this often (npu_fusion_attention's manual).


def to_card(values: Array | Sequence[int], device: torch.device) -> Tensor:
    with capture.filling_a_cache():
        return capture.to_device(torch.from_numpy(np.array(values, np.int32)), device)


class RangesOnCard:
    def __init__(self, ranges: KeyRanges, device: torch.device) -> None:
        self._ranges, self._edges = ranges, to_card(np.stack([ranges.start, ranges.stop]), device)

    def covers(self, key: Tensor, queries: slice) -> Tensor:
        """Whether each of these queries has each key in its range."""
        start, stop = self._edges[:, queries, None]
        return (key >= start) & (key < stop)

    def dense(self) -> Tensor:
        """The mask as [batch, 1, queries, keys] booleans."""
        (batch, queries, keys), start, stop, key_mask = self._ranges
        row_start = np.repeat(np.arange(batch) * keys, queries)
        if ((stop > start) & ((start < row_start) | (stop > row_start + keys))).any():
            raise ValueError("cu_seq_lens_k lets a sample reach into another row, which this attention cannot follow")
        first, end = self._edges.view(2, batch, 1, queries, 1)
        key = torch.arange(batch * keys, dtype=torch.int32, device=first.device)
        if not key_mask.all():
            key = to_card(np.where(key_mask, np.arange(batch * keys), -1), first.device)
        key = key.view(batch, 1, 1, keys)
        return (key >= first) & (key < end)


@dataclasses.dataclass(frozen=True, eq=False)
class Unpadded:
    """The rows of q, and of k and v, over which a pattern is counted. The other rows are padding."""

    queries: Array
    keys: Array


def numbers(ranges: Sequence[range], among: Array | None = None) -> Array:
    """The ranges one after another, or the entries of `among` at those places."""
    starts, steps, lengths = np.array([(rows.start, rows.step, len(rows)) for rows in ranges]).T
    origins = starts - (lengths.cumsum() - lengths) * steps
    places = origins.repeat(lengths) + steps.repeat(lengths) * np.arange(lengths.sum())
    return places if among is None else among[places]


class Rows:
    """Some rows of a packed tensor. They are copied only if they are not side by side."""

    def __init__(self, rows: Array, device: torch.device) -> None:
        self._rows = range(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else to_card(rows, device)

    def of(self, tensor: Tensor) -> Tensor:
        if isinstance(self._rows, Tensor):
            return tensor.index_select(0, self._rows)
        return tensor if len(self._rows) == len(tensor) else tensor[self._rows.start : self._rows.stop]

    def add_to(self, tensor: Tensor, values: Tensor) -> None:
        if isinstance(self._rows, Tensor):
            tensor.index_add_(0, self._rows, values.to(tensor.dtype))
        else:
            self.of(tensor).add_(values)


class PlacedLaunch:
    def __init__(self, launch: Launch, unpadded: Unpadded | None, device: torch.device) -> None:
        self.launch, self._device = launch, device
        self.query_numbers = numbers(launch.queries, None if unpadded is None else unpadded.queries)
        key_numbers = numbers(launch.keys, None if unpadded is None else unpadded.keys)
        self.queries = Rows(self.query_numbers, device)
        self.keys = self.queries if np.array_equal(key_numbers, self.query_numbers) else Rows(key_numbers, device)

    @functools.cached_property
    def _start_and_length(self) -> Tensor:
        """The start and the length of each row's sequence."""
        lengths = np.diff(self.launch.q_ends, prepend=0)
        return to_card(np.stack([self.launch.q_ends - lengths, lengths]).repeat(lengths, 1), self._device)

    def _statistics_places(self, heads: int) -> Tensor:
        """The operator's statistics have the shape [T, N], but lie sequence after sequence, each as [N, S]."""
        start, length = self._start_and_length
        row, head = (torch.arange(size, device=self._device) for size in (len(start), heads))
        return ((row + start * (heads - 1))[:, None] + head * length[:, None]).flatten()

    def by_row(self, statistics: Tensor) -> Tensor:
        return statistics.flatten().index_select(0, self._statistics_places(statistics.shape[1])).view_as(statistics)

    def in_operator_order(self, by_row: Tensor) -> Tensor:
        flat = by_row.new_empty(by_row.numel()).scatter_(0, self._statistics_places(by_row.shape[1]), by_row.flatten())
        return flat.view(*by_row.shape, 1).repeat(1, 1, STATISTICS_LANES)


class PlacedPlan:
    """The results of the launches are laid end to end, with one blank row after them."""

    def __init__(self, pattern: Pattern, queries: int, unpadded: Unpadded | None, device: torch.device) -> None:
        launches, self.merged = plan(pattern)
        self.launches = [PlacedLaunch(launch, unpadded, device) for launch in launches]
        computed = np.concatenate([placed.query_numbers for placed in self.launches])
        # For each query, its row among the results. A merged plan has several such lists; none means "as they are".
        self.sources: list[Tensor] = []
        if self.merged or not np.array_equal(computed, np.arange(queries)):
            self.sources = [to_card(each, device) for each in _sources(computed, queries)[: None if self.merged else 1]]


def _sources(computed: Array, queries: int) -> Array:
    """Row 0 has each query's last result, row 1 the one before, and so on."""
    blank, results = len(computed), computed.argsort(kind="stable")
    rows = computed[results]
    later_results = np.searchsorted(rows, rows, "right") - 1 - np.arange(blank)
    sources = np.full((later_results.max() + 1, queries), blank)
    sources[later_results, rows] = results
    return sources


@capture.cache(CACHED_PATTERNS)
def placed_plan(pattern: Pattern, queries: int, unpadded: Unpadded | None, device: torch.device) -> PlacedPlan:
    return PlacedPlan(pattern, queries, unpadded, device)


def joined(parts: Sequence[Tensor], blank: float) -> Tensor:
    return torch.cat([*parts, parts[0].new_full((1, *parts[0].shape[1:]), blank)])
