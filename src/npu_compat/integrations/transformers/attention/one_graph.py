"""Attention of a model that is compiled as one graph, as under ``fullgraph=True``.

Nothing can be read from the card there. So the mask is built on the card, and sdpa hands it to the fused operator.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_compat.attention.key_ranges import Shape
from npu_compat.core import routes
from npu_compat.integrations.transformers.attention import keywords, model_call
from npu_compat.integrations.transformers.attention.lazy_mask import LazyMask
from npu_compat.integrations.transformers.attention.packing import Packing, is_empty
from npu_compat.torch_internals import compiler

_BEYOND_SDPA = ("softcap", "s_aux", "sinks", "position_bias", "head_mask")


def can_attend(mask: Tensor | None, arguments: dict[str, Any]) -> bool:
    """Any other call breaks the graph, and takes the usual route."""
    if (
        not model_call.TRACED
        or isinstance(mask, LazyMask)
        or any(arguments.get(name) is not None for name in _BEYOND_SDPA)
    ):
        return False
    is_plain = not (arguments.get("is_causal") or arguments.get("sliding_window"))
    return keywords.are_known(arguments) and (is_plain if mask is None else mask.ndim == 4 and mask.dtype == torch.bool)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, arguments: dict[str, Any]) -> Tensor:
    shape = Shape(q.shape[0], q.shape[2], k.shape[2])
    mask = None if mask is None else mask[..., : shape.keys]
    if (same_sample := _same_sample(shape, arguments)) is not None:
        mask = same_sample if mask is None else mask & same_sample
    if mask is not None and shape.queries > 1:
        _announce()
    options: dict[str, Any] = {"scale": arguments["softmax_scale"], "enable_gqa": True}
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, arguments["dropout"], **options)
    return out.transpose(1, 2).contiguous()


def _same_sample(shape: Shape, arguments: dict[str, Any]) -> Tensor | None:
    """[batch, 1, queries, keys] booleans, by the rules of `packing`."""
    call = model_call.TRACED[-1]
    packing, padding = Packing.of(shape, arguments), call.arguments.get("attention_mask")
    if is_empty(packing) and call.is_over_the_input(shape):
        packing = Packing.of(shape, call.arguments)
    if is_empty(packing) or not (padding is None or (isinstance(padding, Tensor) and padding.ndim == 2)):
        return None
    if (positions := packing.position_ids) is not None:
        of_queries = of_keys = (positions == positions.amin(1, keepdim=True)).cumsum(1)
    else:
        of_queries = _sample_numbers(packing.cu_seq_lens_q, shape.batch, shape.queries)
        of_keys = _sample_numbers(packing.cu_seq_lens_k, shape.batch, shape.keys)
    same = of_queries[:, None, :, None] == of_keys[:, None, None, :]
    return same if padding is None else same | ~padding.bool().all()


def _sample_numbers(boundaries: Any, batch: int, length: int) -> Tensor:
    return (torch.arange(batch * length, device=boundaries.device).view(batch, length, 1) >= boundaries).sum(-1)


@compiler.constant
def _announce() -> None:
    why = "in one compiled graph, a model's attention goes through a dense mask. fullgraph=False avoids that."
    routes.fallback("costly", "a model's attention in one graph", why)
