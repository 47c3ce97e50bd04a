"""Patches for checkpoint loading."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "transformers-fp8",
        "transformers.modeling_utils",
        "integrations.transformers_fp8:dequantise_on_load",
        "from_pretrained dequantises an FP8 checkpoint to bf16 on the host, and says how much memory that takes.",
    ),
    Patch(
        "transformers-int8-experts",
        "transformers.integrations.compressed_tensors",
        "integrations.transformers_int8_experts:dequantise_experts",
        "transformers 5 dequantises the experts of a w8a8 checkpoint, instead of leaving them randomly initialised.",
    ),
)
