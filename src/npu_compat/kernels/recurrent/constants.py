"""Small tensors that depend only on Python values. They are made on the host, and copied to each card once."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from npu_compat.torch_internals import capture, modes


def on_device(like: Tensor, dtype: torch.dtype, make: Callable[..., Tensor], *args: Hashable) -> Tensor:
    """`make(device, *args)` as `dtype`, on the device of `like`. The caller must not write to it."""
    if modes.can_read_values(like):
        return _kept(like.device, dtype, make, *args)
    return make(like.device, *args).to(dtype)  # A trace or a captured graph must hold the tensor itself.


@capture.cache(64)
def _kept(device: torch.device, dtype: torch.dtype, make: Callable[..., Tensor], *args: Hashable) -> Tensor:
    # A later call may save the tensor for backward, and checkpointing must not see work that happens only once.
    with torch.inference_mode(False), modes.unobserved():
        return make(torch.device("cpu"), *args).to(dtype).to(device)


def filled(device: torch.device, size: int, value: float) -> Tensor:
    return torch.full((size,), value, dtype=torch.float64 if device.type == "cpu" else torch.float32, device=device)


def halves(device: torch.device, size: int) -> Tensor:
    """[levels, size, size]. Each pair of tokens with j < i is true at [i, j] in exactly one level.

    That is level n if an aligned block of 2 ** (n + 1) tokens has j in its first half and i in its second.
    """
    place = torch.arange(size, dtype=torch.int32, device=device)
    apart, is_earlier = place[:, None] ^ place, place[:, None] > place
    return torch.stack([(apart // 2**level == 1) & is_earlier for level in range(size.bit_length() - 1)])
