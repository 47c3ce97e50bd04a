"""Gated activations."""

import torch
from torch import Tensor

from npu_compat.kernels import DTYPES, can_fuse
from npu_compat.kernels.precision import upcast


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    """silu(x) * y."""
    gate, up = torch.broadcast_tensors(x, y)
    if can_fuse("npu_swiglu", gate, 1 <= gate.dim() <= 8 and up.dtype in DTYPES):
        return torch.ops.npu.npu_swiglu(torch.cat([gate, up], -1).contiguous(), -1)
    return (torch.nn.functional.silu(upcast(gate)) * up).to(torch.result_type(gate, up))
