"""Keeps lazy masks out of what gradient checkpointing saves.

Offloading would bring one back as a plain tensor, and the layer would then be recomputed by another route.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.integrations.transformers.attention import FLASH, FUSED
from npu_compat.integrations.transformers.attention.lazy_mask import LazyMask

_KEYWORD = "gradient_checkpointing_func"


def install(edits: Edits, model_class: type) -> None:
    edits.wrap(model_class, "_set_gradient_checkpointing", _wrapping_the_function)


def _wrapping_the_function(original: Callable[..., None]) -> Callable[..., None]:
    def set_checkpointing(self: Any, *args: Any, **kwargs: Any) -> None:
        given = kwargs.get(_KEYWORD)
        if isinstance(given, functools.partial) and self.config._attn_implementation in (FUSED, FLASH):
            # The wrapper is a partial too, since trainers look for use_reentrant in its keywords.
            kwargs[_KEYWORD] = functools.partial(_around_masks, given.func, *given.args, **given.keywords)
        original(self, *args, **kwargs)

    return set_checkpointing


def _around_masks(checkpoint: Callable[..., Any], layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    masks = {place: argument for place, argument in enumerate(args) if isinstance(argument, LazyMask)}
    if not masks:
        return checkpoint(layer, *args, **kwargs)

    def with_masks(*saved: Any, **keywords: Any) -> Any:
        return layer(*(masks.get(place, argument) for place, argument in enumerate(saved)), **keywords)

    return checkpoint(
        with_masks, *(None if place in masks else argument for place, argument in enumerate(args)), **kwargs
    )
