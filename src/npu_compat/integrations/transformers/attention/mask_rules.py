"""Reads one of transformers' mask functions as a range of keys for each query, without building the mask.

A mask function is a tree of closures. Each kind of closure has a rule here, which is trusted only after it has
agreed with that closure's own code on a sample, so a release that changes a meaning falls back to a dense mask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from npu_compat.attention.key_ranges import Array

Range = tuple[Any, Any]


class NotARange(Exception):
    """Some query's keys do not form one range."""


class View(NamedTuple):
    """Each query's index and the range left to it, as [batch, queries], and the keys that are not padding."""

    query: Array
    start: Array
    stop: Array
    key_mask: Array | None
    host: Mapping[int, Array]  # The closures' tensors, by id.
    sample_start: Array | None = None  # Where each query's sample begins, if the row is packed.


class MaskPart(NamedTuple):
    rule: Callable[..., Range]
    cells: dict[str, Any]
    children: tuple[MaskPart, ...]

    def walk(self) -> Iterator[MaskPart]:
        yield self
        for child in self.children:
            yield from child.walk()

    def tensors(self) -> list[torch.Tensor]:
        return [cell for node in self.walk() for cell in node.cells.values() if isinstance(cell, torch.Tensor)]

    def evaluate(self, view: View) -> tuple[Array, Array]:
        cells = {name: view.host[id(c)] if isinstance(c, torch.Tensor) else c for name, c in self.cells.items()}
        start, stop = self.rule(view, *self.children, **cells)
        return np.clip(start, view.start, view.stop), np.clip(stop, view.start, view.stop)


def everything(view: View) -> Range:
    return view.start, view.stop


def _causal(view: View) -> Range:
    return view.start, view.query + 1


def _window(view: View, sliding_window: int) -> Range:
    return view.query - sliding_window + 1, view.stop


def _window_both_ways(view: View, sliding_window: int) -> Range:
    return view.query - sliding_window, view.query + sliding_window + 1


def _open_window_both_ways(view: View, sliding_window: int) -> Range:
    return _window_both_ways(view, sliding_window - 1)


def _chunk(view: View, chunk_size: int, left_padding: Array | None = None) -> Range:
    origin = 0 if left_padding is None else left_padding[:, None]
    start = view.query - (view.query - (origin if view.sample_start is None else view.sample_start)) % chunk_size
    return start, start + chunk_size


def _block(view: View, block_sequence_ids: Array, wanted: Array | None = None) -> Range:
    """The keys whose id is the query's, or else `wanted`. A negative id belongs to no block."""
    ids = np.broadcast_to(np.maximum(block_sequence_ids, -1), (len(view.query), block_sequence_ids.shape[1]))
    key_mask = np.ones(ids.shape, bool) if view.key_mask is None else view.key_mask
    if max(key_mask.shape[1], view.query.max() + 1) > ids.shape[1] or view.query.min() < 0:
        raise NotARange
    wanted = np.take_along_axis(ids, view.query, 1) if wanted is None else wanted
    stride = max(ids.max(), wanted.max()) + 2
    rows, keys = np.nonzero(key_mask)
    labels = rows * stride + ids[rows, keys] + 1
    firsts = np.flatnonzero(np.diff(labels, prepend=-1))
    lasts = np.append(firsts[1:], len(labels)) - 1
    runs = np.flatnonzero(labels[firsts] % stride)
    if not len(runs):
        return view.start, view.start
    runs = runs[np.argsort(labels[firsts[runs]])]
    run_labels = labels[firsts[runs]]
    if not np.diff(run_labels).all():
        raise NotARange
    sought = np.arange(len(ids))[:, None] * stride + wanted + 1
    nearest = np.minimum(np.searchsorted(run_labels, sought), len(runs) - 1)
    found = run_labels[nearest] == sought
    return keys[firsts[runs]][nearest] * found, (keys[lasts[runs]][nearest] + 1) * found


def same_sample(view: View, packed_sequence_mask: Array) -> Range:
    return _block(view, packed_sequence_mask - packed_sequence_mask.min())


def _same_image(view: View, token_type_ids: Array, image_group_ids: Array) -> Range:
    if (image_group_ids[token_type_ids == 1] < 0).any():
        raise NotARange
    unused_cache = max(view.stop.max() - token_type_ids.shape[1], 0)
    ids = np.where(token_type_ids == 1, image_group_ids, -1)
    return _block(view, np.pad(ids, ((0, 0), (0, unused_cache)), constant_values=-1))


def _prefix(view: View, is_prefix: Array) -> Range:
    return _block(view, (is_prefix != 0) - 1, np.zeros_like(view.query))


def _all_of(view: View, *parts: MaskPart) -> Range:
    for part in reversed(parts):  # Packing comes last, and `_at_positions` needs its limits.
        start, stop = part.evaluate(view)
        view = view._replace(start=start, stop=np.maximum(start, stop))
    return view.start, view.stop


def _any_of(view: View, *parts: MaskPart) -> Range:
    start = stop = view.start
    for other_start, other_stop in (part.evaluate(view) for part in parts):
        mine, theirs = stop > start, other_stop > other_start
        gap = np.minimum(stop, other_stop), np.maximum(start, other_start)
        if view.key_mask is not None:
            tokens_before = np.pad(view.key_mask.cumsum(1), ((0, 0), (1, 0)))
            gap = np.take_along_axis(tokens_before, gap[0], 1), np.take_along_axis(tokens_before, gap[1], 1)
        if (mine & theirs & (gap[1] > gap[0])).any():
            raise NotARange
        start = np.where(mine & theirs, np.minimum(start, other_start), np.where(mine, start, other_start))
        stop = np.where(mine & theirs, np.maximum(stop, other_stop), np.where(mine, stop, other_stop))
    return start, stop


def _at_positions(view: View, inner: MaskPart, position_ids: Array) -> Range:
    """Applies `inner` to positions instead of indices. Within consecutive positions, the two differ by a shift."""
    run = np.cumsum(np.diff(position_ids, prepend=position_ids[:, :1]) != 1, 1)
    run_start, run_stop = _block(view, run)
    has_padding = view.key_mask is not None and not view.key_mask.all()
    if has_padding or (view.start < run_start).any() or (view.stop > run_stop).any():
        raise NotARange
    shift = view.query - np.take_along_axis(position_ids, view.query, 1)
    start, stop = inner.evaluate(View(view.query - shift, view.start - shift, view.stop - shift, None, view.host))
    return start + shift, stop + shift


# The keys are the names of the functions that make the closures, in masking_utils.py and in models' files.
_RULES: dict[str, Callable[..., Range]] = {
    "and_masks": _all_of,
    "or_masks": _any_of,
    "causal_mask_function": _causal,
    "bidirectional_mask_function": everything,
    "sliding_window_overlay": _window,
    "sliding_window_bidirectional_overlay": _window_both_ways,
    "chunked_overlay": _chunk,
    "blockwise_overlay": _block,
    "packed_sequence_mask_function": same_sample,
    "remap_positions_for_packed_sequence": _at_positions,
    "token_type_ids_mask_function": _same_image,
    "_bidirectional_window_overlay": _open_window_both_ways,
    "Gemma3TextModel.forward": everything,
    "prefix_overlay": _prefix,
}
# What flash-attn's own arguments can say.
FLASH_RULES = frozenset({_all_of, _causal, everything, _window, _window_both_ways, same_sample, _at_positions})


def parse(function: Any) -> MaskPart | None:
    """The tree of a mask function, or None if a part of it is unknown."""
    if not isinstance(function, FunctionType) or not function.__module__.startswith(("transformers.", "npu_compat.")):
        return None
    code = function.__code__
    if code not in _verified:
        rule = _RULES.get(function.__qualname__.partition(".<locals>")[0])
        _verified[code] = rule if rule is not None and _agrees(function, rule) else None
    rule = _verified[code]
    return None if rule is None else _node(function, rule)


_verified: dict[CodeType, Callable[..., Range] | None] = {}


def _node(function: FunctionType, rule: Callable[..., Range]) -> MaskPart | None:
    values = (cell.cell_contents for cell in function.__closure__ or ())
    cells = dict(zip(function.__code__.co_freevars, values, strict=True))
    parts = cells.pop("mask_functions", None) or ([cells.pop("mask_function")] if "mask_function" in cells else [])
    children = tuple(filter(None, map(parse, parts)))
    whole_numbers = all(
        not cell.is_floating_point() if isinstance(cell, torch.Tensor) else isinstance(cell, int)
        for cell in cells.values()
    )
    return MaskPart(rule, cells, children) if whole_numbers and len(children) == len(parts) else None


def _probe_values() -> dict[str, Any]:
    from transformers.masking_utils import causal_mask_function, sliding_window_overlay

    blocks = torch.tensor([[-1, 0, 0, 0, -1, -1, 1, 1, -1], [0, 0, -1, 1, 1, 1, 1, -1, 2]], device="cpu")
    return {
        "mask_functions": (sliding_window_overlay(2), causal_mask_function),
        "mask_function": sliding_window_overlay(3),
        "sliding_window": 3,
        "chunk_size": 4,
        "left_padding": blocks.new_tensor([0, 3]),
        "block_sequence_ids": blocks,
        "image_group_ids": blocks,
        "token_type_ids": (blocks >= 0).long(),
        "packed_sequence_mask": blocks.cummax(1).values,
        "position_ids": blocks.new_tensor([range(9), range(4, 13)]),
        "is_prefix": blocks == 0,
    }


def _agrees(function: FunctionType, rule: Callable[..., Range]) -> bool:
    """Whether `rule` gives the mask that the code of `function` gives, when both close over the same samples."""
    code, index = function.__code__, torch.arange(9, device="cpu")
    try:
        cells = tuple(CellType(_probe_values()[name]) for name in code.co_freevars)
        twin = FunctionType(code, function.__globals__, closure=cells)
        expected = twin(index[:2, None, None], index[0], index[None, :, None], index[None, None, :]).cpu().numpy()
        node = _node(twin, rule)
        if node is None:
            return False
        query = np.tile(np.arange(9), (2, 1))
        host = {id(tensor): tensor.long().numpy() for tensor in node.tensors()}
        start, stop = node.evaluate(View(query, query * 0, query * 0 + 9, None, host))
    except Exception:  # Whatever went wrong, this is not the function that the rule was written for.
        return False
    return bool((((start[..., None] <= query[0]) & (query[0] < stop[..., None])) == expected).all())
