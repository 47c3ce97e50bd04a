"""Calls an operation of amp_C on lists of tensors."""

from npu_compat.standins.multi_tensor import MultiTensorApply, multi_tensor_applier

__all__ = ["MultiTensorApply", "multi_tensor_applier"]
