"""The modules that surround a linear attention."""

from npu_compat.standins.absent import absent_names

from .convolution import ShortConvolution
from .fused_norm_gate import FusedLayerNormGated, FusedRMSNormGated, FusedRMSNormSwishGate
from .l2norm import L2Norm

__all__ = ["FusedLayerNormGated", "FusedRMSNormGated", "FusedRMSNormSwishGate", "L2Norm", "ShortConvolution"]
__getattr__ = absent_names(__name__)
