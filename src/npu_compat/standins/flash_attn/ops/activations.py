"""Activations."""

from __future__ import annotations

from torch import Tensor

from npu_compat.standins.flash_attn_import import absent_names

from .. import _fused

__getattr__ = absent_names(__name__)


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    """silu(x) * y."""
    return _fused.swiglu(x, y)
