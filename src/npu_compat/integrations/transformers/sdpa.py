"""What transformers does around sdpa that costs launches on an NPU, or changes the result."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_compat.core import signatures
from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.core.table import Skip
from npu_compat.torch_internals import modes
from npu_compat.torch_internals.cards import on_card


def call_as_on_cuda(edits: Edits) -> None:
    """On an NPU, transformers makes a float mask boolean, which loses a bias. Version 4 also repeats grouped keys."""
    # https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/sdpa_attention.py#L162
    edits.set(sys.modules["transformers.integrations.sdpa_attention"], "_is_torch_npu_available", False)


def keep_keys_grouped(edits: Edits, functions: dict[str, Any]) -> None:
    """Saves about 20 launches a layer in training. `functions` is transformers' registry of attention functions."""
    # Compat: transformers < 4.54. It copies the keys and values of each group once for each of its heads.
    original = functions["sdpa"]

    @signatures.wraps(original)
    def forward(
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        is_causal: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        # The releases differ on other masks, and on layers that are not causal.
        is_plain = getattr(module, "is_causal", False) and (attention_mask is None or attention_mask.ndim == 4)
        is_grouped = getattr(module, "num_key_value_groups", 1) > 1
        if not (is_plain and is_grouped and type(query) is Tensor and on_card(query)) or torch.jit.is_tracing():
            return original(module, query, key, value, attention_mask, dropout, scaling, is_causal, **kwargs)
        if attention_mask is not None and attention_mask.shape[-1] > key.shape[-2]:
            attention_mask = attention_mask[..., : key.shape[-2]]
        if is_causal is None:
            is_causal = attention_mask is None and query.shape[2] > 1
        out = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attention_mask, dropout, bool(is_causal), scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2).contiguous(), None

    edits.set_item(functions, "sdpa", forward)


def skip_causal_masks(edits: Edits) -> None:
    # Compat: transformers < 5. It builds a mask for every unpadded batch.
    # https://github.com/huggingface/transformers/blob/v4.57.6/src/transformers/masking_utils.py#L822
    if not predates("transformers", (5, 0)):
        raise Skip("transformers 5 does this itself")
    edits.wrap(sys.modules["transformers.masking_utils"], "_preprocess_mask_arguments", _noticing_single_samples)


def _noticing_single_samples(original: Callable[..., Any]) -> Callable[..., Any]:
    """Version 4 takes any unpadded batch for a packed one. One wait for each pass saves a mask over all tokens."""

    def preprocess(config: Any, *args: Any, **kwargs: Any) -> Any:
        is_final, mask, samples, *sizes = original(config, *args, **kwargs)
        if config._attn_implementation == "sdpa" and _can_read(samples) and not samples[:, -1].any():
            samples = None
        return is_final, mask, samples, *sizes

    return preprocess


def _can_read(samples: Any) -> bool:
    return on_card(samples) and samples.numel() > 0 and modes.can_read_values(samples)
