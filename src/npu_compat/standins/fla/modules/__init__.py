"""The modules that surround a linear attention."""

from .convolution import ShortConvolution
from .fused_norm_gate import FusedLayerNormGated, FusedRMSNormGated, FusedRMSNormSwishGate
from .l2norm import L2Norm

__all__ = ["FusedLayerNormGated", "FusedRMSNormGated", "FusedRMSNormSwishGate", "L2Norm", "ShortConvolution"]
