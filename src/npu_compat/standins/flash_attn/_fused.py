"""The NPU's norm, rotary and activation operators, and ordinary ones where those do not fit."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_compat.attention import operators
from npu_compat.core import routes

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_ROTARY_MAX_WIDTH = 894
_ROTARY_MAX_BATCH_HEADS = 999


def _is_fused(operator: str, x: Tensor, fits: bool = True) -> bool:
    if x.numel() and fits and x.dtype in _DTYPES and operators.is_on_fusing_card(x):
        return True
    if x.numel() and not x.is_cpu:
        why = f"{operator} does not take this chip, dtype or shape, so several ordinary operators do its work."
        routes.fallback("unfused", operator, why)
    return False


def precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if _is_fused("npu_rms_norm", x):
        gamma = weight if weight.dtype == x.dtype else weight.float()
        return torch.ops.npu.npu_rms_norm(x.reshape(-1, x.shape[-1]), gamma, eps)[0].view(x.shape)
    wide = precise(x)
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = torch.broadcast_tensors(gate, up)
    if _is_fused("npu_swiglu", gate, 1 <= gate.dim() <= 8 and up.dtype in _DTYPES):
        return torch.ops.npu.npu_swiglu(torch.cat([gate, up], -1).contiguous(), -1)
    return (torch.nn.functional.silu(precise(gate)) * up).to(torch.result_type(gate, up))


def quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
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
    fits = width <= _ROTARY_MAX_WIDTH and heads <= _ROTARY_MAX_BATCH_HEADS and _has_rotary_operator(x, interleaved)
    if not _is_fused("npu_rotary_mul", x, fits):
        wide = precise(x)
        return (wide * cos + quarter_turn(wide, interleaved) * sin).to(x.dtype)
    # The operator would round the tables to the dtype of x.
    operands = [t if x.dtype == cos.dtype == sin.dtype else t.float() for t in (x, cos, sin)]
    if len(cos) > 1 or batch * heads > _ROTARY_MAX_BATCH_HEADS:
        operands = [t.expand(batch, -1, -1, -1).flatten(0, 1)[None] for t in operands]
    mode = {"rotary_mode": "interleave"} if interleaved else {}
    return torch.ops.npu.npu_rotary_mul(*operands, **mode).reshape(x.shape).to(x.dtype)


def _has_rotary_operator(x: Tensor, interleaved: bool) -> bool:
    if not operators.is_on_fusing_card(x):
        return False
    import torch_npu

    return torch_npu.npu.is_jit_compile_false() and (
        not interleaved or operators.takes("npu_rotary_mul", "rotary_mode")
    )
