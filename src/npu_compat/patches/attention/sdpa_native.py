"""torch_npu's own kernel of ``scaled_dot_product_attention``, and the calls that it may be given."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_compat.ascend import chips, limits
from npu_compat.core import routes

OPERATOR: Any = torch.ops.aten.scaled_dot_product_attention.default
# torch_npu registers one kernel for this key and for autograd's. The operators that it calls record the gradient.
_KEY = torch._C.DispatchKey.PrivateUse1


def attend(q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if type(q) is Tensor and chips.has_fused_operators():  # A compiler's fake tensor launches nothing.
        routes.ATTENTION["npu_fusion_attention BNSD"] += 1
    out: Tensor = OPERATOR._op_dk(_KEY, q, *args, **kwargs)
    return out


def fits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether torch_npu hands these to the fused operator, and that operator takes them."""
    if not q.dim() == k.dim() == v.dim() == 4:
        return False
    batch, heads, queries, size = q.shape
    rows, groups, keys, key_size = k.shape
    value_size, alignment = v.shape[3], limits.SDPA_FLOAT32_ALIGNMENT
    return (
        min(batch, groups, queries, keys) > 0
        and batch == rows
        and v.shape[:3] == k.shape[:3]
        and 0 < heads <= limits.ATTENTION_HEADS
        and heads % groups == 0
        and 0 < value_size <= size == key_size <= limits.SDPA_HEAD_SIZE
        and (q.element_size() == 2 or size % alignment == value_size % alignment == 0)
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
