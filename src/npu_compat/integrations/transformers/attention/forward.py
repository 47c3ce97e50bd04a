"""The attention function that transformers calls in each layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_compat.attention import checks, dense_masks, engine
from npu_compat.attention.key_ranges import Shape
from npu_compat.attention.pattern import CACHED_PATTERNS, FULL, Band
from npu_compat.attention.prepared import PreparedMask, attend_band
from npu_compat.core import routes
from npu_compat.core.library_releases import predates
from npu_compat.integrations.transformers.attention import keywords, model_call, one_graph
from npu_compat.integrations.transformers.attention.lazy_mask import LazyMask
from npu_compat.integrations.transformers.attention.packing import Packing, for_padding
from npu_compat.kernels.precision import autocast_dtype
from npu_compat.torch_internals import capture

# The engine's scoring options, with transformers' name for each.
_SCORING = {"scale": "softmax_scale", "dropout": "dropout", "softcap": "softcap", "sinks": "s_aux"}
_MISPLACES_WINDOWS = predates("transformers", (4, 53))


def fused_attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, size], and returns [batch, length, heads, size] and no weights."""
    if kwargs.get("output_attentions"):
        routes.fallback(
            "changed",
            "output_attentions",
            'fused attention never holds its weights, so none are returned. attn_implementation="eager" returns them.',
        )
    if kwargs.get("is_causal") is None:
        kwargs["is_causal"] = getattr(module, "is_causal", False)
    # Rotary tables and norms in float32 widen the queries and keys alone.
    dtype = autocast_dtype(query) or value.dtype
    q, k, v = (states.to(dtype) for states in (query, key, value))
    arguments = {**kwargs, "dropout": dropout, "softmax_scale": scaling}
    if one_graph.can_attend(attention_mask, arguments):
        return one_graph.attend(q, k, v, attention_mask, arguments), None
    return attend(module, q, k, v, attention_mask, arguments), None


@torch.compiler.disable
def attend(layer: object, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, arguments: dict[str, Any]) -> Tensor:
    """`arguments` are named as in transformers' `_flash_attention_forward`. `layer` is the caller, if it is known."""
    if q.shape[0] == 1 and k.shape[0] > 1:  # Learned queries, shared by the batch.
        q = q.expand(k.shape[0], -1, -1, -1)
    q, k, v = checks.inputs(q, k, v, "BNSD")
    options: dict[str, Any] = {ours: arguments.get(theirs) for ours, theirs in _SCORING.items()}
    scoring = checks.scoring(q, "BNSD", len(q), **options)
    if arguments.get("deterministic") and q.requires_grad and not torch.are_deterministic_algorithms_enabled():
        routes.fallback(
            "changed",
            "deterministic attention",
            "on the NPU, a model's request for deterministic attention needs torch.use_deterministic_algorithms(True).",
        )
    resolved = _resolve(layer, Shape(q.shape[0], q.shape[2], k.shape[2]), mask, arguments)
    bias, token_sinks = arguments.get("position_bias"), arguments.get("sinks")
    if bias is not None or token_sinks is not None:
        dense = resolved.visible(q.device) if isinstance(resolved, PreparedMask) else resolved
        bias = q.new_zeros(()) if bias is None else bias
        resolved = engine.masked_by(bias, dense) if dense.dtype == torch.bool else dense + bias
    if token_sinks is not None:  # One more key, of zeros, whose score is the sink.
        k, v = (torch.nn.functional.pad(states, (0, 0, 0, 1)) for states in (k, v))
        resolved = torch.cat([resolved.expand(*q.shape[:3], -1), token_sinks.to(resolved.dtype)], -1)
    if isinstance(resolved, PreparedMask):
        out = resolved.attend(q, k, v, scoring)[0]
    elif isinstance(resolved, Band):
        out = attend_band(q, k, v, resolved, scoring)[0]
    else:
        out = engine.attend_masked(q, k, v, checks.mask(resolved, q, k), None, scoring)[0].transpose(1, 2)
    return _switch_heads_off(out, arguments.get("head_mask")).contiguous()


def _resolve(layer: object, shape: Shape, mask: Tensor | None, arguments: dict[str, Any]) -> Any:
    """Returns a prepared mask, a 4-D mask, or for plain attention just its band."""
    if mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, not {type(mask).__name__}")
    if isinstance(mask, LazyMask) and not (mask.is_unchanged and mask.request.shape == shape):
        mask = mask.dense()
    is_dense = mask is not None and mask.ndim > 2 and not isinstance(mask, LazyMask)
    keywords.check(layer, arguments, is_dense)
    if mask is not None and _MISPLACES_WINDOWS:
        _refuse_a_misplaced_window(shape, mask, arguments)
    call, band = model_call.current(), _band(arguments)
    packing = _packing(layer, shape, mask, arguments, is_dense)
    if isinstance(mask, LazyMask):
        return mask.request.prepared(band, packing)
    if mask is not None and is_dense:
        samples = for_padding(shape, None, FULL, packing, call) if packing.is_given else None
        return _given_mask(mask, shape, samples)
    needs_a_mask = arguments.get("position_bias") is not None or arguments.get("sinks") is not None
    if mask is None and not packing.is_given and not needs_a_mask:
        return band
    return for_padding(shape, mask, band, packing, call)


def _refuse_a_misplaced_window(shape: Shape, mask: Tensor, arguments: dict[str, Any]) -> None:
    # Compat: transformers < 4.53. With a cache, Gemma 2 cuts a long prompt's keys, or builds a mask with no window.
    window = arguments.get("sliding_window")
    lacks_keys = arguments["is_causal"] and shape.keys < shape.queries
    if lacks_keys or (mask.ndim > 2 and isinstance(window, int) and mask.shape[-1] > window):
        raise ValueError(
            "under flash attention, this transformers hands over the wrong keys or mask for a sequence that is longer "
            'than the model\'s window. Use transformers 4.53 or later, or attn_implementation="eager".'
        )


def _packing(layer: object, shape: Shape, mask: Tensor | None, arguments: dict[str, Any], is_dense: bool) -> Packing:
    """Takes the packed samples from the layer's arguments, or else from its model's."""
    call = (mask.request.call if isinstance(mask, LazyMask) else None) or model_call.current()
    # Positions must not cut a dense mask of the user's. Only the model's call knows whose the mask is.
    is_told = not is_dense or (arguments.get("cu_seq_lens_q") is not None and shape.batch == 1)
    packing = Packing.of(shape, arguments) if is_told else Packing()
    if not packing.is_given:
        packing = model_call.withheld(call, shape, layer)
        if call is not None and packing.position_ids is not None and not (arguments["is_causal"] or is_dense):
            call.told_an_encoder = True
        if any(arguments.get(name) is not None for name in keywords.CHOOSE_KEYS):
            return packing  # The keys were chosen from the whole row, so the samples still affect each other.
    if call is not None and packing.is_given:
        call.note_packed_attention()
    return packing


def _given_mask(mask: Tensor, shape: Shape, samples: PreparedMask | None) -> Tensor | PreparedMask:
    """A dense mask replaces the layer's band, as in eager attention, which also cuts it to the keys."""
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(
            f"a {mask.ndim}-D attention_mask must be bool (True where visible) or additive floats, not {mask.dtype}"
        )
    mask = mask[(None,) * (4 - mask.ndim)][..., : shape.keys]
    fits = mask.ndim == 4 and all(n in (1, size) for n, size in zip(mask[:, 0].shape, shape, strict=True))
    if fits and mask.is_floating_point() and not mask.requires_grad:
        found = dense_masks.recognise(mask, shape)
        if found.prepared is not None:
            return found.prepared if samples is None else _both(found.prepared, samples)
        mask = mask if found.visible is None else found.visible
    return mask if samples is None else engine.masked_by(mask, samples.visible(mask.device))


@capture.cache(CACHED_PATTERNS)
def _both(mask: PreparedMask, samples: PreparedMask) -> PreparedMask:
    return PreparedMask(mask.ranges.within(samples.ranges))


def _band(arguments: dict[str, Any]) -> Band:
    window = arguments.get("sliding_window")
    if not isinstance(window, tuple | list):
        window = (window - 1, window - 1) if window else None
    return checks.band(arguments["is_causal"], window, "sliding_window")


def _switch_heads_off(out: Tensor, head_mask: Tensor | None) -> Tensor:
    if head_mask is None:
        return out
    if head_mask.numel() != out.shape[2]:
        raise ValueError(
            f"head_mask must hold one factor for each of {out.shape[2]} heads, not {tuple(head_mask.shape)}"
        )
    return out * head_mask.reshape(-1, 1).to(out.dtype)
