"""Rotary position embedding."""

import torch
from torch import Tensor

from npu_compat.ascend import chips
from npu_compat.kernels import can_fuse
from npu_compat.kernels.precision import upcast

# From op-plugin's manual for npu_rotary_mul.
_MAX_WIDTH, _MAX_BATCH_HEADS = 894, 999


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair of channels (a, b) becomes (-b, a)."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def full_width(table: Tensor, interleaved: bool) -> Tensor:
    """A table of [..., D / 2] as [..., 1, D], with one entry for each channel of every head."""
    return torch.stack([table, table], -1 if interleaved else -2).flatten(-2).unsqueeze(-2)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x is [B, S, N, D], and the tables are [B or 1, S, D / 2]."""
    cos, sin = full_width(cos, interleaved), full_width(sin, interleaved)
    batch, _, heads, width = x.shape
    fits = width <= _MAX_WIDTH and heads <= _MAX_BATCH_HEADS and _has_rotary_operator(x, interleaved)
    if not can_fuse("npu_rotary_mul", x, fits):
        wide = upcast(x)
        return (wide * cos + rotate_half(wide, interleaved) * sin).to(x.dtype)
    # The operator would round the tables to the dtype of x.
    operands = [t if x.dtype == cos.dtype == sin.dtype else t.float() for t in (x, cos, sin)]
    if len(cos) > 1 or batch * heads > _MAX_BATCH_HEADS:
        operands = [t.expand(batch, -1, -1, -1).flatten(0, 1)[None] for t in operands]
    mode = {"rotary_mode": "interleave"} if interleaved else {}
    return torch.ops.npu.npu_rotary_mul(*operands, **mode).reshape(x.shape).to(x.dtype)


def _has_rotary_operator(x: Tensor, interleaved: bool) -> bool:
    if not chips.is_on_fusing_card(x):
        return False
    import torch_npu

    return torch_npu.npu.is_jit_compile_false() and (not interleaved or chips.takes("npu_rotary_mul", "rotary_mode"))
