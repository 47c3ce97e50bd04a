"""The mask functions of `npu_fused` and `flash_attention_2`. A model calls one for each kind of layer, in each pass."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from npu_compat.attention import host_copies
from npu_compat.integrations.transformers.attention import mask_rules, model_call
from npu_compat.integrations.transformers.attention.lazy_mask import LazyMask
from npu_compat.integrations.transformers.attention.mask_request import MaskRequest, dense_mask


def fused_mask(**arguments: Any) -> torch.Tensor | None:
    return dense_mask(arguments) if model_call.TRACED else _lazy_mask(arguments)


@torch.compiler.disable
def _lazy_mask(arguments: dict[str, Any]) -> torch.Tensor | None:
    request = MaskRequest(arguments)
    hides_nothing = request.padding is None and request.rules() == {mask_rules.everything}
    may_be_packed = request.call is not None and request.call.may_be_packed
    if hides_nothing and not may_be_packed and arguments.get("allow_is_bidirectional_skip"):
        return None
    return LazyMask.of(request)


def flash_mask(**arguments: Any) -> torch.Tensor | None:
    padding, key_offset = arguments.get("attention_mask"), int(arguments.get("kv_offset", 0))
    if padding is not None and key_offset and padding.shape[-1] == arguments["kv_length"]:
        # With a static cache, generate hands the model our last answer, which is cut to the window already.
        arguments["attention_mask"] = torch.nn.functional.pad(padding, (key_offset, 0))
    return dense_mask(arguments) if model_call.TRACED else _padding_mask(arguments)


@torch.compiler.disable
def _padding_mask(arguments: dict[str, Any]) -> torch.Tensor | None:
    """Code written for flash-attn expects None or a 2-D padding mask. A pattern that needs more gets a lazy mask."""
    request = MaskRequest(arguments)
    padding, key_offset = request.padding, request.key_offset
    rules, (batch, queries, keys) = request.rules(), request.shape
    if not rules <= mask_rules.FLASH_RULES:
        return LazyMask.of(request)
    # flash-attn's callers find the samples of one packed row from position_ids, but not those of several rows.
    may_pack_rows = batch > 1 and mask_rules.same_sample in rules
    ignores_places = rules == {mask_rules.everything}
    if padding is None and not may_pack_rows and (ignores_places or (queries == keys and not key_offset)):
        return None
    request.read()
    ends_with_queries = ignores_places or (request.own_keys() == np.arange(keys - queries, keys)).all()
    if not ends_with_queries or (may_pack_rows and request.is_packed()):
        return LazyMask.of(request)
    key_mask = request.key_mask()[:, key_offset:]
    if padding is None or key_mask.all():
        return None
    kept = padding[:, key_offset : key_offset + keys]
    with torch.inference_mode(False):  # An inference tensor would hide a layer's edits.
        return host_copies.with_known_values(kept, key_mask[:, : kept.shape[1]])
