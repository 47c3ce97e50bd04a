"""``channels_last``, which torch_npu refuses or ignores, as a permuted view of a contiguous tensor.

https://github.com/Ascend/pytorch/blob/9e73e70/torch_npu/csrc/aten/common/ToKernelNpu.cpp#L72
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core import routes
from npu_compat.patches.devices.translation import to_npu
from npu_compat.torch_internals import torch_private
from npu_compat.torch_internals.cards import on_card

_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a tensor method or factory that was given ``memory_format=``."""
    layout = kwargs["memory_format"]
    if layout not in _RANKS or not may_reach_card(args, kwargs):
        return function(*args, **kwargs)
    takes_a_tensor = bool(args) and isinstance(args[0], torch.Tensor)
    if function.__name__ == "contiguous":
        return _restride(args[0], layout)
    plain = torch.preserve_format if takes_a_tensor else torch.contiguous_format
    made = function(*args, **{**kwargs, "memory_format": plain})
    if function.__name__ in ("to", "clone"):
        return _restride(made, layout)
    # A factory's result must be an autograd leaf, so the permutation is not recorded.
    return _restride(made.detach(), layout).detach().requires_grad_(made.requires_grad)


def may_reach_card(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    for value in (*args, kwargs.get("device")):
        if on_card(value) or (isinstance(value, str | torch.device) and str(to_npu(value)).startswith("npu")):
            return True
    if args and isinstance(args[0], torch.Tensor):
        return any(type(value) is int for value in (*args[1:2], kwargs.get("device")))
    return type(kwargs.get("device")) is int or torch_private.default_device_type() == "npu"


def _restride(tensor: torch.Tensor, layout: torch.memory_format) -> torch.Tensor:
    rank = _RANKS[layout]
    if tensor.dim() != rank:
        raise RuntimeError(f"required rank {rank} tensor to use {str(layout).removeprefix('torch.')} format")
    if tensor.is_contiguous(memory_format=layout):
        return tensor
    if on_card(tensor):
        routes.fallback(
            "costly",
            "channels_last",
            "channels_last is honoured, but the NPU's kernels convert it back, so it costs time instead of saving it.",
        )
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
