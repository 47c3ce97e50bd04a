"""Outputs and gradients against dense float64 attention."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_cases import WINDOWS, Pack, packs, spans_within
from dense_attention import ahead, band, compare, dense, packed_alibi, packed_mask, qkv
from npu_compat.attention import checks, engine, fused_attention, tiles
from npu_compat.attention.plan import plan
from npu_compat.core import routes

pytestmark = pytest.mark.filterwarnings("ignore::npu_compat.core.routes.FallbackWarning")

HEADS = st.sampled_from([(1, 1), (4, 2), (3, 1), (2, 2)])
SIZES = st.sampled_from([(8, 8), (12, 5), (5, 12)])
DTYPES = st.sampled_from([torch.float32, torch.float32, torch.float16, torch.bfloat16])


def check_pack(pack, heads=(4, 2), sizes=(8, 8), **placement):
    shapes = qkv(sum(pack.q_lengths), sum(pack.k_lengths), heads, *sizes)
    compare(lambda *t: fused_attention(*t, **pack.arguments()), lambda *t: dense(*t, pack.mask()), *shapes, **placement)


def heads_first(q, k, v, **options):
    return fused_attention(*(t.transpose(1, 2) for t in (q, k, v)), **options).transpose(1, 2)


@settings(max_examples=80)
@given(packs(with_spans=True) | packs(with_spans=False), HEADS, SIZES, DTYPES)
def test_packs_on_the_card(pack, heads, sizes, dtype):
    routes.reset()
    check_pack(pack, heads, sizes, dtype=dtype)
    assert "chunked" not in routes.ATTENTION or (pack.spans and not pack.causal)


@given(packs(with_spans=True, longest=90) | packs(with_spans=False), HEADS, SIZES, st.booleans(), st.booleans())
def test_every_option_in_chunks(pack, heads, sizes, softcap, slopes_per_sample):
    options = {"scale": 0.4, "softcap": 1.5 * softcap}
    slopes_shape = (len(pack.q_lengths), heads[0])[not slopes_per_sample :]

    def actual(q, k, v, slopes, sinks):
        return fused_attention(q, k, v, **pack.arguments(), **options, alibi_slopes=slopes, sinks=sinks)

    def expected(q, k, v, slopes, sinks):
        return dense(q, k, v, pack.mask(), sinks, bias=packed_alibi(slopes, *pack[:2]), **options)

    shapes = qkv(sum(pack.q_lengths), sum(pack.k_lengths), heads, *sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "TILE_SCORES", 1)
        compare(actual, expected, *shapes, slopes_shape, heads[:1], dtype=torch.float64, device="cpu")


@settings(max_examples=25)
@given(packs(with_spans=True), st.booleans(), st.booleans(), st.booleans())
def test_slopes_sinks_and_softcap_on_the_card(pack, with_slopes, with_sinks, softcap):
    slopes = torch.rand(len(pack.q_lengths), 4, generator=torch.Generator().manual_seed(0))
    bias = packed_alibi(slopes, *pack[:2]) * with_slopes
    options = {**pack.arguments(), "softcap": 2.0 * softcap, "alibi_slopes": slopes.npu() if with_slopes else None}
    compare(
        lambda q, k, v, *sinks: fused_attention(q, k, v, **options, sinks=next(iter(sinks), None)),
        lambda q, k, v, *sinks: dense(q, k, v, pack.mask(), *sinks, softcap=2.0 * softcap, bias=bias),
        *qkv(sum(pack.q_lengths), sum(pack.k_lengths)),
        *[(4,)] * with_sinks,
    )


@pytest.mark.parametrize("shape", [(4,), (4, 4)])
def test_alibi_is_fused_for_square_samples(shape):
    pack, slopes = Pack([5, 0, 9, 3], [5, 0, 9, 3], window=(3, 2)), torch.rand(shape)
    compare(
        lambda *t: fused_attention(*t, **pack.arguments(), alibi_slopes=slopes.npu()),
        lambda *t: dense(*t, pack.mask(), bias=packed_alibi(slopes, *pack[:2])),
        *qkv(17),
    )
    assert routes.ATTENTION == {"npu_fusion_attention TND": 1}


@settings(max_examples=50)
@given(st.integers(0, 3), st.integers(0, 12), st.integers(0, 12), st.booleans(), WINDOWS, SIZES, st.booleans())
def test_batches(batch, queries, keys, causal, window, sizes, with_slopes):
    slopes = torch.rand(batch, 4, generator=torch.Generator().manual_seed(0))
    bias = -slopes[..., None, None] * ahead(queries, keys).abs() * with_slopes
    compare(
        lambda *t: heads_first(*t, causal=causal, window=window, alibi_slopes=slopes.npu() if with_slopes else None),
        lambda *t: dense(*t, band(queries, keys, causal, window), bias=bias),
        *qkv(queries, keys, (4, 2), *sizes, batch=[batch]),
    )


@settings(max_examples=50)
@given(
    st.data(), st.integers(1, 9), st.integers(0, 3), st.booleans(), WINDOWS, st.sampled_from(["bool", "float", None])
)
def test_batches_with_masks_and_spans(data, queries, cached, causal, window, kind):
    keys = queries + cached
    spans = [data.draw(st.just([]) | spans_within(0, queries)) for _ in range(2)]
    visible = torch.stack([packed_mask([queries], [keys], causal, window, row) for row in spans])[:, None]
    shape = [data.draw(st.sampled_from([1, size])) for size in (2, 4, queries, keys)][data.draw(st.integers(0, 3)) :]
    allowed = torch.rand(shape, generator=torch.Generator().manual_seed(len(shape))) < (0.7 if kind else 2)

    def actual(q, k, v, *bias):
        mask = bias[0].masked_fill(~allowed.npu(), -torch.inf) if bias else allowed.npu() if kind else None
        return heads_first(q, k, v, causal=causal, window=window, spans=spans, mask=mask)

    compare(
        actual,
        lambda q, k, v, bias=0.0: dense(q, k, v, visible & allowed, bias=bias),
        *qkv(queries, keys, batch=[2]),
        *[shape] * (kind == "float"),
    )


@pytest.mark.parametrize("window_cuts_spans", [False, True])
@pytest.mark.parametrize("window", [None, (3, 0), (40, 0)])
def test_merged_softmax(window, window_cuts_spans):
    spans = (*((n, n + 6) for n in range(3, 60, 7)), (70, 71), (72, 80))
    pack = Pack([70, 12], [68, 20], True, window, spans, "prefix", window_cuts_spans)
    assert plan(pack.pattern()).merged == (window != (3, 0) or not window_cuts_spans)
    compare(
        lambda q, k, v: engine.attend_packed(q, k, v, pack.pattern(), checks.scoring(q, "TND", 2))[0],
        lambda *t: dense(*t, pack.mask()),
        *qkv(82, 88),
    )
    assert routes.ATTENTION == {"npu_fusion_attention TND": 2}


def test_more_samples_than_one_launch_takes():
    lengths = [1, 0, 2] * 520
    check_pack(Pack(lengths, lengths, True), heads=(1, 1))
    assert routes.ATTENTION == {"npu_fusion_attention TND": 2}


@pytest.mark.parametrize(
    ("heads", "size", "dtype"), [((257, 1), 4, torch.float32), ((1, 1), 520, torch.float32), ((2, 1), 4, torch.float64)]
)
def test_beyond_the_operators_limits(heads, size, dtype):
    check_pack(Pack([3, 2], [3, 4], True), heads, (size, size), dtype=dtype)
    assert routes.ATTENTION == {"chunked": 1}


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_rows_past_the_last_boundary_are_zero_and_harm_nothing(softcap):
    visible = torch.block_diag(packed_mask([4, 3], [4, 3], True), torch.zeros(2, 2, dtype=torch.bool))
    poison = torch.tensor([0.0] * 7 + [torch.nan] * 2).view(9, 1, 1).npu()
    compare(
        lambda *t: fused_attention(*(x + poison for x in t), cu_seqlens=[0, 4, 7], causal=True, softcap=softcap),
        lambda *t: dense(*t, visible, softcap=softcap),
        *qkv(9),
    )
