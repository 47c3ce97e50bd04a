"""The norms around a scan: unit length for queries and keys, and the gated norm of its output."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from npu_compat.kernels import is_fusable
from npu_compat.kernels.checked import Fusion
from npu_compat.kernels.norm import fused_rms_norm, plain_rms_norm
from npu_compat.kernels.precision import cast, upcast
from npu_compat.kernels.recurrent import checks, constants


def _fused_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor | None:
    return fused_rms_norm(x, weight, eps=eps, dtype=x.dtype)


_FUSION = Fusion("the norms of linear attention", "norm", _fused_rms_norm, plain_rms_norm)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return (_FUSION if is_fusable(x) else plain_rms_norm)(x, weight, eps)


def l2_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    """x / sqrt(sum(x * x) + eps), which is an RMS norm with a constant weight."""
    width = x.shape[-1]
    weight = constants.on_device(x, torch.promote_types(x.dtype, torch.float32), constants.filled, width, width**-0.5)
    return _rms_norm(x, weight, eps / width)


def gated_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None = None,
    *,
    eps: float,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    activation: str = "silu",
    is_centered: bool = False,
) -> Tensor:
    """norm(x) * activation(gate), or norm(x * activation(gate)), computed in float32.

    Each run of `group_size` channels is normalised alone. `is_centered` makes it a layer norm in place of an RMS norm.
    """
    width = x.shape[-1]
    if activation not in ("silu", "swish", "sigmoid"):
        raise ValueError(f"the gate's activation must be silu, swish or sigmoid, not {activation!r}")
    if group_size is not None and (group_size < 1 or width % group_size):
        raise ValueError(f"{width} channels cannot be divided into groups of {group_size}")
    checks.require_shape("weight", weight, (width,))
    checks.require_shape("bias", bias, (width,))
    if gate is not None:
        checks.require_shape("the gate", gate, x.shape, (*x.shape[:-2], x.shape[-2:].numel()))
        gate = (torch.sigmoid if activation == "sigmoid" else functional.silu)(upcast(gate)).reshape(x.shape)
    out = upcast(x) if gate is None or norm_before_gate else x * gate
    groups = out.unflatten(-1, (-1, group_size or width))
    groups = groups - groups.mean(-1, keepdim=True) if is_centered else groups
    if group_size in (None, width):
        out = _rms_norm(groups, weight, eps).flatten(-2)
    else:
        out = _rms_norm(groups, None, eps).flatten(-2)
        out = out if weight is None else out * weight
    out = out if bias is None else out + bias
    return cast(out * gate if gate is not None and norm_before_gate else out, x.dtype)
