"""npu_compat's stand-in for NVIDIA's apex. Like its recent releases, it has no `amp` or `parallel`."""

from . import multi_tensor_apply, normalization, optimizers

__all__ = ["multi_tensor_apply", "normalization", "optimizers"]
