"""apex's fused norms."""

from npu_compat.standins.absent import withhold_from

from .fused_layer_norm import KEEP_THEIR_OWN, FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm

__all__ = ["FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"]
withhold_from(KEEP_THEIR_OWN, __name__)
