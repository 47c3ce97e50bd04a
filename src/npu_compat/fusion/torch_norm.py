"""``F.rms_norm`` and ``nn.RMSNorm``, which torch_npu computes with a dozen operators, as one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from npu_compat.core.edits import Edits
from npu_compat.kernels import is_fusable
from npu_compat.torch_internals import modes, registry

if TYPE_CHECKING:
    from npu_compat.kernels.checked import Fusion


def fuse(edits: Edits) -> None:
    edits.on_undo(_fusion.cache_clear)
    registry.intercept(edits, torch.ops.aten.rms_norm.default, _is_wanted, _rms_norm, above_autograd=True)


def _is_wanted(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> bool:
    return (
        is_fusable(x)
        and (weight is None or (is_fusable(weight) and weight.shape == tuple(shape)))
        and 0 < len(shape) <= x.dim()
        and x.shape[-len(shape) :] == tuple(shape)
        and not modes.is_transformed()
    )


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    if len(shape) > 1:
        rows, weight = x.flatten(-len(shape)), None if weight is None else weight.flatten()
        return _rms_norm(rows, rows.shape[-1:], weight, eps).reshape(x.shape)
    return _fusion(x.dtype, None if weight is None else weight.dtype)(x, weight, eps)


def _original(x: Tensor, weight: Tensor | None, eps: float | None) -> Tensor:
    return torch.ops.aten.rms_norm.default.decompose(x, x.shape[-1:], weight, eps)


@functools.cache
def _fusion(dtype: torch.dtype, weight_dtype: torch.dtype | None) -> Fusion:
    from npu_compat.kernels.checked import Fusion
    from npu_compat.kernels.norm import normalize

    # Releases of torch differ in the result's dtype and in the default epsilon, so one small call asks for both.
    with modes.unobserved():
        weight = None if weight_dtype is None else torch.ones(1, dtype=weight_dtype, device="cpu")
        answer = _original(torch.full((1,), 0.01, dtype=dtype, device="cpu"), weight, None)
        default_eps = torch.finfo(torch.float32 if float(answer) > 0.9 else dtype).eps

    saves = (dtype is torch.float32, True)  # torch's formula computes on a float32 copy of a 16-bit x.

    def fused(x: Tensor, weight: Tensor | None, eps: float | None) -> Tensor | None:
        return normalize(x, weight, eps=default_eps if eps is None else eps, dtype=answer.dtype, formula_saves=saves)

    return Fusion("torch.nn.functional.rms_norm", "norm", fused, _original)
