"""Hooks `PreTrainedModel.__call__`, to record each call and then to check what became of its packed samples."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.attention import tracing
from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.integrations.transformers.attention import FLASH, FUSED, mixing, model_call
from npu_compat.integrations.transformers.attention.model_call import TRACED, ModelCall
from npu_compat.torch_internals import compiler


def install(edits: Edits, model_class: Any) -> None:
    # A bound method would be a new object in each call, for which dynamo compiles the code after a graph break again.
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        return super(model_class, self).__call__(*args, **kwargs)

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not model_call.is_recorded(self):
            return run(self, *args, **kwargs)
        given = _by_name(self, args, kwargs)
        if tracing.is_tracing_one_graph():
            return _in_one_graph(ModelCall(self, given, TRACED[-1] if TRACED else None), run, args, kwargs)
        call = ModelCall(self, given, model_call.current())
        _check_static_cache(self, given.get("past_key_values"))
        output = model_call.within(call, run, self, *args, **kwargs)
        call.keep_for_recomputation(output)
        mixing.check(call)
        return output

    edits.set(model_class, "__call__", __call__)
    masking = sys.modules.get("transformers.masking_utils")
    # Compat: torch < 2.6. There transformers 4 finds the packed samples, and then leaves them out of its mask.
    # https://github.com/huggingface/transformers/blob/v4.57.6/src/transformers/masking_utils.py#L820
    ignores_samples = predates("torch", (2, 6)) and predates("transformers", (5, 0))
    if hasattr(masking, "find_packed_sequence_indices") and not ignores_samples:
        edits.wrap(masking, "_preprocess_mask_arguments", _noting_the_samples)


def recording_direct_calls(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a model's `forward`, for callers that skip `__call__`, as older releases of PEFT do."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or type(self).__call__ is torch.nn.Module.__call__:
            return original(self, *args, **kwargs)
        outer = model_call.current()
        if outer is not None and outer.model is self:
            return original(self, *args, **kwargs)
        call = ModelCall(self, _by_name(self, args, kwargs), outer)
        output = model_call.within(call, original, self, *args, **kwargs)
        call.keep_for_recomputation(output)
        mixing.check(call)
        return output

    return forward


def _by_name(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = {name: args[place] for place, name in enumerate(_positional_names(type(model))[: len(args)])}
    return {**given, **kwargs, "first": args[0] if args else None}


@compiler.cached_constant
def _positional_names(model_class: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(model_class.forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)


def _in_one_graph(call: ModelCall, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    zero = mixing.check_in_graph(call)
    if zero is not None:  # The compiler would drop a check whose result nothing uses.
        args = (*(tokens if tokens is None else tokens + zero for tokens in args[:1]), *args[1:])
        for name in ("input_ids", "inputs_embeds"):
            if kwargs.get(name) is not None:
                kwargs[name] = kwargs[name] + zero
    TRACED.append(call)
    try:
        return run(call.model, *args, **kwargs)
    finally:
        TRACED.pop()


def _noting_the_samples(original: Callable[..., Any]) -> Callable[..., Any]:
    """Tells the call when transformers' own mask for sdpa or eager attention keeps packed samples apart."""

    def preprocess(config: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(config, *args, **kwargs)
        if found[2] is None or config._attn_implementation in (FUSED, FLASH) or TRACED:
            return found
        # Asking for the call breaks the graph, so a compiled model is asked only where the answer is needed.
        if model_call.asks_for_boundaries(config) or not torch.compiler.is_compiling():
            _note_sample_ids(config, found[2])
        return found

    return preprocess


@tracing.never_traced
def _note_sample_ids(config: object, sample_ids: torch.Tensor) -> None:
    call = model_call.current()
    if call is not None and call.model.config is config:
        call.mask_sample_ids = sample_ids
        call.note_packed_attention()


@tracing.never_traced
def _check_static_cache(model: Any, cache: object) -> None:
    """Under flash-attn, a model that builds its own mask passes none, so the unused part of the cache is attended."""
    is_static = getattr(cache, "is_compileable", False)
    # Compat: transformers < 4.52. The models with this cache, such as Gemma 2, do pass their mask.
    if type(cache).__name__ == "HybridCache" and predates("transformers", (4, 52)):
        return
    if is_static and model.config._attn_implementation == FLASH and hasattr(model, "_update_causal_mask"):
        name = model.config.model_type
        if model_call.ASKED_FOR_FUSED in vars(model):
            raise ValueError(f'{name} would attend to the unused part of a static cache. Use "sdpa" or another cache.')
        why = f'under "{FLASH}", {name} attends to the unused part of a static cache, as on CUDA. "sdpa" does not.'
        routes.fallback("wrong", f"{name} static cache", why)
