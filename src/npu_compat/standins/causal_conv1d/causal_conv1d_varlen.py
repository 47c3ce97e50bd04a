"""The convolution's state after each packed sample."""

from __future__ import annotations

import torch
from torch import Tensor


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last `state_len` tokens of each sample of x, as [samples, channels, state_len]. x is [tokens, channels]."""
    places = cu_seqlens[1:, None] + torch.arange(-state_len, 0, device=x.device)
    states = x.index_select(0, places.clamp(min=0).flatten()).unflatten(0, places.shape)
    return states.masked_fill((places < cu_seqlens[:-1, None])[..., None], 0).mT
