"""npu_compat's stand-in for the kernels of mamba-ssm."""

from npu_compat.standins.table import STAND_INS

from .ops.selective_scan_interface import mamba_inner_fn, selective_scan_fn

__all__ = ["mamba_inner_fn", "selective_scan_fn"]
__version__ = STAND_INS["mamba_ssm"].version
