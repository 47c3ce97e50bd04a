"""What a model was called with, for the layers that it does not tell.

Many models keep `position_ids` and `cu_seq_lens_*` from their attention, which then mixes packed samples. The call
is also one forward pass, within which a mask or a boundary is read from the card once.
"""

from __future__ import annotations

import functools
import inspect
import re
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_compat.attention import host_copies, tracing
from npu_compat.attention.key_ranges import Shape
from npu_compat.attention.pattern import FULL
from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.integrations.transformers.attention import FLASH, FUSED
from npu_compat.integrations.transformers.attention.packing import Packing, samples
from npu_compat.torch_internals import torch_private

# An attribute of a model that was asked for fused attention, and runs its own instead.
RUNS_ITS_OWN = "_npu_compat_runs_its_own_attention"
_KEYWORDS = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "attention_mask")
_CROSS_ATTENTION = ("encoder_hidden_states", "cross_attention_states")
# Words in `config.layer_types` for layers that summarise earlier tokens, and so cannot be masked.
_SUMMARISING_LAYERS = re.compile("linear|compress|conv|mamba|hybrid|recurrent")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: ModelCall | None = None  # Dynamo in torch 2.7 would read a default on the class instead.


_thread = _Thread()
# The model calls that dynamo is tracing. The list is empty again when the graph ends, so no thread ever sees an entry.
TRACED: list[ModelCall] = []
# By the id of a layer, the shape of its last call, if only the model's call told it of the samples.
_told: dict[int, Shape] = {}
# By model, what other than attention reaches along a row.
_other_mixers: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()


class ModelCall:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], outer: ModelCall | None) -> None:
        self.model, self.outer = model, outer
        self.arguments = {name: kwargs[name] for name in _KEYWORDS if kwargs.get(name) is not None}
        if outer is not None and outer.model.config is model.config and not outer.has_cross_attention:
            self.arguments = {**outer.arguments, **self.arguments}
        inputs = [kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args[:1]]
        sizes = [each.shape for each in inputs if isinstance(each, Tensor) and each.ndim > 1]
        self.size = sizes[0][:2] if sizes else None
        self.has_cross_attention: bool = getattr(model.config, "is_encoder_decoder", False) or any(
            kwargs.get(name) is not None for name in _CROSS_ATTENTION
        )
        self.reached_attention = False  # Whether any attention knew of the samples.
        self.told_an_encoder = False
        self.is_innermost = True
        if outer is not None:
            outer.is_innermost = False

    @functools.cached_property
    def packing(self) -> Packing:
        """Empty unless the batch is packed. A 4-D mask from the caller is the whole pattern, so it says no too."""
        mask = self.arguments.get("attention_mask")
        if self.size is None or not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)):
            return Packing()
        shape = Shape(self.size[0], self.size[1], self.size[1])
        if shape.queries == 1 or not (packing := Packing.of(shape, self.arguments)).is_given:
            return Packing()
        padding, *copies = host_copies.read([mask, *packing], self)
        if (padding and not padding.values.all()) or copies[0] != copies[1]:
            return Packing()
        if copies[0]:
            return packing if len(copies[0].values) > shape.batch + 1 else Packing()
        return packing if samples(shape, FULL, *copies) else Packing()

    def withheld(self, shape: Shape) -> Packing:
        return self.packing if self.is_over_the_input(shape) else Packing()

    def is_over_the_input(self, shape: Shape) -> bool:
        """Whether attention of this shape can only be over the model's input."""
        return (
            self.size == (shape.batch, shape.queries) and shape.queries == shape.keys and not self.has_cross_attention
        )

    def note_packed_attention(self) -> None:
        self.reached_attention = True
        if self.outer is not None:
            self.outer.note_packed_attention()


# Dynamo in torch 2.7 takes a thread's variable for a constant, so it must see no access to one.
@tracing.never_traced
def current() -> ModelCall | None:
    return _thread.call


@tracing.never_traced
def _make_current(call: ModelCall | None) -> ModelCall | None:
    outer, _thread.call = _thread.call, call
    return outer


def within(call: ModelCall | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = _make_current(call)
    try:
        return function(*args, **kwargs)
    finally:
        _make_current(outer)


def withheld(call: ModelCall | None, shape: Shape, layer: object) -> Packing:
    """The samples for a layer that was told of none."""
    if call is None:
        if _told.get(id(layer)) == shape and torch_private.is_in_backward():
            raise RuntimeError(
                "this model does not tell its attention of packed samples, so a layer that is recomputed for backward "
                "would mix them. Checkpoint it with the model's own gradient_checkpointing_enable()."
            )
        return Packing()
    _told.pop(id(layer), None)
    if (packing := call.withheld(shape)).is_given:
        _told[id(layer)] = shape
    return packing


def install(edits: Edits, model_class: Any) -> None:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = super(model_class, self).__call__
        name = getattr(getattr(self, "config", None), "_attn_implementation", None)
        if name not in (FUSED, FLASH) and RUNS_ITS_OWN not in self.__dict__:
            return run(*args, **kwargs)
        if name in (FUSED, FLASH) and tracing.is_tracing_one_graph():
            TRACED.append(ModelCall(self, args, kwargs, TRACED[-1] if TRACED else None))
            try:
                return run(*args, **kwargs)
            finally:
                TRACED.pop()
        call = ModelCall(self, args, kwargs, current())
        output = within(call, run, *args, **kwargs)
        _announce_what_became_of_the_samples(call)
        if name == FLASH:
            _announce_an_unmasked_static_cache(self, kwargs.get("past_key_values"))
        return output

    edits.set(model_class, "__call__", __call__)


@tracing.never_traced
def _announce_what_became_of_the_samples(call: ModelCall) -> None:
    if call.arguments.keys() <= {"attention_mask"} or (call.size and call.size[1] == 1):
        return
    name = getattr(call.model.config, "model_type", None) or type(call.model).__name__
    if (why := _what_mixes_samples(call)) and call.packing.is_given:
        routes.fallback(
            "wrong",
            f"{name} packed samples",
            f"packed samples may affect each other in {name}, because {why}. Pad them instead.",
        )
    elif call.told_an_encoder:
        routes.fallback(
            "changed",
            f"{name} packed samples",
            f"position_ids that start again are read as packed samples, which do not see each other, although {name} "
            "does not pass them to its attention. Pass a 4-D attention_mask to let them see each other.",
        )


def _what_mixes_samples(call: ModelCall) -> str | None:
    model = call.model
    # Code from outside transformers may call flash_attn itself, with the right boundaries.
    is_known = RUNS_ITS_OWN in vars(model) or type(model).__module__.startswith("transformers.")
    if is_known and not call.reached_attention:
        return "its attention is not told of them"
    if call.is_innermost and model not in _other_mixers:
        _other_mixers[model] = None
        if _reaches_along_the_row(model):
            _other_mixers[model] = "it has recurrent, convolution or compression layers"
        elif is_known and "position_ids" not in inspect.signature(model.forward).parameters:
            _other_mixers[model] = "it takes no position_ids, and counts positions along the whole row"
    return _other_mixers.get(model)


def _reaches_along_the_row(model: Any) -> bool:
    return bool(
        getattr(model, "_is_stateful", False)
        or getattr(model.config, "trigram_input", False)  # MobileBERT embeds each token with its neighbours.
        or _SUMMARISING_LAYERS.search(str(getattr(model.config, "layer_types", "")))
        or any(isinstance(part, torch.nn.Conv1d) and part.kernel_size != (1,) for part in model.modules())
    )


@tracing.never_traced
def _announce_an_unmasked_static_cache(model: Any, cache: object) -> None:
    """Under flash-attn, a model that builds its own mask passes none, so the unused part of the cache is attended."""
    if getattr(cache, "is_compileable", False) and hasattr(model, "_update_causal_mask"):
        name = model.config.model_type
        why = f'under "{FLASH}", {name} attends to the unused part of a static cache, as on CUDA. Use "{FUSED}".'
        routes.fallback("wrong", f"{name} static cache", why)
