"""apex's fused optimizers."""

from npu_compat.standins.absent import absent_names

from .fused_adam import FusedAdam
from .fused_sgd import FusedSGD

__all__ = ["FusedAdam", "FusedSGD"]
__getattr__ = absent_names(__name__)
