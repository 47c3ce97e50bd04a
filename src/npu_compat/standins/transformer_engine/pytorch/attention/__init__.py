"""Transformer Engine's attention and rotary embedding."""

from npu_compat.standins.absent import absent_names

from .dot_product_attention import DotProductAttention
from .rope import RotaryPositionEmbedding, apply_rotary_pos_emb

__all__ = ["DotProductAttention", "RotaryPositionEmbedding", "apply_rotary_pos_emb"]
__getattr__ = absent_names(__name__)
