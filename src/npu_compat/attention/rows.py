"""A plan's row numbers as tensors on the card, made once for all layers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from npu_compat.attention.pattern import CACHED_PATTERNS, Pattern
from npu_compat.attention.plan import Launch, plan

STATISTICS_LANES = 8


def to_card(values: Tensor | Sequence[int], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # A later call may have to save it for backward.
        return torch.as_tensor(values, device="cpu").to(torch.int32, copy=True).to(device)


def _repeated(values: Sequence[int], lengths: Sequence[int]) -> Tensor:
    return torch.tensor(values, device="cpu").repeat_interleave(torch.tensor(lengths, device="cpu"))


def numbers(ranges: Sequence[range]) -> Tensor:
    """The ranges, one after another, on the host."""
    lengths = list(map(len, ranges))
    offsets = itertools.accumulate(lengths, initial=0)
    origins = [rows.start - offset * rows.step for rows, offset in zip(ranges, offsets, strict=False)]
    steps = _repeated([rows.step for rows in ranges], lengths)
    return _repeated(origins, lengths) + steps * torch.arange(len(steps), device="cpu")


def _as_one(ranges: Sequence[range]) -> range | None:
    is_one = all(a.stop == b.start for a, b in itertools.pairwise(ranges)) and all(rows.step == 1 for rows in ranges)
    return range(ranges[0].start, ranges[-1].stop) if is_one else None


class Rows:
    """Some rows of a packed tensor. They are copied only if they are not side by side."""

    def __init__(self, ranges: Sequence[range], device: torch.device) -> None:
        self._rows = _as_one(ranges) or to_card(numbers(ranges), device)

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
    def __init__(self, launch: Launch, device: torch.device) -> None:
        self.launch, self._device = launch, device
        self.queries = Rows(launch.queries, device)
        self.keys = self.queries if launch.keys == launch.queries else Rows(launch.keys, device)

    @functools.cached_property
    def _start_and_length(self) -> tuple[Tensor, Tensor]:
        """Of each row's sequence."""
        lengths = list(map(len, self.launch.queries))
        starts = [0, *self.launch.q_ends[:-1]]
        return to_card(_repeated(starts, lengths), self._device), to_card(_repeated(lengths, lengths), self._device)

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

    def __init__(self, pattern: Pattern, queries: int, device: torch.device) -> None:
        launches, self.merged = plan(pattern)
        self.launches = [PlacedLaunch(launch, device) for launch in launches]
        computed = [rows for launch in launches for rows in launch.queries]
        # For each query, its row among the results. A merged plan has several such lists; none means "as they are".
        self.sources: list[Tensor] = []
        if self.merged or _as_one(computed) != range(queries):
            self.sources = [to_card(each, device) for each in _sources(numbers(computed), queries, self.merged)]


def _sources(computed: Tensor, queries: int, keep_all: bool) -> Sequence[Tensor]:
    blank = len(computed)
    rows, results = computed.sort(stable=True)
    later_results = torch.searchsorted(rows, rows, right=True) - 1 - torch.arange(blank, device="cpu")
    sources = torch.full((int(later_results.max()) + 1, queries), blank, device="cpu")
    sources[later_results, rows] = results
    return sources.unbind()[: None if keep_all else 1]


placed_plan = functools.lru_cache(CACHED_PATTERNS)(PlacedPlan)


def joined(parts: Sequence[Tensor], blank: float) -> Tensor:
    return torch.cat([*parts, parts[0].new_full((1, *parts[0].shape[1:]), blank)])
