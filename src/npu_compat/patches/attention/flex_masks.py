"""What a BlockMask lets each query see, worked out once for all the layers that are given it."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from npu_compat.attention import host_copies, stripes
from npu_compat.attention.key_ranges import Shape
from npu_compat.attention.pattern import CACHED_PATTERNS
from npu_compat.attention.prepared import PreparedMask
from npu_compat.patches.attention.flex_mods import RecordedMod
from npu_compat.torch_internals import capture

# A captured tensor up to this size is known by its values, so an equal mask in the next step is recognised.
_COMPARED_ENTRIES = 1 << 20


class FlexMask:
    """As in the CUDA kernel, a key is visible if its block is full, or is partial and `mask_mod` allows it."""

    def __init__(self, block_mask: Any, q: Tensor, keys: int) -> None:
        self._shape, self._heads, self._device = Shape(len(q), q.shape[2], keys), q.shape[1], q.device
        self._block_size, self.mod = tuple(block_mask.BLOCK_SIZE), RecordedMod(block_mask.mask_mod, q.device)
        self._lists = [block_mask.kv_num_blocks, block_mask.kv_indices]
        self._lists += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
        self._is_read = not capture.is_capturing()
        if not self._is_read:  # A graph must follow the mask from one replay to the next, so it stays on the card.
            return
        is_compared = [not t.is_floating_point() and t.numel() <= _COMPARED_ENTRIES for t in self.mod.captured]
        compared = [tensor for tensor, wanted in zip(self.mod.captured, is_compared, strict=True) if wanted]
        self._copies = host_copies.read([*self._lists, *compared])
        self._stamps = [
            tensor.dtype if wanted else host_copies.once(tensor, _stamp)
            for tensor, wanted in zip(self.mod.captured, is_compared, strict=True)
        ]

    def prepared(self) -> PreparedMask | None:
        """The mask for the fused operators, if samples, a window and spans describe it."""
        if not self._is_read:
            return None
        key = (self._shape, self._heads, self._block_size, self.mod.program, *self._copies, *self._stamps)
        known = _known_under(key)
        if not known:
            with capture.filling_a_cache():
                known.append(self._recognise())
        return known[0]

    def _recognise(self) -> PreparedMask | None:
        summary, heads_differ = stripes.Summary(self._shape), []
        for rows in stripes.cut(self._shape.queries, self._shape.batch * self._shape.keys):
            visible = self.visible(rows, slice(0, self._shape.keys))
            summary.add(visible[:, 0])
            heads_differ.append((visible != visible[:, :1]).any())
        prepared, (is_per_head,) = summary.read([torch.stack(heads_differ).any()])
        return None if is_per_head else prepared

    def _blocks_of(self, lists: Sequence[Any]) -> Tensor:
        """Which blocks are partial and which are full, as [2, batch or 1, heads or 1, rows, columns]."""
        rows, columns = (-(-length // size) for length, size in zip(self._shape[1:], self._block_size, strict=True))
        counts, indices, full_counts, full_indices = lists
        partial = _listed(counts, indices, columns)
        full = torch.zeros_like(partial) if full_counts is None else _listed(full_counts, full_indices, columns)
        batch, heads, listed_rows, _ = partial.shape
        if batch not in (1, self._shape.batch) or heads not in (1, self._heads) or listed_rows < rows:
            raise ValueError(
                f"block_mask has (batch, heads, rows of blocks) = {(batch, heads, listed_rows)}, which does not "
                f"broadcast to {(self._shape.batch, self._heads, rows)}"
            )
        return torch.stack([partial, full])

    @functools.cached_property
    def _blocks_on_host(self) -> Tensor:
        blocks = self._blocks_of([copy and torch.from_numpy(copy.values.copy()) for copy in self._copies[:4]])
        return blocks[:, :, :1].contiguous() if (blocks == blocks[:, :, :1]).all() else blocks

    @functools.cached_property
    def _blocks_on_card(self) -> Tensor:
        return self._blocks_on_host.to(self._device) if self._is_read else self._blocks_of(self._lists)

    def keys_of(self, rows: slice) -> slice:
        """From the first block to the last in which these queries may see a key. It is never empty."""
        if not self._is_read:
            return slice(0, self._shape.keys)
        height, width = self._block_size
        blocks = self._blocks_on_host[..., rows.start // height : -(-rows.stop // height), :]
        used = blocks.flatten(0, 3).any(0).nonzero()[:, 0].tolist() or [0]
        return slice(used[0] * width, min((used[-1] + 1) * width, self._shape.keys))

    def visible(self, rows: slice, keys: slice) -> Tensor:
        """Booleans of [batch or 1, heads or 1, rows, keys]."""
        indices = indices_for(self.mod, self._shape.batch, self._heads, rows, keys, self._device)
        blocks = self._blocks_on_card
        for axis, (index, size) in enumerate(zip(indices[2:], self._block_size, strict=True), 3):
            blocks = blocks.index_select(axis, index // size)
        return blocks[1] | (blocks[0] & self.mod.over(indices))


@capture.cache(CACHED_PATTERNS)
def _known_under(key: Hashable) -> list[PreparedMask | None]:
    """A place for what is recognised, which equal masks share. It holds none of the user's tensors."""
    return []


@torch.no_grad()
def blocks_under(
    mask_mod: Any, leading: tuple[int, int], lengths: tuple[int, int], height: int, width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Which blocks are partly visible, and which fully. torch's own function builds the whole mask at once."""
    mod, counts = RecordedMod(mask_mod, device), []
    for rows in stripes.cut(lengths[0], math.prod(leading) * lengths[1], height):
        visible = mod.over(indices_for(mod, *leading, rows, slice(0, lengths[1]), device))
        padded = pad(visible, (0, -visible.shape[3] % width, 0, -visible.shape[2] % height))
        counts.append(padded.unflatten(3, (-1, width)).unflatten(2, (-1, height)).sum((3, 5)))
    count = torch.cat(counts, 2).expand(*leading, -1, -1)
    full = count == height * width
    return (count > 0) & ~full, full


def indices_for(mod: RecordedMod, batch: int, heads: int, rows: slice, keys: slice, device: Any) -> list[Tensor]:
    """The arguments of a `mask_mod`. One batch row or head stands for all if the function ignores that index."""
    sizes = [(0, count if mod.depends_on(axis) else 1) for axis, count in enumerate((batch, heads))]
    return [torch.arange(*ends, device=device) for ends in (*sizes, (rows.start, rows.stop), (keys.start, keys.stop))]


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """The blocks that the first `counts` entries of each row of `indices` name, as 4-D booleans."""
    is_used = (torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]) & (indices < columns)
    blocks = is_used.new_zeros(*indices.shape[:-1], columns + 1)  # Unused entries all go to the last column.
    blocks = blocks.scatter(-1, indices.long().masked_fill(~is_used, columns), True)
    return blocks[(None,) * (4 - blocks.dim())][..., :columns]


def _stamp(tensor: Tensor) -> object:
    """`host_copies.once` returns the same object for as long as the tensor is known to be unchanged."""
    return object()
