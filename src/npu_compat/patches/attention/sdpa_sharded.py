"""``scaled_dot_product_attention`` on DTensors.

torch's sharding rules and its ring attention for context parallelism exist only for the CUDA operators. Unless
torch_npu brings its own, the call becomes one of those, as it does on CUDA. operators.py serves them on each card.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor

from npu_compat.core.edits import Edits
from npu_compat.patches.attention import sdpa

# torch_npu 2.13 has this module, which swaps torch's ring attention for one over torch_npu's own operator.
_TORCH_NPU_RING = "torch_npu.distributed.tensor.experimental._context_parallel"
_TORCH_RING = "torch.distributed.tensor.experimental._context_parallel._attention"


def takes(q: Tensor, k: Tensor, v: Tensor) -> bool:
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    is_sharded = all(isinstance(tensor, sharded) and tensor.dim() == 4 for tensor in (q, k, v))
    return is_sharded and q.device.type == "npu" and _TORCH_NPU_RING not in sys.modules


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


def serve_inference_mode(edits: Edits) -> None:
    """There DTensor gets the call before any kernel, and would expand it into matrix products with a local mask."""
    from torch.distributed.tensor import DTensor

    def handler(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (sdpa.attend if args[0].device.type == "npu" else operator.decompose)(*args, **kwargs)

    edits.set_item(DTensor._op_dispatcher._custom_op_handlers, sdpa.OPERATOR, handler)
    # torch 2.10's context_parallel goes back to the table that it saw at import, which torch_npu has since replaced.
    if (earlier := getattr(sys.modules.get(_TORCH_RING), "exitsing_custom_ops", None)) is not None:
        edits.set_item(earlier, sdpa.OPERATOR, handler)
