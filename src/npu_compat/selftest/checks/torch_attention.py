"""Each route of torch's own attention functions and of the xformers stand-in, against the definition."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from npu_compat.selftest.checks import dense
from npu_compat.selftest.checks.attention import routed
from npu_compat.selftest.checks.common import Setting, Yields, compare, half_dtype, measure, random

_LENGTHS = (19, 1, 33, 8)
_TOKENS = sum(_LENGTHS)


def _sdpa(mask: Tensor | None = None, **options: Any) -> Any:
    on_card = None if mask is None else mask.to("cuda")
    return functools.partial(scaled_dot_product_attention, attn_mask=on_card, enable_gqa=True, **options)


def sdpa_shapes(setting: Setting) -> Yields:
    """These run on torch_npu's own kernel, once the layer has reshaped them."""
    inputs, top_left = dense.inputs("BNSD", 21, 37), torch.ones(21, 37, dtype=torch.bool).tril()
    yield from compare("causal", _sdpa(is_causal=True), dense.attention("BNSD", top_left), inputs)
    shared = {**inputs, "k": inputs["k"][:1], "v": random(1, dense.KEY_HEADS, 37, 48)}
    yield from compare("broadcast keys and wide values", _sdpa(), dense.attention("BNSD"), shared)


def sdpa_boolean_mask(setting: Setting) -> Yields:
    for label, visible in (
        ("padding", torch.arange(37) < torch.tensor([30, 7]).view(2, 1, 1, 1)),
        ("fully masked rows", torch.ones(21, 37, dtype=torch.bool).tril(-3)),
    ):
        yield from compare(label, _sdpa(visible), dense.attention("BNSD", visible), dense.inputs("BNSD", 21, 37))


@routed()
def sdpa_float_mask(setting: Setting) -> Yields:
    visible, dtype = dense.packed(_LENGTHS, _LENGTHS), half_dtype()
    mask = torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
    return compare("", _sdpa(mask), dense.attention("BNSD", visible), dense.inputs("BNSD", _TOKENS))


@routed(None)
def sdpa_bias(setting: Setting) -> Yields:
    for length in (21, 150):
        bias = random(dense.HEADS, length, length)
        yield from compare(
            f"{length} tokens", _sdpa(bias), dense.attention("BNSD", bias=bias), dense.inputs("BNSD", length)
        )


@routed()
def flex_fused(setting: Setting) -> Yields:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    sample = torch.arange(len(_LENGTHS)).repeat_interleave(torch.tensor(_LENGTHS)).to("cuda")
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (sample[i] == sample[j]), 1, 1, _TOKENS, _TOKENS, "cuda")
    function = functools.partial(flex_attention, block_mask=mask, enable_gqa=True)
    return compare(
        "", function, dense.attention("BNSD", dense.packed(_LENGTHS, _LENGTHS)), dense.inputs("BNSD", _TOKENS)
    )


@routed(None)
def flex_tiles(setting: Setting) -> Yields:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask, ahead = create_block_mask(lambda b, h, i, j: (i - j) % 3 == 0, 1, 1, 37, 37, "cuda"), dense.ahead(37, 37)

    def actual(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Any:
        return flex_attention(
            q, k, v, lambda score, b, h, i, j: score + slopes[h] * (j - i) / 37, mask, enable_gqa=True
        )

    def expected(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
        return dense.attention("BNSD", ahead % 3 == 0, bias=slopes.view(-1, 1, 1) * ahead / 37)(q, k, v)

    return compare("", actual, expected, {**dense.inputs("BNSD", 37), "slopes": dense.alibi_slopes(dense.HEADS)})


@routed()
def aten_operators(setting: Setting) -> Yields:
    """Context parallelism is built on these, and on their log-sum-exp."""
    aten, inputs, visible = torch.ops.aten, dense.inputs("BNSD", 21), dense.band(21, 21)
    lse = dense.scores(inputs["q"].double(), inputs["k"].double(), "BNSD", visible).logsumexp(-1)
    for label, operator, options in (
        ("flash", aten._scaled_dot_product_flash_attention, (0.0, True)),
        ("efficient", aten._scaled_dot_product_efficient_attention, (None, True, 0.0, True)),
    ):

        def attend(*tensors: Tensor, operator: Any = operator, options: Any = options) -> Any:
            return operator(*tensors, *options)

        yield from compare(label, lambda *tensors: attend(*tensors)[0], dense.attention("BNSD", visible), inputs)
        yield measure(f"{label} log-sum-exp", attend(*(t.to("cuda") for t in inputs.values()))[1][..., :21], lse, 1e-2)


@routed()
def varlen(setting: Setting) -> Yields:
    """The operator behind ``varlen_attn``, which older versions of torch have too."""
    bounds = torch.tensor(dense.bounds(_LENGTHS), dtype=torch.int32).to("cuda")

    def attend(*tensors: Tensor) -> Any:
        return torch.ops.aten._flash_attention_forward(*tensors, bounds, bounds, 33, 33, 0.0, True, False)[0]

    return compare("", attend, dense.attention("TND", dense.packed(_LENGTHS, _LENGTHS)), dense.inputs("TND", _TOKENS))


@routed()
def jagged(setting: Setting) -> Yields:
    offsets = torch.tensor(dense.bounds(_LENGTHS)).to("cuda")

    def attend(*tensors: Tensor) -> Tensor:
        q, k, v = (torch.nested.nested_tensor_from_jagged(tensor, offsets).transpose(1, 2) for tensor in tensors)
        return scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).values()

    reference = dense.attention("TND", dense.packed(_LENGTHS, _LENGTHS, right=math.inf))
    return compare("", attend, reference, dense.inputs("TND", _TOKENS))


@routed()
def xformers(setting: Setting) -> Yields:
    from xformers.ops import fmha

    def attend(*tensors: Tensor) -> Any:
        bias = fmha.BlockDiagonalMask.from_seqlens(_LENGTHS).make_causal()
        return fmha.memory_efficient_attention(*(tensor[None] for tensor in tensors), bias)[0]

    return compare("", attend, dense.attention("TND", dense.packed(_LENGTHS, _LENGTHS)), dense.inputs("TND", _TOKENS))
