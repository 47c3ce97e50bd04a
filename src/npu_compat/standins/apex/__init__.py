"""npu_compat's stand-in for NVIDIA's apex. Like its recent releases, it has no `amp` or `parallel`."""

from npu_compat.standins.absent import absent_names

from . import multi_tensor_apply, normalization, optimizers

__all__ = ["multi_tensor_apply", "normalization", "optimizers"]
__getattr__ = absent_names(__name__)
