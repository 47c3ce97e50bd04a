"""Transformer Engine's modules and functions for PyTorch."""

# ruff: noqa: F401  The imports are the names on offer. The real module has no `__all__` either.
from . import distributed, ops, optimizers
from .attention import DotProductAttention, RotaryPositionEmbedding
from .cpu_offload import get_cpu_offload_context
from .cross_entropy import parallel_cross_entropy
from .distributed import CudaRNGStatesTracker, checkpoint
from .fp8 import autocast, fp8_autocast, fp8_model_init, is_fp8_available, quantized_model_init
from .module import GroupedLinear, LayerNorm, LayerNormLinear, LayerNormMLP, Linear, RMSNorm, initialize_ub
from .permutation import (
    moe_permute,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
