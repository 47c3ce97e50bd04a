"""Enters our attention and mask functions in transformers' registries."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from npu_compat.core import signatures
from npu_compat.core.edits import Edits
from npu_compat.integrations.transformers.attention import (
    FLASH,
    FUSED,
    call_hook,
    checkpointing,
    model_call,
    old_releases,
    selection,
)
from npu_compat.integrations.transformers.attention.flash_helpers import LAYER_KEYWORD
from npu_compat.integrations.transformers.attention.forward import fused_attention_forward
from npu_compat.integrations.transformers.attention.mask_functions import flash_mask, fused_mask


def register(edits: Edits) -> None:
    modeling = sys.modules["transformers.modeling_utils"]
    if old_releases.is_in_use():
        old_releases.install(edits, modeling)
    else:
        _enter_functions(edits, modeling)
        selection.install(edits, modeling.PreTrainedModel)
    call_hook.install(edits, modeling.PreTrainedModel)
    checkpointing.install(edits, modeling.PreTrainedModel)


def _enter_functions(edits: Edits, modeling: Any) -> None:
    """One patch fills both registries: with no mask function, a model would drop its padding without a word."""
    functions = modeling.AttentionInterface._global_mapping
    masks = importlib.import_module("transformers.masking_utils").AttentionMaskInterface._global_mapping
    edits.set_item(masks, FUSED, fused_mask)
    edits.set_item(masks, FLASH, flash_mask)
    edits.set_item(functions, FUSED, fused_attention_forward)
    edits.set_item(functions, FLASH, _with_whole_masks(functions[FLASH]))


def _with_whole_masks(flash_attention_forward: Callable[..., Any]) -> Callable[..., Any]:
    """2-D masks stay on transformers' own route, since sequence-parallel libraries hook into it."""

    @signatures.wraps(flash_attention_forward)
    def forward(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if getattr(attention_mask, "ndim", 2) > 2 or model_call.TRACED:
            return fused_attention_forward(module, query, key, value, attention_mask, *args, **kwargs)
        kwargs[LAYER_KEYWORD] = module
        return flash_attention_forward(module, query, key, value, attention_mask, *args, **kwargs)

    return forward
