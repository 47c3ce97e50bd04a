"""Kimi Delta Attention: the gated delta rule with a decay for each key channel."""

from .chunk import chunk_kda
from .fused_recurrent import fused_recurrent_kda

__all__ = ["chunk_kda", "fused_recurrent_kda"]
