"""RMS norm."""

import torch
from torch import Tensor

from npu_compat.kernels import can_fuse
from npu_compat.kernels.precision import upcast


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if can_fuse("npu_rms_norm", x):
        gamma = weight if weight.dtype == x.dtype else weight.float()
        return torch.ops.npu.npu_rms_norm(x.reshape(-1, x.shape[-1]), gamma, eps)[0].view(x.shape)
    wide = upcast(x)
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)
