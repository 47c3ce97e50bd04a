"""Finds the models in which packed samples affect each other.

Under "npu_fused" that is an error. Under "flash_attention_2" the result is CUDA's, and comes with a notice.
"""

from __future__ import annotations

import inspect
import re
import weakref
from typing import Any

import torch
from torch import Tensor

from npu_compat.attention import host_copies, tracing
from npu_compat.attention.key_ranges import Shape
from npu_compat.attention.pattern import FULL
from npu_compat.core import routes
from npu_compat.integrations.transformers.attention import FUSED, model_call
from npu_compat.integrations.transformers.attention.model_call import ASKED_FOR_FUSED, ModelCall
from npu_compat.integrations.transformers.attention.packing import Packing, is_empty, samples
from npu_compat.torch_internals import capture, compiler

# Words in `config.layer_types` for layers that summarise earlier tokens, and so cannot be masked.
_SUMMARISING_LAYERS = re.compile("linear|compress|conv|mamba|hybrid|recurrent")
_reasons: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()


@tracing.never_traced
def check(call: ModelCall) -> None:
    """Runs after the model, when it is known which of its layers were told of the samples."""
    model = call.model
    if not call.may_be_packed or not (model_call.is_fused(model) or ASKED_FOR_FUSED in vars(model)):
        return
    why = _why_samples_mix(call)
    if why and call.packing.is_given:
        _report(_name_of(model), why, _is_strict(model))
    elif call.told_an_encoder:
        routes.fallback(
            "changed",
            f"{_name_of(model)} packed samples",
            "position_ids that start again are read as packed samples, which do not see each other, although "
            f"{_name_of(model)} does not pass them to its attention. Pass a 4-D attention_mask to let them see each "
            "other.",
        )


def check_in_graph(call: ModelCall) -> Tensor | None:
    """Puts the check into the graph of a model that may mix samples, and returns its result, which is zero."""
    from transformers.modeling_utils import PreTrainedModel

    model = call.model
    if not call.may_be_packed or len([part for part in model.modules() if isinstance(part, PreTrainedModel)]) > 1:
        return None
    why: str | None
    if model_call.asks_for_boundaries(model.config):
        why, is_strict = "its recurrent layers cannot read the boundaries in one compiled graph", True
    else:
        why, is_strict = _why_the_architecture_mixes(model), _is_strict(model)
    packing = Packing.of(call.shape, call.arguments)
    if why is None or is_empty(packing):
        return None
    padding = call.arguments.get("attention_mask")
    given = [packing.cu_seq_lens_q, packing.position_ids, padding]
    return _check_on_the_host(*given, call.shape.batch, call.shape.queries, _name_of(model), why, is_strict)


@torch.library.custom_op(
    "npu_compat::check_unpacked",
    mutates_args=(),
    schema="(Tensor? bounds, Tensor? positions, Tensor? padding, SymInt batch, SymInt length, str name, str why, "
    "bool is_strict) -> Tensor",
)
def _check_on_the_host(
    bounds: Any, positions: Any, padding: Any, batch: int, length: int, name: str, why: str, is_strict: bool
) -> Tensor:
    if not capture.is_capturing():
        mask, *copies = host_copies.read([padding, bounds, bounds, positions])
        found = samples(Shape(batch, length, length), FULL, *copies)
        if found is not None and len(set(found.start.ravel())) > batch and (mask is None or mask.values.all()):
            _report(name, why, is_strict)
    return _zero(bounds, positions)


@_check_on_the_host.register_fake
def _zero(bounds: Any, positions: Any, *others: Any) -> Tensor:
    return (positions if bounds is None else bounds).new_zeros((), dtype=torch.int32)


def _report(name: str, why: str, is_strict: bool) -> None:
    if is_strict:
        raise ValueError(
            f"packed samples cannot be kept apart in {name}, because {why}. Pad the samples instead of packing them."
        )
    message = f"packed samples may affect each other in {name}, because {why}. Pad them instead."
    routes.fallback("wrong", f"{name} packed samples", message)


def _name_of(model: Any) -> str:
    return getattr(model.config, "model_type", None) or type(model).__name__


def _is_strict(model: Any) -> bool:
    return model.config._attn_implementation == FUSED or ASKED_FOR_FUSED in model.__dict__


def _why_samples_mix(call: ModelCall) -> str | None:
    model = call.model
    # Code from outside transformers may call flash_attn itself, with the right boundaries.
    is_known = not model_call.is_fused(model) or _is_in_transformers(type(model))
    if is_known and not call.reached_attention and (not call.reached_recurrence or _has_attention(model)):
        return "its attention is not told of them"
    if call.reached_recurrence or not call.is_innermost:
        return None
    if model not in _reasons:
        _reasons[model] = _why_the_architecture_mixes(model)
    return _reasons[model]


def _has_attention(model: Any) -> bool:
    return any("Attention" in type(part).__name__ for part in model.modules())


def _why_the_architecture_mixes(model: Any) -> str | None:
    """Names what, apart from attention, would mix the samples packed in one row. Dynamo can trace this."""
    config = model.config
    if (
        getattr(model, "_is_stateful", False)
        or getattr(config, "trigram_input", False)  # MobileBERT embeds each token with its neighbours.
        or _has_summarising_layers(*(getattr(config, "layer_types", None) or ()))
        or any(isinstance(part, torch.nn.Conv1d) and part.kernel_size != (1,) for part in model.modules())
    ):
        return "it has recurrent, convolution or compression layers"
    if _takes_no_positions(type(model)):
        return "it takes no position_ids, and counts positions along the whole row"
    return None


@compiler.constant
def _has_summarising_layers(*layer_types: object) -> bool:
    return _SUMMARISING_LAYERS.search(str(layer_types)) is not None


@compiler.constant
def _takes_no_positions(model_class: Any) -> bool:
    return _is_in_transformers(model_class) and "position_ids" not in inspect.signature(model_class.forward).parameters


def _is_in_transformers(model_class: type) -> bool:
    return model_class.__module__.startswith("transformers.")
