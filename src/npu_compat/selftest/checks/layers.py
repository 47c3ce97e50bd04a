"""The fused operators behind flash_attn's norm, rotary and activation functions."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from npu_compat.ascend import chips
from npu_compat.selftest.checks.common import Setting, Yields, compare, half_dtype, random, require_operator


def rms_norm(setting: Setting) -> Yields:
    """The output keeps the input's dtype, also with a float32 weight."""
    operator = require_operator("npu_rms_norm")
    for dtype in (half_dtype(), torch.float32):
        yield from compare(
            f"{dtype} weight:",
            lambda x, weight: operator(x, weight, 0.1)[0],
            lambda x, weight: x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight,
            {"x": random(19, 64), "weight": random(64, dtype=dtype)},
        )


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Each pair of channels is a complex number, turned by its angle."""
    pairs = x.unflatten(-1, (-1, 2)) if interleaved else x.unflatten(-1, (2, -1)).mT
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.complex(cos.double(), sin.double()))
    return (turned if interleaved else turned.mT).flatten(-2)


def rotary(setting: Setting) -> Yields:
    """The tables have the full width, and are shared by the heads."""
    operator = require_operator("npu_rotary_mul")
    cases = [("half", 1), ("half", 2)] + [("interleave", 1)] * chips.takes("npu_rotary_mul", "rotary_mode")
    for mode, table_rows in cases:
        angles, interleaved = random(table_rows, 19, 1, 64), mode == "interleave"
        cos, sin = angles.cos(), angles.sin()
        r1, r2 = ((t.repeat_interleave(2, -1) if interleaved else t.repeat(1, 1, 1, 2)).to("cuda") for t in (cos, sin))
        on_card = functools.partial(operator, r1=r1, r2=r2, **({"rotary_mode": mode} if interleaved else {}))
        reference = functools.partial(_rotated, cos=cos, sin=sin, interleaved=interleaved)
        yield from compare(f"{mode}, tables of {table_rows}:", on_card, reference, {"x": random(2, 19, 4, 128)})


def swiglu(setting: Setting) -> Yields:
    """The first half is the gate."""
    operator = require_operator("npu_swiglu")
    return compare(
        "", lambda x: operator(x, -1), lambda x: x[:, :32] * x[:, :32].sigmoid() * x[:, 32:], {"x": random(19, 64)}
    )
