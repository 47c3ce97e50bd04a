"""npu_compat's stand-in for causal-conv1d."""

from npu_compat.standins.table import STAND_INS

from .causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]
__version__ = STAND_INS["causal_conv1d"].version
