"""Patches for torch's own attention functions."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "sdpa",
        "torch",
        "patches.attention.sdpa:apply",
        "`scaled_dot_product_attention` gives CUDA's answer for every mask and shape, and fuses masks that only hide.",
        deferred=True,
    ),
    Patch(
        "attention-operators",
        "torch",
        "patches.attention.aten_operators:apply",
        "ATen's flash, efficient and cuDNN attention operators, `varlen_attn` and context parallelism run fused.",
        deferred=True,
    ),
    Patch(
        "sdpa-dtensor-inference",
        "torch.distributed.tensor",
        "patches.attention.sdpa:serve_sharded_inference",
        "Attention on DTensors is fused, and context parallelism is right, under `torch.inference_mode()` too.",
    ),
    Patch(
        "sdpa-jagged",
        "torch.nested._internal.ops",
        "patches.attention.jagged:apply",
        "Attention on jagged nested tensors runs fused, as a packed batch.",
    ),
    Patch(
        "jagged-tensors",
        "torch",
        "patches.attention.jagged:allow_constructors",
        "Jagged nested tensors can be built from tensors on the card.",
    ),
    Patch(
        "flex-attention",
        "torch.nn.attention.flex_attention",
        "patches.attention.flex:apply",
        "`flex_attention` fuses causal, document, window and prefix masks, and runs any other in linear memory.",
    ),
    Patch(
        "attention-flops",
        "torch.utils.flop_counter",
        "patches.attention.flops:apply",
        "`FlopCounterMode` counts fused attention by its formulas for CUDA's.",
    ),
    # Scripts call this method whenever xformers can be imported, and it raises unless torch.cuda.is_available().
    # The two modules that make this check ask nothing else about the card.
    Patch(
        "diffusers-xformers",
        "diffusers.models.attention_processor",
        "core.callers:tell_cuda",
        "diffusers' `enable_xformers_memory_efficient_attention()` accepts the card.",
        arguments=("diffusers.models.attention_processor", "diffusers.models.attention"),
    ),
)
