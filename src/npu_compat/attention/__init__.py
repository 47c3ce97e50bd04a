"""One attention engine on Ascend's fused operators: packed batches, windows and bidirectional spans."""

from npu_compat.attention.api import fused_attention

__all__ = ["fused_attention"]
