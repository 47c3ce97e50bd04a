"""One attention engine on Ascend's fused operators: packed batches, windows and bidirectional spans.

A mask becomes `key_ranges`, in which `recognition` finds a `pattern`. `prepared` keeps that for all layers. `engine`
chooses the route: a `plan` of launches for the fused `operators`, or the exact `chunked` path.
"""

from npu_compat.attention.api import fused_attention

__all__ = ["fused_attention"]
