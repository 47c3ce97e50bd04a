"""Shorter ways to the operators for calls without gradients, since eager decoding is bound by the host.

A variant's guards have already fixed each tensor's type, device, dtype and rank. So the questions that a kernel asks
about those are answered here once. The first-call check runs these same functions.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_compat.fusion.formulas import Match
from npu_compat.fusion.graph import Node
from npu_compat.kernels import DTYPES, norm, rotary
from npu_compat.torch_internals import torch_private

_MOST_SHAPES = 256


def operator(name: str) -> Callable[..., Any]:
    """The operator's C++ entry, without the two Python layers of ``torch.ops``."""
    overload = getattr(torch.ops.npu, name).default
    return getattr(overload, "_op", overload)


def shortcut_for(match: Match, operands: Sequence[Node]) -> Callable[..., Tensor | None] | None:
    """A function of the operands that does what the match's kernel would, or None if they need casts or reshapes."""
    if any(each.dtype is not match.options.get("dtype") for each in operands):
        return None
    ranks = [len(each.shape or ()) for each in operands]
    if match.kernel is norm.normalize and len(ranks) == 2 and ranks[0] in norm.RANKS:
        return _norm(match.options["eps"])
    if match.kernel is rotary.rotate and ranks == [4, 4, 4] and not match.options["interleaved"]:
        return _rotation(match.options)
    return None


def skip_wrapper(step: Node) -> None:
    """Makes a step call torch's own method, if our wrapper would only look for a rare dtype or rank in its result."""
    is_ordinary = step.dtype in DTYPES and len(step.shape or ()) <= 4
    if step.function is None and step.op in ("unsqueeze", "view", "reshape") and is_ordinary:
        step.function = torch_private.WRAPPED_METHODS.get(getattr(Tensor, step.method))


def _norm(eps: float) -> Callable[..., Tensor | None]:
    launch = operator("npu_rms_norm")
    return lambda x, weight: launch(x, weight, eps)[0] if x.numel() else None


def _rotation(options: dict[str, Any]) -> Callable[..., Tensor | None]:
    launch = operator("npu_rotary_mul")
    is_jit_compile_off = sys.modules["torch_npu"]._C._npu_is_jit_compile_false
    general = functools.partial(rotary.rotate, **options)

    def one_position(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return launch(x.transpose(1, 2), cos, sin).transpose(1, 2)

    @functools.lru_cache(_MOST_SHAPES)
    def route_for(shape: torch.Size, table: torch.Size, other_table: torch.Size, is_contiguous: bool) -> Any:
        layout = rotary.direct_layout(shape, table, options["dtype"]) if table == other_table else None
        if layout == "one position":
            return one_position
        return launch if layout == "BSND" or (layout == "BNSD" and is_contiguous) else general

    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
        if not is_jit_compile_off():
            return None
        return route_for(x.shape, cos.shape, sin.shape, x.is_contiguous())(x, cos, sin)

    return rotate
