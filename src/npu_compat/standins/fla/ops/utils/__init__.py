"""Helpers of flash-linear-attention's operators."""

from .index import prepare_cu_seqlens_from_mask, prepare_lens, prepare_lens_from_mask, prepare_sequence_ids

__all__ = ["prepare_cu_seqlens_from_mask", "prepare_lens", "prepare_lens_from_mask", "prepare_sequence_ids"]
