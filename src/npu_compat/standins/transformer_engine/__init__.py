"""npu_compat's stand-in for NVIDIA's Transformer Engine, in bfloat16, float16 and float32."""

from npu_compat.standins.table import STAND_INS

from . import common, pytorch

__all__ = ["common", "pytorch"]
__version__ = STAND_INS["transformer_engine"].version
