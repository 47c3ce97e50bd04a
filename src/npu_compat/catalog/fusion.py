"""Patches that run a model's norms, rotary embedding, gated MLPs and loss on fused kernels."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "fused-norm",
        "torch",
        "fusion:fuse_norms",
        "`F.rms_norm`, and each module that computes an RMS norm, run on `npu_rms_norm`.",
        deferred=True,
    ),
    Patch(
        "fused-rotary",
        "torch",
        "fusion:fuse",
        "Each function that applies rotary embedding runs on `npu_rotary_mul`.",
        arguments=("rotary",),
        deferred=True,
    ),
    Patch(
        "fused-mlp",
        "torch",
        "fusion:fuse",
        "The activation and product of each gated MLP run on `npu_swiglu` or `npu_geglu`.",
        arguments=("gated MLP",),
        deferred=True,
    ),
    Patch(
        "diffusers-norm",
        "diffusers.models.normalization",
        "integrations.diffusers_layers:run_as_on_cuda",
        "diffusers' `RMSNorm` gives the dtype that it gives on CUDA, and takes CPU tensors.",
        arguments=("diffusers.models.normalization",),
    ),
    Patch(
        "diffusers-geglu",
        "diffusers.models.activations",
        "integrations.diffusers_layers:run_as_on_cuda",
        "diffusers' `GEGLU` computes the exact GELU, as on CUDA, and takes CPU tensors.",
        arguments=("diffusers.models.activations",),
    ),
    Patch(
        "chunked-loss",
        "transformers.loss.loss_utils",
        "integrations.transformers.loss:chunk",
        "transformers' causal loss is computed in chunks, with no float32 copy of all the logits.",
        since="4.46",
    ),
    Patch(
        "transformers-sdpa",
        "transformers.integrations.sdpa_attention",
        "integrations.transformers.sdpa:call_as_on_cuda",
        "transformers calls sdpa as on CUDA: a float mask keeps its values, and grouped keys are not repeated.",
        since="4.57",
    ),
    Patch(
        "transformers-causal-mask",
        "transformers.masking_utils",
        "integrations.transformers.sdpa:skip_causal_masks",
        "transformers 4 builds no mask for sdpa if a batch is neither padded nor packed.",
        since="4.57",
    ),
    Patch(
        "liger",
        "liger_kernel",
        "integrations.liger:serve",
        "Where Liger cannot run, the fusions serve `use_liger_kernel` and `apply_liger_kernel_to_*`, without logits.",
    ),
)
