"""Stands in front of torch_npu's ``scaled_dot_product_attention``, and passes on the calls that it fuses rightly.

This happens in the dispatcher, so the function stays torch's own for TorchScript, tracers and ``__torch_function__``,
and calls from C++ arrive too.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import dispatcher

OPERATOR: Any = torch.ops.aten.scaled_dot_product_attention.default
_KEYS: Any = torch._C.DispatchKey
_AFTER_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(_KEYS.BackendSelect)
_AUTOCAST = torch._C.DispatchKeySet(_KEYS.AutocastPrivateUse1)
# op-plugin's ScaledDotProductAttentionKernelNpuOpApi.cpp builds the score matrix for larger heads, and for float32
# heads that are not a multiple of 4. It passes on 2,048 heads, but npu_fusion_attention's manual allows only 256.
MAX_HEAD_SIZE, MAX_HEADS, FLOAT32_ALIGNMENT = 512, 256, 4

# torch_npu registers one kernel for this key and for autograd's. The operators that it calls record the gradient.
native = functools.partial(OPERATOR._op_dk, _KEYS.PrivateUse1)


def apply(edits: Edits) -> None:
    library = dispatcher.library_until_undone(edits, "aten")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that kernels are being replaced.
        library.impl(OPERATOR, _under_autocast, "AutocastPrivateUse1")
        library.impl(OPERATOR, attend, "AutogradPrivateUse1")
        # Inference mode skips autograd's key. torch_npu's own key must keep its kernel, which `native` calls.
        library.impl(OPERATOR, _without_autograd, "BackendSelect", with_keyset=True)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if mask is None and type(q) is Tensor and dropout < 1 and fits_native(q, k, v) and not wants_math(q, k, v):
        return native(q, k, v, None, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)
    from npu_compat.patches.attention import sdpa_routes

    return sdpa_routes.attend(q, k, v, mask, dropout, is_causal, scale)


def fits_native(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether torch_npu hands these to the fused operator, and that operator takes them."""
    if not q.dim() == k.dim() == v.dim() == 4:
        return False
    (batch, heads, queries, size), (rows, groups, keys, key_size), value_size = q.shape, k.shape, v.shape[3]
    return (
        min(batch, groups, queries, keys) > 0
        and batch == rows
        and v.shape[:3] == k.shape[:3]
        and 0 < heads <= MAX_HEADS
        and heads % groups == 0
        and 0 < value_size <= size == key_size <= MAX_HEAD_SIZE
        and (q.element_size() == 2 or size % FLOAT32_ALIGNMENT == value_size % FLOAT32_ALIGNMENT == 0)
    )


def wants_math(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Callers allow only the math backend when they need second derivatives, which no fused operator has."""
    backends = torch.backends.cuda
    return (
        not backends.flash_sdp_enabled()
        and not backends.mem_efficient_sdp_enabled()
        and backends.math_sdp_enabled()
        and torch.is_grad_enabled()
        and (q.requires_grad or k.requires_grad or v.requires_grad)
    )


def _without_autograd(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
    if keys.has(_KEYS.PrivateUse1) and not keys.has(_KEYS.Meta):
        return attend(*args, **kwargs)
    return OPERATOR.redispatch(keys & _AFTER_BACKEND_SELECT, *args, **kwargs)


def _under_autocast(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *rest: Any, **options: Any) -> Tensor:
    """Casts as torch_npu does, except that the layers which share a mask also share its cast, and so its one read."""
    dtype = torch.get_autocast_dtype("npu")
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        q, k, v = (tensor.to(dtype) if _is_cast(tensor, dtype) else tensor for tensor in (q, k, v))
        if mask is not None and _is_cast(mask, dtype):
            from npu_compat.patches.attention import sdpa_routes

            mask = sdpa_routes.cast_once(mask, dtype)
        return OPERATOR(q, k, v, mask, *rest, **options)


def _is_cast(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype not in (dtype, torch.float64) and tensor.is_floating_point() and tensor.device.type == "npu"
