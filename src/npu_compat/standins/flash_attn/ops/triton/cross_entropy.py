"""Cross-entropy for each row."""

from npu_compat.kernels.loss import cross_entropy_loss as cross_entropy_loss
from npu_compat.standins.absent import absent_names

__getattr__ = absent_names(__name__)
