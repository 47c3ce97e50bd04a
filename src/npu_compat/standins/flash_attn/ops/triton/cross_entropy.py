"""Cross-entropy for each row."""

from npu_compat.kernels.loss import cross_entropy_loss as cross_entropy_loss
