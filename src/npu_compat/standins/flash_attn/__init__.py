"""npu_compat's stand-in for flash-attn, on the NPU's fused operators."""

# ruff: noqa: F401  The imports are the names on offer. The real module has no `__all__` either.
from npu_compat.standins.table import STAND_INS

from .flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = STAND_INS["flash_attn"].version
