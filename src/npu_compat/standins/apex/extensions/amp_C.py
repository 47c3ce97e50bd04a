"""apex's operations on lists of tensors."""

from npu_compat.standins.multi_tensor import multi_tensor_l2norm, multi_tensor_scale
from npu_compat.standins.optimizers import multi_tensor_adam

__all__ = ["multi_tensor_adam", "multi_tensor_l2norm", "multi_tensor_scale"]
