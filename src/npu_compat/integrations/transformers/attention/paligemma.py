"""PaliGemma in transformers 4 builds a dense mask itself, and under flash-attn drops its bidirectional prefix."""

# Compat: transformers < 5. The whole file.
# https://github.com/huggingface/transformers/blob/v4.57.6/src/transformers/models/paligemma/modeling_paligemma.py#L171

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip
from npu_compat.integrations.transformers.attention import FLASH, FUSED, old_releases
from npu_compat.integrations.transformers.attention.mask_functions import fused_mask


def keep_prefix(edits: Edits) -> None:
    if old_releases.is_in_use():  # Only our attention function can read the mask that is made here.
        raise Skip("this transformers is older than 4.54, and keeps its own masks")
    model_class = getattr(sys.modules["transformers.models.paligemma.modeling_paligemma"], "PaliGemmaModel", None)
    if not hasattr(model_class, "_update_causal_mask"):
        raise Skip("this PaliGemma hands its prefix to the mask function")
    edits.wrap(model_class, "_update_causal_mask", _described)


def prefix_overlay(is_prefix: torch.Tensor) -> Callable[..., torch.Tensor]:
    def inner_mask(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return is_prefix[batch, key]

    return inner_mask


def _described(original: Callable[..., Any]) -> Callable[..., Any]:
    from transformers import StaticCache
    from transformers.masking_utils import causal_mask_function, or_masks

    def update_causal_mask(
        self: Any,
        attention_mask: Any,
        token_type_ids: Any = None,
        past_key_values: Any = None,
        cache_position: Any = None,
        input_tensor: Any = None,
        is_training: bool | None = None,
    ) -> Any:
        if self.config.text_config._attn_implementation not in (FLASH, FUSED):
            return original(
                self, attention_mask, token_type_ids, past_key_values, cache_position, input_tensor, is_training
            )
        if attention_mask is not None and attention_mask.dim() == 4:
            return attention_mask
        batch, length = (attention_mask if input_tensor is None else input_tensor).shape[:2]
        if isinstance(past_key_values, StaticCache):
            keys = past_key_values.get_max_cache_shape()
        elif attention_mask is not None:
            keys = attention_mask.shape[-1]
        else:
            keys = length + (0 if past_key_values is None else past_key_values.get_seq_length())

        is_prefix = torch.zeros(batch, keys, dtype=torch.bool, device=cache_position.device)
        if not (self.training if is_training is None else is_training):
            is_prefix[:, :length] = length > 1
        elif attention_mask is not None:
            if token_type_ids is None:
                raise ValueError("Token type ids must be provided during training")
            is_prefix[:, : token_type_ids.shape[1]] = token_type_ids == 0
        return fused_mask(
            batch_size=batch,
            cache_position=cache_position,
            kv_length=keys,
            mask_function=or_masks(causal_mask_function, prefix_overlay(is_prefix)),
            attention_mask=None if attention_mask is None else attention_mask.to(cache_position.device, torch.bool),
            dtype=self.dtype,
        )

    return update_causal_mask
