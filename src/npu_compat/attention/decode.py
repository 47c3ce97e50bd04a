"""One query for each sample, on the inference operator."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_compat.ascend import limits
from npu_compat.attention.pattern import CACHED_PATTERNS, Pattern
from npu_compat.attention.plan import KEY_BUDGET, plan
from npu_compat.attention.rows import to_card
from npu_compat.attention.scoring import Result, Scoring, needs_gradient
from npu_compat.core import routes
from npu_compat.torch_internals import capture


def fits(q: Tensor, k: Tensor, v: Tensor, layout: str, scoring: Scoring, longest: int) -> bool:
    """Whether the inference operator takes these inputs, given that the training operator would."""
    size, heads = q.shape[-1], layout.index("N")
    return (
        not needs_gradient(q, k, v)
        and q.dtype in (torch.float16, torch.bfloat16)
        and not scoring.dropout
        and scoring.alibi_slopes is None
        and scoring.sinks is None
        and size == v.shape[-1] <= limits.DECODE_HEAD_SIZE
        and size % limits.DECODE_ALIGNMENT == 0
        and q.shape[heads] <= limits.DECODE_HEADS_IN_A_GROUP * k.shape[heads]
        and longest <= limits.DECODE_KEYS
        and len(q) <= limits.DECODE_BATCH
        and hasattr(torch.ops.npu, "npu_fused_infer_attention_score")
    )


def takes_pages(cache: Tensor) -> bool:
    """Whether the operator reads this [pages, page size, N, D] cache in place."""
    page_size = cache.shape[1]
    return (
        page_size <= limits.DECODE_PAGE_SIZE
        and page_size % limits.DECODE_ALIGNMENT == 0
        and cache.numel() < limits.DECODE_PAGED_ELEMENTS
    )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: str,
    scoring: Scoring,
    with_lse: bool,
    *,
    lengths: list[int] | None = None,
    hidden: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Result:
    """With `block_table`, k and v are [pages, page size, N, D]."""
    heads = layout.index("N")
    options: dict[str, Any] = {"num_heads": q.shape[heads], "num_key_value_heads": k.shape[heads]}
    if block_table is not None:
        options.update(block_table=block_table.int().contiguous(), block_size=k.shape[1])
        k, v = k.flatten(2), v.flatten(2)
    routes.ATTENTION[f"npu_fused_infer_attention_score {layout}"] += 1
    out, lse = torch.ops.npu.npu_fused_infer_attention_score(
        *(tensor.detach().contiguous() for tensor in (q, k, v)),
        input_layout=layout,
        scale=scoring.scale,
        atten_mask=hidden,
        actual_seq_lengths_kv=lengths,
        softmax_lse_flag=with_lse,
        **options,
    )
    return out, lse[..., 0] if with_lse else None


class PaddedKeys:
    """Packed keys as a batch, each row with its sample's keys first."""

    def __init__(self, ranges: list[range], device: torch.device) -> None:
        self._ranges, self._device = ranges, device
        self.lengths = list(map(len, ranges))
        self.longest = max(self.lengths)
        stride = ranges[1].start - ranges[0].start if len(ranges) > 1 else self.longest
        is_regular = all(rows.start == ranges[0].start + n * stride for n, rows in enumerate(ranges))
        self._stride = stride if is_regular and self.longest <= stride <= limits.DECODE_KEYS else None

    def _is_in_place(self, keys: Tensor) -> bool:
        end = self._ranges[0].start + len(self._ranges) * (self._stride or 0)
        return self._stride is not None and end <= len(keys) and keys.is_contiguous()

    def is_cheap(self, keys: Tensor) -> bool:
        return self._is_in_place(keys) or len(self.lengths) * self.longest <= KEY_BUDGET * sum(self.lengths)

    @functools.cached_property
    def _rows(self) -> Tensor:
        first, last = np.array([(rows[0], rows[-1]) for rows in self._ranges]).T[..., None]
        return to_card(np.minimum(first + np.arange(self.longest), last).ravel(), self._device)

    def of(self, keys: Tensor) -> Tensor:
        batch = len(self._ranges)
        if self._stride is not None and self._is_in_place(keys):
            return keys.narrow(0, self._ranges[0].start, batch * self._stride).unflatten(0, (batch, -1))
        return keys.index_select(0, self._rows).unflatten(0, (batch, -1))


@capture.cache(CACHED_PATTERNS)
def _padded_keys(pattern: Pattern, queries: int, device: torch.device) -> PaddedKeys | None:
    launches = plan(pattern).launches
    if [rows for launch in launches for rows in launch.queries] != [range(row, row + 1) for row in range(queries)]:
        return None
    return PaddedKeys([rows for launch in launches for rows in launch.keys], device)


def attend_packed(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scoring: Scoring, with_lse: bool) -> Result | None:
    """None unless this is a decoding step that the operator takes."""
    padded = _padded_keys(pattern, len(q), q.device) if len(q) == len(pattern.samples) else None
    if padded is None or not (fits(q, k, v, "TND", scoring, padded.longest) and padded.is_cheap(k)):
        return None
    if k.is_contiguous() != v.is_contiguous():  # `padded.of` must lay both out in the same way.
        k, v = k.contiguous(), v.contiguous()
    out, lse = attend(q[:, None], padded.of(k), padded.of(v), "BSND", scoring, with_lse, lengths=padded.lengths)
    return out[:, 0], None if lse is None else lse[..., 0].T
