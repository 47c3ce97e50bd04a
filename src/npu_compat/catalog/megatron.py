"""Patches that go with the stand-ins for transformer_engine and apex."""

from npu_compat.core.table import Patch

# The `megatron` package has no version, and forks such as GPT-NeoX's lack these modules. That is no loss to warn of.
_ANY = "0.1"

PATCHES: tuple[Patch, ...] = (
    Patch(
        "megatron-norms",
        "megatron.core.fusions.fused_layer_norm",
        "integrations.megatron.norms:apply",
        "Megatron's local layers keep torch's RMS norm, which apex's layer norm would otherwise displace.",
        since=_ANY,
    ),
    Patch(
        "megatron-swiglu",
        "megatron.core.fusions.fused_bias_swiglu",
        "integrations.megatron.activations:fuse_swiglu",
        "Megatron's SwiGLU and its gradient are one operator each.",
        since=_ANY,
    ),
    Patch(
        "megatron-gelu",
        "megatron.core.fusions.fused_bias_gelu",
        "integrations.megatron.activations:fuse_gelu",
        "Megatron's GELU and its gradient are one operator each, after the bias.",
        since=_ANY,
    ),
    Patch(
        "megatron-checkpoints",
        "megatron.core.dist_checkpointing.serialization",
        "integrations.megatron.checkpoints:apply",
        "Megatron loads a distributed checkpoint that lacks the extra state of transformer_engine's norms.",
        since=_ANY,
    ),
    Patch(
        "megatron-nvcc",
        "megatron.legacy.fused_kernels",
        "integrations.megatron.kernel_build:apply",
        "Megatron-LM's training scripts up to 0.16 start without looking for nvcc.",
        since=_ANY,
    ),
    Patch(
        "transformers-apex",
        "transformers.utils.import_utils",
        "integrations.transformers.apex:apply",
        "transformers' `is_apex_available()` stays false for the stand-in, which has no `apex.amp`.",
    ),
)
