"""Patches that go with the stand-ins for transformer_engine and apex."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "megatron-norms",
        "megatron.core.fusions.fused_layer_norm",
        "integrations.megatron.norms:apply",
        "Megatron's local layers keep torch's RMS norm, which apex's layer norm would otherwise displace.",
    ),
    Patch(
        "megatron-swiglu",
        "megatron.core.fusions.fused_bias_swiglu",
        "integrations.megatron.activations:fuse_swiglu",
        "Megatron's SwiGLU and its gradient are one operator each.",
    ),
    Patch(
        "megatron-gelu",
        "megatron.core.fusions.fused_bias_gelu",
        "integrations.megatron.activations:fuse_gelu",
        "Megatron's GELU and its gradient are one operator each, after the bias.",
    ),
    Patch(
        "transformers-apex",
        "transformers.utils.import_utils",
        "integrations.transformers.apex:apply",
        "transformers' `is_apex_available()` stays false for the stand-in, which has no `apex.amp`.",
    ),
)
