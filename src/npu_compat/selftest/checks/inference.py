"""What decoding takes from the manual of npu_fused_infer_attention_score, asked of the operator directly."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from npu_compat.selftest.checks import dense
from npu_compat.selftest.checks.common import TOLERANCES, Setting, Yields, measure, require_operator

_SCALE, _KEYS, _LENGTHS = 0.25, 512, [300, 7]
_WITHIN_LENGTHS = torch.arange(_KEYS) < torch.tensor(_LENGTHS).view(2, 1, 1, 1)


def _step(layout: str, inputs: dict[str, Tensor], given: list[Tensor], visible: Tensor, **options: Any) -> Yields:
    """`given` is what the operator gets for the keys and values of `inputs`."""
    out, lse = require_operator("npu_fused_infer_attention_score")(
        *(tensor.contiguous().to("cuda") for tensor in (inputs["q"], *given)),
        num_heads=dense.HEADS,
        num_key_value_heads=dense.KEY_HEADS,
        input_layout=layout,
        scale=_SCALE,
        softmax_lse_flag=True,
        **options,
    )
    q, k, v = (tensor.double() for tensor in inputs.values())
    expected = dense.attention(layout, visible, scale=_SCALE)(q, k, v)
    yield measure(f"{layout} output", out, expected, TOLERANCES[inputs["q"].dtype])
    yield measure(f"{layout} log-sum-exp", lse, dense.scores(q, k, layout, visible, _SCALE).logsumexp(-1, True), 1e-2)


def key_lengths(setting: Setting) -> Yields:
    """Keys past a row's length are never read, so they may hold NaN."""
    for layout in ("BSND", "BNSD"):
        inputs = dense.inputs(layout, 1, _KEYS)
        unused = ~_WITHIN_LENGTHS.movedim(3, layout.index("S"))
        given = [inputs[name].masked_fill(unused, math.nan) for name in "kv"]
        yield from _step(layout, inputs, given, _WITHIN_LENGTHS, actual_seq_lengths_kv=_LENGTHS)


def key_mask(setting: Setting) -> Yields:
    """A mask of [B, 1, 1, Skv] hides where it is True."""
    inputs, visible = dense.inputs("BNSD", 1, 37), torch.rand(2, 1, 1, 37) < 0.5
    return _step("BNSD", inputs, [inputs["k"], inputs["v"]], visible, atten_mask=(~visible).to("cuda"))


def pages(setting: Setting) -> Yields:
    """A paged cache is [pages, page size, N * D], in the order of the block table."""
    inputs, table = dense.inputs("BSND", 1, _KEYS), torch.tensor([[2, 0], [3, 1]], dtype=torch.int32)
    given = [inputs[name].reshape(4, 256, -1)[table.flatten().argsort()] for name in "kv"]
    paging = {"block_table": table.to("cuda"), "block_size": 256, "actual_seq_lengths_kv": _LENGTHS}
    return _step("BSND", inputs, given, _WITHIN_LENGTHS, **paging)
