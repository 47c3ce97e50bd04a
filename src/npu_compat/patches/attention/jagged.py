"""``scaled_dot_product_attention`` on jagged nested tensors, whose values are a packed batch already."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip
from npu_compat.torch_internals.cards import on_card


def apply(edits: Edits) -> None:
    from torch.nested._internal import ops

    edits.wrap(ops, "jagged_scaled_dot_product_attention", _on_engine)


def allow_constructors(edits: Edits) -> None:
    # Compat: torch < 2.9. Its torch_npu refuses every nested tensor, though jagged ones need only ordinary operators.
    # https://github.com/Ascend/pytorch/blob/v7.2.0-pytorch2.7.1/torch_npu/utils/npu_intercept.py#L109
    refusing = [name for name in ("nested_tensor", "as_nested_tensor") if _is_refusing(getattr(torch.nested, name))]
    if not refusing:
        raise Skip("this torch_npu does not refuse nested tensors")
    for name in refusing:
        edits.wrap_with(torch.nested, name, _unchecked_if_jagged)


def _is_refusing(function: Any) -> bool:
    """Whether torch_npu's wrapper is among those around the function."""
    is_theirs = function.__globals__["__name__"].startswith("torch_npu.")
    return is_theirs or (hasattr(function, "__wrapped__") and _is_refusing(function.__wrapped__))


def _unchecked_if_jagged(refusing: Any, *args: Any, **kwargs: Any) -> Tensor:
    layout = inspect.signature(refusing).bind(*args, **kwargs).arguments.get("layout")
    return (inspect.unwrap(refusing) if layout == torch.jagged else refusing)(*args, **kwargs)


def _on_engine(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def attend(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        is_packed = all(tensor.is_nested and tensor._ragged_idx == tensor.dim() - 2 for tensor in (query, key, value))
        if attn_mask is None and is_packed and on_card(query) and query.dim() == key.dim() <= 4:
            return _attend(query, key, value, *args, **kwargs)
        return original(query, key, value, attn_mask, *args, **kwargs)

    return attend


def _attend(
    query: Any,
    key: Any,
    value: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """For [B, N, ragged, D] inputs, or [B, ragged, D]."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    from npu_compat.attention import checks, engine, top_left
    from npu_compat.attention.pattern import Pattern
    from npu_compat.torch_internals.modes import can_read_values

    has_heads = query.dim() == 4
    q, k, v = (x.transpose(1, 2).values() if has_heads else x.values()[:, None] for x in (query, key, value))
    q, k, v = checks.inputs(q, k, v, "TND", ("query", "key", "value"))
    if can_read_values(q, k, v):
        queries, keys, values = map(_ranges, (query, key, value))
        if keys != values or len(queries) != len(keys):
            raise ValueError("key and value must have the same offsets and lengths, and as many samples as query")
        samples = tuple((*own, *seen) for own, seen in zip(queries, keys, strict=True))
        scoring = checks.scoring(q, "TND", len(samples), scale=scale, dropout=dropout_p, names=("scale", "dropout_p"))
        out, _ = engine.attend_packed(q, k, v, top_left.of_samples(samples) if is_causal else Pattern(samples), scoring)
    elif query.lengths() is key.lengths() is None and not (is_causal and query.shape[-2] != key.shape[-2]):
        # A compiler is tracing. This operator reads the offsets only when the graph runs.
        bounds = query.offsets(), key.offsets(), len(q), len(k)
        out, *_ = torch.ops.aten._flash_attention_forward(q, k, v, *bounds, dropout_p, is_causal, False, scale=scale)
    else:
        raise NotImplementedError("compiled jagged attention takes no lengths, and if causal needs one set of offsets")
    known = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
    nested: Tensor = nested_view_from_values_offsets_lengths(
        out.contiguous() if has_heads else out[:, 0], query.offsets(), query.lengths(), **known
    )
    return nested.transpose(1, 2) if has_heads else nested


def _ranges(nested: Any) -> list[tuple[int, int]]:
    """Where each sample lies among the values. With `lengths`, there may be gaps between them."""
    from npu_compat.attention import host_copies

    offsets = host_copies.integers("offsets", nested.offsets())
    if nested.lengths() is None:
        return list(itertools.pairwise(offsets))
    lengths = host_copies.integers("lengths", nested.lengths())
    return [(start, start + length) for start, length in zip(offsets, lengths, strict=False)]
