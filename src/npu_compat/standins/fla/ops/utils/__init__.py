"""Helpers of flash-linear-attention's operators."""

from npu_compat.standins.absent import absent_names

from .index import prepare_cu_seqlens_from_mask, prepare_lens, prepare_lens_from_mask, prepare_sequence_ids

__all__ = ["prepare_cu_seqlens_from_mask", "prepare_lens", "prepare_lens_from_mask", "prepare_sequence_ids"]
__getattr__ = absent_names(__name__)
