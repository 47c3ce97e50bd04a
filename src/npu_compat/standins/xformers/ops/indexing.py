"""The indexing operators, which DINOv2 uses for stochastic depth."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.unbind(dim)


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """Adds alpha * scaling * source to the rows `index` of `input`, in place. The three may differ in dtype."""
    return input.index_add_(0, index, (source if scaling is None else source * scaling).to(input.dtype), alpha=alpha)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """The chosen rows of each source, flattened and joined."""
    return torch.cat([source.index_select(0, rows).flatten() for source, rows in zip(sources, indices, strict=True)])
