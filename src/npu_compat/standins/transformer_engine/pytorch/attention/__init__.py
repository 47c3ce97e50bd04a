"""Transformer Engine's attention and rotary embedding."""

from .dot_product_attention import DotProductAttention
from .rope import RotaryPositionEmbedding, apply_rotary_pos_emb

__all__ = ["DotProductAttention", "RotaryPositionEmbedding", "apply_rotary_pos_emb"]
