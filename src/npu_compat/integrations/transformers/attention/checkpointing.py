"""Lets gradient checkpointing recompute a layer by the same route.

The layer runs within the same model call again. Lazy masks are kept out of what is saved, since offloading would bring
them back as plain tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core.edits import Edits
from npu_compat.integrations.transformers.attention import model_call
from npu_compat.integrations.transformers.attention.lazy_mask import LazyMask

_KEYWORD = "gradient_checkpointing_func"


def install(edits: Edits, model_class: type) -> None:
    edits.wrap_with(model_class, "_set_gradient_checkpointing", _wrapping_the_function)


def _wrapping_the_function(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    given = kwargs.get(_KEYWORD)
    if isinstance(given, functools.partial) and model_call.is_recorded(self):
        # The wrapper is a partial too, since trainers look for use_reentrant in its keywords.
        kwargs[_KEYWORD] = functools.partial(_around_masks, given.func, *given.args, **given.keywords)
    original(self, *args, **kwargs)


def _around_masks(checkpoint: Callable[..., Any], layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() and not any(isinstance(argument, LazyMask) for argument in args):
        return checkpoint(layer, *args, **kwargs)  # Dynamo refuses side effects in a checkpointed function.
    masks = {place: argument for place, argument in enumerate(args) if isinstance(argument, LazyMask)}
    call = model_call.current()

    def with_masks(*saved: Any, **keywords: Any) -> Any:
        return model_call.within(call, layer, *(masks.get(n, argument) for n, argument in enumerate(saved)), **keywords)

    return checkpoint(
        with_masks, *(None if place in masks else argument for place, argument in enumerate(args)), **kwargs
    )
