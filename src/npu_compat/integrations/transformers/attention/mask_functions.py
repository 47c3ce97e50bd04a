"""The mask functions of `npu_fused` and `flash_attention_2`. A model calls one for each kind of layer, in each pass."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from npu_compat.integrations.transformers.attention import mask_rules, snapshots
from npu_compat.integrations.transformers.attention.lazy_mask import LazyMask
from npu_compat.integrations.transformers.attention.pattern import Pattern


@torch.compiler.disable
def fused_mask(**arguments: Any) -> torch.Tensor | None:
    snapshots.new_pass()
    pattern = Pattern(arguments)
    hides_nothing = pattern.padding is None and pattern.rules() == {mask_rules.everything}
    return None if hides_nothing and arguments.get("allow_is_bidirectional_skip") else LazyMask.of(pattern)


@torch.compiler.disable
def flash_mask(**arguments: Any) -> torch.Tensor | None:
    """None or the 2-D padding mask, which code written for flash-attn expects, unless that would lose something."""
    snapshots.new_pass()
    padding, key_offset = arguments.get("attention_mask"), int(arguments.get("kv_offset", 0))
    if padding is not None and key_offset and padding.shape[-1] == arguments["kv_length"]:
        # With a static cache, generate hands the model our last answer, which is cut to the window already.
        arguments["attention_mask"] = torch.nn.functional.pad(padding, (key_offset, 0))
    pattern = Pattern(arguments)
    rules, (batch, queries, keys) = pattern.rules(), pattern.shape
    if not rules <= mask_rules.FLASH_RULES:
        return LazyMask.of(pattern)
    # flash-attn's callers find the samples of one packed row from position_ids, but not those of several rows.
    may_pack_rows = batch > 1 and mask_rules.same_sample in rules
    ignores_places = rules == {mask_rules.everything}
    if padding is None and not may_pack_rows and (ignores_places or (queries == keys and not key_offset)):
        return None
    pattern.read()
    ends_with_queries = ignores_places or (pattern.own_keys() == np.arange(keys - queries, keys)).all()
    if not ends_with_queries or (may_pack_rows and pattern.is_packed()):
        return LazyMask.of(pattern)
    live = pattern.live()[:, key_offset:]
    if pattern.padding is None or live.all():
        return None
    kept = pattern.padding[:, key_offset : key_offset + keys]
    snapshots.Snapshot(kept, live[:, : kept.shape[1]], is_ours=True)
    return kept
