"""npu_compat's stand-in for grouped_gemm, on the NPU's grouped matmul."""

from npu_compat.standins.table import STAND_INS

from . import ops

__all__ = ["ops"]
__version__ = STAND_INS["grouped_gemm"].version
