"""Transformer Engine's compiled module. Megatron calls it only to share out packed samples."""

from torch import Tensor
from transformer_engine.pytorch.attention.context_parallel import own_tokens

from npu_compat.attention import host_copies
from npu_compat.attention.rows import to_card


def thd_get_partitioned_indices(cu_seqlens: Tensor, total_tokens: int, world_size: int, rank: int) -> Tensor:
    """The tokens that this rank of a context-parallel group takes."""
    bounds = host_copies.integers("cu_seqlens", cu_seqlens)
    if not bounds or bounds[-1] != total_tokens:
        raise ValueError(f"cu_seqlens must end at the {total_tokens} tokens, not at {list(bounds[-1:])}")
    return to_card(own_tokens(bounds, world_size, rank), cu_seqlens.device)
