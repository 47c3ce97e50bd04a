"""Patches for mixture-of-experts layers."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "grouped-mm",
        "torch",
        "patches.operators.grouped_mm:apply",
        "`torch._grouped_mm` is one launch, forward and backward, and does not wait for its offsets.",
        deferred=True,
    ),
    Patch(
        "expert-loops",
        "torch",
        "fusion.experts.loops:apply",
        "A Python loop over a list of SwiGLU experts, as in transformers 4, runs on the grouped operators.",
    ),
    Patch(
        "transformers-experts",
        "transformers.integrations.moe",
        "integrations.transformers.experts:register",
        "The experts of transformers 5 run on the permute, grouped matmul and unpermute operators.",
        since="5.0",
    ),
    Patch(
        "qwen3-vl-experts",
        "transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe",
        "integrations.transformers.experts:qwen3_vl",
        "The experts of Qwen3-VL in transformers 4 run on the grouped operators.",
        since="4.57",
    ),
    Patch(
        "gpt-oss-experts",
        "transformers.models.gpt_oss.modeling_gpt_oss",
        "integrations.transformers.experts:gpt_oss",
        "The experts of gpt-oss in transformers 4 run on the grouped operators.",
        since="4.55",
    ),
    Patch(
        "deepseek-v2-experts",
        "transformers.models.deepseek_v2.modeling_deepseek_v2",
        "integrations.transformers.experts:deepseek_v2",
        "The experts of DeepSeek-V2 in transformers 4 run on the grouped operators.",
        since="4.54",
    ),
)
