"""The fused router is not supplied. Megatron imports these names in any case, and has a router of its own."""

from npu_compat.standins.absent import refused_class

_FLAG = "--moe-router-fusion"
fused_compute_score_for_moe_aux_loss = refused_class("router.fused_compute_score_for_moe_aux_loss", _FLAG)
fused_moe_aux_loss = refused_class("router.fused_moe_aux_loss", _FLAG)
fused_topk_with_score_function = refused_class("router.fused_topk_with_score_function", _FLAG)
