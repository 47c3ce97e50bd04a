"""Transformer Engine's fused optimizers, and its operations on lists of tensors."""

from npu_compat.standins.multi_tensor import (
    MultiTensorApply,
    multi_tensor_applier,
    multi_tensor_l2norm,
    multi_tensor_scale,
)
from npu_compat.standins.optimizers import FusedSGD, multi_tensor_adam

from .fused_adam import FusedAdam

__all__ = [
    "FusedAdam",
    "FusedSGD",
    "MultiTensorApply",
    "multi_tensor_adam",
    "multi_tensor_applier",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "multi_tensor_scale_tensor",
]
multi_tensor_scale_tensor = multi_tensor_scale
