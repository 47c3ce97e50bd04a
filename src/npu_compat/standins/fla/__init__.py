"""npu_compat's stand-in for flash-linear-attention's gated delta rule, with its convolution and norms."""

from npu_compat.standins.table import STAND_INS

__version__ = STAND_INS["fla"].version
