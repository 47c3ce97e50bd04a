"""npu_compat's stand-in for xformers, on the NPU's fused operators."""

from npu_compat.standins.table import STAND_INS

from . import ops as ops

__version__ = STAND_INS["xformers"].version
