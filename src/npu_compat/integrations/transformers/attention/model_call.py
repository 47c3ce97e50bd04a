"""What a model was called with, for the layers that it does not tell.

Many models keep `position_ids` and `cu_seq_lens_*` from their layers, which then mix packed samples. The call is also
one forward pass, within which a mask or a boundary is read from the card once.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_compat.attention import host_copies, tracing
from npu_compat.attention.key_ranges import Shape
from npu_compat.attention.pattern import FULL
from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.integrations.transformers.attention import FLASH, FUSED
from npu_compat.integrations.transformers.attention.packing import Packing, samples
from npu_compat.torch_internals import recomputation, torch_private

# An attribute of a model that was asked for "npu_fused", and runs under another name.
ASKED_FOR_FUSED = "_npu_compat_asked_for_fused"
# An attribute of a config class whose recurrent layers call `boundaries`.
_ASKS_FOR_BOUNDARIES = "_npu_compat_asks_for_boundaries"
_KEYWORDS = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "attention_mask")
_CROSS_ATTENTION = ("encoder_hidden_states", "cross_attention_states")
# Compat: torch < 2.7. Its dynamo can trace neither `is` nor `type` on a config.
_CONFIGS_HAVE_NO_TRACED_IDENTITY = predates("torch", (2, 7))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: ModelCall | None = None  # Dynamo in torch 2.7 would read a default on the class instead.


_thread = _Thread()
# The model calls that dynamo is tracing. The list is empty again when the graph ends, so no thread ever sees an entry.
TRACED: list[ModelCall] = []
# By the id of a layer, the shape of its last call, if only the model's call told it of the samples.
_told: dict[int, Shape] = {}


class _Samples(NamedTuple):
    """What a call's layers were told. It outlives the call, so it must not hold the model."""

    shape: Shape
    packing: Packing
    boundaries: tuple[int, ...] | None


class ModelCall:
    """One call of a `PreTrainedModel`. `given` holds its arguments by name, and `outer` is the call around it."""

    def __init__(self, model: Any, given: dict[str, Any], outer: ModelCall | None) -> None:
        self.model, self.outer = model, outer
        self.arguments = {name: given[name] for name in _KEYWORDS if given.get(name) is not None}
        positions = self.arguments.get("position_ids")
        if isinstance(positions, Tensor) and positions.ndim == 3 and positions.shape[0] == 4:
            self.arguments["position_ids"] = positions[0]  # Multimodal rotary puts the text's positions first.
        if outer is not None and _share_a_config(outer.model, model) and not outer.has_cross_attention:
            self.arguments = {**outer.arguments, **self.arguments}
        inputs = [given.get("input_ids"), given.get("inputs_embeds"), given.get("first")]
        sizes = [each.shape for each in inputs if isinstance(each, Tensor) and each.ndim > 1]
        self.size = sizes[0][:2] if sizes else None
        self.has_cross_attention: bool = getattr(model.config, "is_encoder_decoder", False) or any(
            given.get(name) is not None for name in _CROSS_ATTENTION
        )
        self.mask_sample_ids: Tensor | None = None  # Each token's sample, if transformers' own mask parts them.
        self.reached_attention = False  # Whether any attention knew of the samples.
        self.reached_recurrence = False  # Whether any recurrent layer did.
        self.told_an_encoder = False
        self.is_innermost = True
        self._first_node = None if torch.compiler.is_compiling() else recomputation.next_node()
        if outer is not None:
            outer.is_innermost = False

    @property
    def may_be_packed(self) -> bool:
        """Whether the arguments could describe packed samples. This reads no values."""
        mask = self.arguments.get("attention_mask")
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
            return False  # A 4-D mask from the caller is the whole pattern.
        return self.size is not None and self.size[1] > 1 and len(self.arguments) > (mask is not None)

    @property
    def shape(self) -> Shape:
        assert self.size is not None
        return Shape(self.size[0], self.size[1], self.size[1])

    @functools.cached_property
    def packing(self) -> Packing:
        """Empty unless the batch is packed."""
        packing = Packing.of(self.shape, self.arguments) if self.may_be_packed else Packing()
        if not packing.is_given:
            return packing
        padding, *copies = host_copies.read([self.arguments.get("attention_mask"), *packing], self)
        if (padding and not padding.values.all()) or copies[0] != copies[1]:
            return Packing()
        if copies[0]:
            return packing if len(copies[0].values) > self.shape.batch + 1 else Packing()
        return packing if samples(self.shape, FULL, *copies) else Packing()

    @functools.cached_property
    def boundaries(self) -> tuple[int, ...] | None:
        """See the function `boundaries`."""
        # Under sdpa, positions part the samples only where transformers' own mask has said so.
        if (is_fused(self.model) or "cu_seq_lens_q" in self.arguments) and self.packing.is_given:
            ranges = samples(self.shape, FULL, *host_copies.read(self.packing, self))
            assert ranges is not None
            sample_ids = ranges.start
        else:
            (copy,) = host_copies.read([self.arguments.get("seq_idx", self.mask_sample_ids)], self)
            if copy is None:
                return None
            sample_ids = copy.values
        begins = np.ones(self.shape[:2], bool)
        begins[:, 1:] = np.diff(sample_ids.reshape(-1, self.shape.queries)) != 0
        return (*np.flatnonzero(begins).tolist(), begins.size) if begins[:, 1:].any() else None

    def withheld(self, shape: Shape) -> Packing:
        return self.packing if self.is_over_the_input(shape) else Packing()

    def is_over_the_input(self, shape: Shape) -> bool:
        """Whether attention of this shape can only be over the model's input."""
        return (
            self.size == (shape.batch, shape.queries) and shape.queries == shape.keys and not self.has_cross_attention
        )

    def keep_for_recomputation(self, output: object) -> None:
        """Lets a layer find its samples when a wrapper from outside, such as FSDP's, recomputes it."""
        if self._first_node is not None and self.is_innermost and self.size and not self.has_cross_attention:
            kept = _Samples(self.shape, vars(self).get("packing", Packing()), vars(self).get("boundaries"))
            recomputation.keep(self._first_node, output, kept)

    def note_packed_attention(self) -> None:
        self.reached_attention = True
        if self.outer is not None:
            self.outer.note_packed_attention()

    def note_packed_recurrence(self) -> None:
        self.reached_recurrence = True
        if self.outer is not None:
            self.outer.note_packed_recurrence()


def _share_a_config(outer: Any, inner: Any) -> bool:
    if _CONFIGS_HAVE_NO_TRACED_IDENTITY and tracing.is_tracing_one_graph():
        return bool(outer.config.model_type == inner.config.model_type)
    return outer.config is inner.config


def is_fused(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "_attn_implementation", None) in (FUSED, FLASH)


def is_recorded(model: Any) -> bool:
    """Whether a model's calls are recorded. All others run as if the layer were off."""
    return is_fused(model) or ASKED_FOR_FUSED in model.__dict__ or asks_for_boundaries(getattr(model, "config", None))


def asks_for_boundaries(config: object) -> bool:
    return getattr(config, _ASKS_FOR_BOUNDARIES, False)


def serve_recurrent_layers(edits: Edits, modeling: ModuleType) -> None:
    """Records the calls of the models in a ``modeling_*`` module under every attention name, for `boundaries`."""
    from transformers import PretrainedConfig

    for value in list(vars(modeling).values()):
        if isinstance(value, type) and issubclass(value, PretrainedConfig) and value is not PretrainedConfig:
            edits.set(value, _ASKS_FOR_BOUNDARIES, True)


def boundaries(layer: object, batch: int, length: int) -> tuple[int, ...] | None:
    """Where samples begin among the `batch * length` tokens that a recurrent layer was given, and then that count.

    Two rows of 8 tokens, the first with samples of 5 and 3, give (0, 5, 8, 16). The answer is None if each row is one
    sample. The card is read once in a model's call. A layer that asks promises to keep the samples apart.
    """
    if length == 1 or tracing.is_tracing_one_graph():  # One graph refuses packed samples before the model runs.
        return None
    return _boundaries(layer, Shape(batch, length, length))


@tracing.never_traced
def _boundaries(layer: object, shape: Shape) -> tuple[int, ...] | None:
    call = current()
    kept = _recomputed(call, shape)
    if kept is not None:
        return kept.boundaries
    found = call.boundaries if call is not None and call.is_over_the_input(shape) else None
    _remember(call, layer, shape, found is not None)
    if call is not None and found is not None:
        call.note_packed_recurrence()
    return found


def withheld(call: ModelCall | None, shape: Shape, layer: object) -> Packing:
    """The samples for an attention layer that was told of none."""
    kept = _recomputed(call, shape)
    if kept is not None:
        return kept.packing
    packing = Packing() if call is None else call.withheld(shape)
    _remember(call, layer, shape, packing.is_given)
    return packing


def _recomputed(call: ModelCall | None, shape: Shape) -> _Samples | None:
    record = recomputation.find() if call is None else None
    return record.value if record is not None and record.value.shape == shape else None


def _remember(call: ModelCall | None, layer: object, shape: Shape, is_told: bool) -> None:
    """Refuses to recompute a layer whose model call cannot be found, if only that call told it of the samples."""
    if is_told:
        _told[id(layer)] = shape
    elif call is not None:
        _told.pop(id(layer), None)
    elif _told.get(id(layer)) == shape and torch_private.is_in_backward():
        raise RuntimeError(
            "this model does not tell its layers of packed samples, so a layer that is recomputed for backward "
            "would mix them. Checkpoint it with the model's own gradient_checkpointing_enable()."
        )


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
