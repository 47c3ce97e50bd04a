"""One attention engine on Ascend's fused operators: packed batches, windows and bidirectional spans.

A mask becomes `key_ranges`, in which `recognition` finds a `pattern`. `prepared` keeps that for all layers. `engine`
chooses the route: a `plan` of launches for the `training_operator`, or the exact `chunked` path.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npu_compat.attention.api import fused_attention

__all__ = ["fused_attention"]


def __getattr__(name: str) -> Any:
    """Loads the engine at its first use, since patches import `tracing` from here in every process."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from npu_compat.attention.api import fused_attention

    return fused_attention
