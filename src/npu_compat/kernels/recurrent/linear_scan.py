"""The recurrence h[t] = decay[t] * h[t - 1] + gain[t] along the first dimension, in O(log t) launches."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_compat.kernels.recurrent.chunks import is_traced


def linear_scan(decay: Tensor, gain: Tensor) -> Tensor:
    """Every h, where h[0] is gain[0]. `decay` broadcasts against `gain`, and has the same length."""
    return _by_doubling(decay, gain) if is_traced() else _LinearScan.apply(decay, gain)


def _by_doubling(decay: Tensor, gain: Tensor) -> Tensor:
    """This does more arithmetic than `_in_place`, but writes to no tensor."""
    reach = 1
    while reach < len(gain):
        gain = torch.cat([gain[:reach], torch.addcmul(gain[reach:], decay[reach:], gain[:-reach])])
        decay = torch.cat([decay[:reach], decay[reach:] * decay[:-reach]])
        reach *= 2
    return gain


def _in_place(decay: Tensor, gain: Tensor) -> Tensor:
    """Merges each even step into the odd one after it, solves those, and then fills in the even steps."""
    if len(gain) > 1:
        gain[1::2].addcmul_(decay[1::2], gain[:-1:2])
    if len(gain) > 3:
        _in_place(decay[1::2] * decay[:-1:2], gain[1::2])
    if len(gain) > 2:
        gain[2::2].addcmul_(decay[2::2], gain[1:-1:2])
    return gain


class _LinearScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, decay: Tensor, gain: Tensor) -> Tensor:
        states = _in_place(decay, gain.clone())
        ctx.save_for_backward(decay, states)
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The gradient follows the same recurrence from the end, so it can be differentiated again."""
        decay, states = ctx.saved_tensors
        d_gain = _LinearScan.apply(decay.flip(0).roll(1, 0), grad.flip(0)).flip(0)
        d_decay = (d_gain[1:] * states[:-1]).sum_to_size(decay[1:].shape)
        return torch.cat([torch.zeros_like(decay[:1]), d_decay]), d_gain
