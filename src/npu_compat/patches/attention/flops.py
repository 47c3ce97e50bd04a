"""Teaches ``FlopCounterMode`` the NPU's fused attention operators.

The formulas are those that torch has for CUDA's. They count each pair of a query and a key within a sequence, whatever
the mask hides. Forward has two matrix products, and backward has five, since it computes the scores again.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch.utils import flop_counter

from npu_compat.core.edits import Edits
from npu_compat.torch_internals import dispatcher

# For each operator, the number of products over the keys' head size, and over the values'.
_PRODUCTS = {
    "npu_fusion_attention": (1, 1),
    "npu_fusion_attention_v2": (1, 1),
    "npu_fusion_attention_v3": (1, 1),
    "npu_fused_infer_attention_score": (1, 1),
    "npu_fusion_attention_grad": (3, 2),
    "npu_fusion_attention_grad_v2": (3, 2),
    "npu_fusion_attention_grad_v3": (3, 2),
}


def apply(edits: Edits) -> None:
    for name, products in _PRODUCTS.items():
        packet = getattr(torch.ops.npu, name, None)
        if packet is not None:
            edits.set_item(flop_counter.flop_registry, packet, functools.partial(_flops, packet, products))


def _flops(packet: Any, products: tuple[int, int], /, *args: Any, **kwargs: Any) -> int:
    given = dict(zip(dispatcher.argument_names(packet.default), args, strict=False)) | kwargs
    query, key, value = given["query"], given["key"], given["value"]
    if not query.numel():
        return 0
    queries, pairs = _queries_and_pairs(given)
    key_channels = query.numel() // queries  # Over all the query heads.
    value_channels = key_channels * value.shape[-1] // key.shape[-1]
    return int(2 * pairs * (products[0] * key_channels + products[1] * value_channels))


def _queries_and_pairs(given: dict[str, Any]) -> tuple[int, int]:
    """The number of query tokens, and of the pairs that they make with the keys of their own sequences."""
    query, key, layout = given["query"], given["key"], given.get("input_layout", "BSH")
    q_ends = given.get("actual_seq_qlen", given.get("actual_seq_lengths"))
    k_lengths: Any = given.get("actual_seq_kvlen", given.get("actual_seq_lengths_kv"))
    if "T" in layout:
        if given.get("block_table") is None:  # Only a paged cache is given lengths in place of ends.
            k_lengths = _differences(k_lengths)
        return len(query), sum(rows * keys for rows, keys in zip(_differences(q_ends), k_lengths, strict=True))
    batch, length = query.shape[layout.index("B")], query.shape[layout.index("S")]
    if k_lengths is None or len(k_lengths) < batch:
        return batch * length, batch * length * key.shape[layout.index("S")]
    return batch * length, length * int(sum(k_lengths))


def _differences(ends: Any) -> list[int]:
    return [int(end - start) for start, end in itertools.pairwise([0, *ends])]
