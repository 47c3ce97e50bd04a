"""The decoding step of Mamba-1 and Mamba-2."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_compat.kernels.recurrent import slots, state_space


@torch.no_grad()
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    dt = state_space.time_steps(dt, dt_bias, dt_softplus)
    return slots.advance(state, state_batch_indices, lambda chosen: state_space.update(chosen, x, dt, A, B, C, D, z))
