"""Patches for attention in transformers."""

from npu_compat.core.table import Patch

_PACKAGE = "integrations.transformers_attention"

PATCHES: tuple[Patch, ...] = (
    Patch(
        "transformers-finds-flash",
        "transformers.utils.import_utils",
        f"{_PACKAGE}.availability:answer",
        "`is_flash_attn_2_available()` and its version checks find the flash_attn stand-in.",
    ),
    Patch(
        "transformers-flash-helpers",
        "transformers.modeling_flash_attention_utils",
        f"{_PACKAGE}.flash_helpers:route",
        "transformers' flash-attention helpers run on the fused engine, with windows, softcap and sinks.",
    ),
    Patch(
        "transformers-attention",
        "transformers.modeling_utils",
        f"{_PACKAGE}.registry:register",
        '`attn_implementation="npu_fused"` exists, and `"flash_attention_2"` keeps image spans.',
    ),
    Patch(
        "transformers-paligemma",
        "transformers.models.paligemma.modeling_paligemma",
        f"{_PACKAGE}.paligemma:keep_prefix",
        "PaliGemma in transformers 4 keeps its bidirectional prefix under fused attention, with no dense mask.",
    ),
)
