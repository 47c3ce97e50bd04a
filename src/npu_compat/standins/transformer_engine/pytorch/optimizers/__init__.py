"""Transformer Engine's fused optimizers, and its operations on lists of tensors."""

# ruff: noqa: F401  The imports are the names on offer. The real module has no `__all__` either.
from npu_compat.standins.multi_tensor import (
    MultiTensorApply,
    multi_tensor_applier,
    multi_tensor_l2norm,
    multi_tensor_scale,
)
from npu_compat.standins.optimizers import FusedSGD, multi_tensor_adam

from .fused_adam import FusedAdam

multi_tensor_scale_tensor = multi_tensor_scale
