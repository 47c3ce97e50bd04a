"""``scaled_dot_product_attention`` on DTensors.

torch's sharding rules and its ring attention for context parallelism exist only for the CUDA operators. Unless
torch_npu brings its own, the call becomes one of those, as it does on CUDA. `aten_operators` serves them.
"""

from __future__ import annotations

import math
import sys

import torch
from torch import Tensor

from npu_compat.torch_internals.cards import on_card

# torch_npu 2.13 has this module, which swaps torch's ring attention for one over torch_npu's own operator.
_TORCH_NPU_RING = "torch_npu.distributed.tensor.experimental._context_parallel"


def takes(q: Tensor, k: Tensor, v: Tensor) -> bool:
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    is_sharded = all(isinstance(tensor, sharded) and tensor.dim() == 4 for tensor in (q, k, v))
    return is_sharded and on_card(q) and _TORCH_NPU_RING not in sys.modules


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, scale: float | None
) -> Tensor:
    # The flash operator aligns a causal mask at the last key, and sdpa at the first.
    if mask is None and q.shape[3] == v.shape[3] and (not is_causal or q.shape[2] == k.shape[2]):
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout, is_causal, scale=scale)[0]
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
        mask = mask.expand(*q.shape[:3], k.shape[2])
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    return efficient(q, k, v, mask, True, dropout, is_causal, scale=scale)[0]
