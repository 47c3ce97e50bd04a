"""Patches for attention in transformers."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "transformers-finds-flash",
        "transformers.utils.import_utils",
        "integrations.transformers.attention.availability:answer",
        "`is_flash_attn_2_available()` and its version checks find the flash_attn stand-in.",
    ),
    Patch(
        "transformers-flash-helpers",
        "transformers.modeling_flash_attention_utils",
        "integrations.transformers.attention.flash_helpers:route",
        "transformers' flash-attention helpers run on the fused engine, with windows, softcap and sinks.",
        since="4.43",
    ),
    Patch(
        "transformers-attention",
        "transformers.modeling_utils",
        "integrations.transformers.attention.registry:register",
        '`attn_implementation="npu_fused"` exists, and `"flash_attention_2"` keeps image spans.',
    ),
    Patch(
        "transformers-generation",
        "transformers.generation.utils",
        "integrations.transformers.attention.generation:drop_boundaries",
        "In transformers 4.54 and 4.55, an unpadded batch generates rightly under flash attention.",
    ),
    Patch(
        "transformers-paligemma",
        "transformers.models.paligemma.modeling_paligemma",
        "integrations.transformers.attention.paligemma:keep_prefix",
        "PaliGemma in transformers 4 keeps its bidirectional prefix under fused attention, with no dense mask.",
        since="4.41",
    ),
)
