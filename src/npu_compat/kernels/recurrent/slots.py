"""A server keeps the states of all its requests in one tensor, and names a slot for each row of a batch."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from npu_compat.kernels.recurrent import checks


def advance(states: Tensor, slots: Tensor | None, update: Callable[[Tensor], Tensor]) -> Tensor:
    """Runs `update`, which changes its argument in place, on the states in `slots`, and returns its output.

    A row whose slot is negative is padding. Its output is zero, and it changes no state.
    """
    if slots is None:
        return update(states)
    checks.require_layout("the indices of the states", slots, "batch")
    is_real = slots >= 0
    # Padding rows repeat the first real row, so that writing them back is harmless and the host need not count them.
    rows = torch.arange(len(slots), device=slots.device).where(is_real, is_real.float().argmax())
    places = slots.index_select(0, rows).clamp(min=0).long()
    chosen = states.index_select(0, places)
    before = chosen.clone()
    out = update(chosen)
    states.index_copy_(0, places, chosen.where(_by_row(is_real, chosen), before).index_select(0, rows))
    return out.masked_fill(~_by_row(is_real, out), 0)


def _by_row(flags: Tensor, tensor: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (tensor.dim() - 1))
