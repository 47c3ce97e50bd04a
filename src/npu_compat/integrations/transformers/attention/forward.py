"""The attention function that transformers calls in each layer."""

from __future__ import annotations

from typing import Any

import torch

from npu_compat.attention import checks, fused_attention
from npu_compat.attention.pattern import FULL, Band
from npu_compat.core import routes
from npu_compat.integrations.transformers.attention import given_masks, layout, planning
from npu_compat.integrations.transformers.attention.key_ranges import Shape
from npu_compat.integrations.transformers.attention.lazy_mask import LazyMask
from npu_compat.integrations.transformers.attention.plan import Plan, run_rows
from npu_compat.kernels.precision import autocast_dtype

Tensor = torch.Tensor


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
    return attend(module, q, k, v, attention_mask, {**kwargs, "dropout": dropout, "softmax_scale": scaling}), None


@torch.compiler.disable
def attend(layer: object, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, arguments: dict[str, Any]) -> Tensor:
    """`arguments` are named as in transformers' `_flash_attention_forward`. `layer` is the caller, if it is known."""
    if q.shape[0] == 1 and k.shape[0] > 1:  # Learned queries, shared by the batch.
        q = q.expand(k.shape[0], -1, -1, -1)
    options: dict[str, Any] = {
        "scale": arguments.get("softmax_scale"),
        "dropout": arguments.get("dropout") or 0.0,
        "softcap": arguments.get("softcap") or None,
        "sinks": arguments.get("s_aux"),
    }
    if arguments.get("deterministic") and q.requires_grad and not torch.are_deterministic_algorithms_enabled():
        routes.fallback(
            "changed",
            "deterministic attention",
            "on the NPU, a model's request for deterministic attention needs torch.use_deterministic_algorithms(True).",
        )
    pattern = _resolve(layer, Shape(q.shape[0], q.shape[2], k.shape[2]), mask, arguments)
    bias, token_sinks = arguments.get("position_bias"), arguments.get("sinks")
    if bias is not None or token_sinks is not None:
        pattern = given_masks.with_bias(
            pattern.visible(q.device) if isinstance(pattern, Plan) else pattern, bias, q.dtype
        )
    if token_sinks is not None:  # One more key, of zeros, whose score is the sink.
        k, v = (torch.nn.functional.pad(states, (0, 0, 0, 1)) for states in (k, v))
        pattern = torch.cat([pattern.expand(*q.shape[:3], -1), token_sinks.to(pattern.dtype)], -1)
    if isinstance(pattern, Plan):
        out = pattern.run(q, k, v, **options)
    elif isinstance(pattern, Band):
        out = run_rows(layout.Rows(pattern), q, k, v, **options)
    else:
        out = fused_attention(q, k, v, mask=pattern, **options).transpose(1, 2)
    return _switch_heads_off(out, arguments.get("head_mask")).contiguous()


def _resolve(layer: object, shape: Shape, mask: Tensor | None, arguments: dict[str, Any]) -> Any:
    """A plan, a 4-D mask, or for plain attention just its band."""
    if mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, not {type(mask).__name__}")
    if isinstance(mask, LazyMask) and not (mask.is_unchanged and mask.pattern.shape == shape):
        mask = mask.dense()
    if mask is not None and mask.ndim > 2 and not isinstance(mask, LazyMask):
        mask = given_masks.whole(mask, shape.keys, layer)
        if arguments.get("cu_seq_lens_q") is None or shape.batch > 1:
            return mask
        # Older models build a causal mask themselves, and know nothing of the samples in a flattened batch.
        samples = planning.for_padding(shape, None, FULL, planning.Packing.of(shape, arguments), layer)
        return given_masks.within(mask, samples.visible(mask.device))
    for name in ("indices", "block_indices"):
        if arguments.get(name) is not None:
            raise NotImplementedError(
                f'this model picks its keys through `{name}`, which fused attention cannot follow. Use "sdpa" or '
                '"eager" as attn_implementation.'
            )
    band, packing = _band(arguments), planning.Packing.of(shape, arguments)
    if isinstance(mask, LazyMask):
        return planning.for_pattern(mask.pattern, band, packing, layer)
    needs_a_mask = arguments.get("position_bias") is not None or arguments.get("sinks") is not None
    if mask is None and not packing.is_given and not needs_a_mask:
        return band
    return planning.for_padding(shape, mask, band, packing, layer)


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
