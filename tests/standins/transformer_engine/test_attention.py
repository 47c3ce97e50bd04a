"""Attention and the rotary embedding on one card, against each sample alone. Context parallelism needs two."""

import itertools

import pytest
import torch
import transformer_engine.pytorch as te
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional
from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb
from transformer_engine_torch import thd_get_partitioned_indices

from gradient_check import on_both, same_with_gradients
from npu_compat.emulator import counters
from te_reference import attention, rotated

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
UNPADDED = ["no_mask", "causal", "causal_bottom_right"]
PADDED = ["padding", "padding_causal", "padding_causal_bottom_right"]


def boundaries(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).cuda()


def window_for(mask_type, left):
    return None if left is None else (left, 0 if "causal" in mask_type else 1)


def padded(rows, length):
    return functional.pad(rows, (0, 0, 0, length - len(rows)))


@settings(max_examples=60)
@given(
    mask_type=st.sampled_from([*UNPADDED, *PADDED, "arbitrary"]),
    layout=st.sampled_from(["sbhd", "bshd"]),
    keys=st.sampled_from([6, 6, 4, 9]),
    left=st.none() | st.integers(0, 3),
    bias_type=st.sampled_from(["no_bias", "no_bias", "pre_scale_bias", "post_scale_bias"]),
    softmax_type=st.sampled_from(["vanilla", "vanilla", "learnable"]),
    by_lengths=st.booleans(),
    dtype=DTYPES,
)
def test_a_batch(mask_type, layout, keys, left, bias_type, softmax_type, by_lengths, dtype):
    torch.manual_seed(0)
    shapes = (2, 6, 4, 16), (2, keys, 2, 16), (2, keys, 2, 16), (1, 4, 6, keys)
    ours, (q, k, v, bias) = on_both(*map(torch.randn, shapes), dtype=dtype)
    layer = te.DotProductAttention(4, 16, 2, qkv_format=layout, softmax_type=softmax_type)
    sinks = torch.zeros(4, dtype=torch.float64, requires_grad=True) if softmax_type == "learnable" else None
    lengths = [(6, 3), (keys, 3 if keys == 6 else 2)] if mask_type in PADDED else [(6, 6), (keys, keys)]
    hidden = torch.rand(2, 1, 6, keys) < 0.3
    options = {"attention_mask": hidden.cuda()}  # The causal types must pass over it.
    if mask_type in PADDED and by_lengths:
        options = {"cu_seqlens_q": boundaries(lengths[0]), "cu_seqlens_kv": boundaries(lengths[1])}
    elif mask_type in PADDED:
        masks = [(torch.arange(each[0]) >= torch.tensor(each)[:, None])[:, None, None].cuda() for each in lengths]
        options = {"attention_mask": masks[0] if keys == 6 else tuple(masks)}
    window, factor = (
        window_for(mask_type, left),
        {"no_bias": 0, "pre_scale_bias": 0.25, "post_scale_bias": 1}[bias_type],
    )
    rows = []
    for row, (m, n) in enumerate(zip(*lengths, strict=True)):
        extras = factor * bias[0, :, :m, :n], hidden[row, 0] if mask_type == "arbitrary" else None, sinks
        rows.append(padded(attention(q[row, :m], k[row, :n], v[row, :n], mask_type, window, *extras), 6))
    axis = layout.index("b")
    options |= {"core_attention_bias_type": bias_type, "core_attention_bias": ours[3] if factor else None}
    inputs = [each.transpose(0, axis).contiguous() for each in ours[:3]]
    actual = layer(*inputs, attn_mask_type=mask_type, window_size=window, **options)
    assert actual.is_contiguous()
    theirs = [q, k, v, bias, *([] if sinks is None else [sinks])]
    same_with_gradients(actual, torch.stack(rows, axis), [*ours, *layer.parameters()], theirs)


@settings(max_examples=30)
@given(
    mask_type=st.sampled_from(PADDED),
    samples=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=3),
    left=st.none() | st.integers(0, 3),
    dtype=DTYPES,
)
def test_packed_samples_with_padding_between_them(mask_type, samples, left, dtype):
    torch.manual_seed(0)
    lengths = [(length, length + more_keys) for length, more_keys, _ in samples]
    room = [(length + gap, length + more_keys + gap) for length, more_keys, gap in samples]
    (q_lengths, k_lengths), (q_room, k_room) = zip(*lengths, strict=True), zip(*room, strict=True)
    assume(any(q_lengths))
    shapes = (sum(q_room), 4, 16), (sum(k_room), 2, 16), (sum(k_room), 2, 16)
    ours, (q, k, v) = on_both(*map(torch.randn, shapes), dtype=dtype)
    window, parts = (
        window_for(mask_type, left),
        zip(q.split(q_room), k.split(k_room), v.split(k_room), lengths, strict=True),
    )
    expected = [padded(attention(a[:m], b[:n], c[:n], mask_type, window), len(a)) for a, b, c, (m, n) in parts]
    layer = te.DotProductAttention(4, 16, 2, attn_mask_type=mask_type, window_size=window)
    actual = layer(*ours, None, "thd", *map(boundaries, (q_lengths, k_lengths, q_room, k_room)))
    same_with_gradients(actual, torch.cat(expected), ours, (q, k, v))


def test_alibi_has_its_papers_slopes():
    ours, (q, k, v) = on_both(*torch.randn(3, 5, 1, 6, 16))
    slopes = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8])
    bias = -slopes[:, None, None] * (torch.arange(5)[:, None] - torch.arange(5))
    actual = te.DotProductAttention(6, 16)(*ours, core_attention_bias_type="alibi")
    same_with_gradients(actual, attention(q[:, 0], k[:, 0], v[:, 0], bias=bias)[:, None], ours, (q, k, v))


def test_dropout_draws_from_the_tracker_also_when_recomputed():
    tracker, gradients = te.CudaRNGStatesTracker(), []
    x = torch.randn(8, 2, 2, 16).cuda().requires_grad_()
    for is_recomputed in False, True:
        tracker.reset()
        tracker.add("model-parallel-rng", 3)
        layer, state = (
            te.DotProductAttention(2, 16, 2, 0.5, get_rng_state_tracker=lambda: tracker),
            torch.cuda.get_rng_state(),
        )
        out = layer(x, x, x, checkpoint_core_attention=is_recomputed)
        gradients += torch.autograd.grad(out.square().sum(), x)
        assert torch.equal(state, torch.cuda.get_rng_state()) and not torch.allclose(out, layer.eval()(x, x, x))
    torch.testing.assert_close(*gradients)


def test_causal_attention_and_the_rotation_are_one_launch_each_and_no_wait():
    x, angles = torch.randn(8, 2, 4, 16).bfloat16().cuda(), te.RotaryPositionEmbedding(16)(8)
    counters().reset()
    te.DotProductAttention(4, 16)(apply_rotary_pos_emb(x, angles, fused=True), x, x)
    calls = counters().calls
    assert (calls["npu_fusion_attention"], calls["npu_rotary_mul"], calls.get("host_sync", 0)) == (1, 1, 0)


@given(
    layout=st.sampled_from(["sbhd", "bshd", "thd"]),
    width=st.sampled_from([8, 16]),
    interleaved=st.booleans(),
    fused=st.booleans(),
    place=st.sampled_from([(1, 0, None), (1, 0, [3, 1]), (2, 0, None), (2, 1, None)]),
    heads=st.sampled_from([1, 3]),
    dtype=DTYPES,
)
def test_the_rotary_embedding(layout, width, interleaved, fused, place, heads, dtype):
    torch.manual_seed(0)
    ranks, rank, starts = place
    positions = torch.arange(4) if ranks == 1 else torch.tensor([[0, 1, 6, 7], [2, 3, 4, 5]][rank])
    (x,), (wide,) = on_both(torch.randn(2, 4, heads, 16), dtype=dtype)
    rows = [
        rotated(row, positions + start, width, interleaved) for row, start in zip(wide, starts or (0, 0), strict=True)
    ]
    arranged = {"sbhd": lambda t: t.transpose(0, 1), "bshd": lambda t: t, "thd": lambda t: t.flatten(0, 1)}[layout]
    angles = te.RotaryPositionEmbedding(16, width / 16, interleaved=interleaved)(8)
    options = starts and torch.tensor(starts).int().cuda(), interleaved, fused, boundaries([4 * ranks] * 2), ranks, rank
    actual = apply_rotary_pos_emb(arranged(x), angles, layout, *options)
    same_with_gradients(actual, arranged(torch.stack(rows)), [x], [wide])


def test_each_rank_takes_two_chunks_of_each_packed_sample():
    shares = [thd_get_partitioned_indices(boundaries([8, 4]), 12, 2, rank).tolist() for rank in (0, 1)]
    assert shares == [[0, 1, 6, 7, 8, 11], [2, 3, 4, 5, 9, 10]]
    with pytest.raises(ValueError, match="multiple of 4 tokens"):
        thd_get_partitioned_indices(boundaries([6]), 6, 2, 0)


def test_bad_input_is_named():
    x, layer = torch.randn(6, 2, 16).cuda(), te.DotProductAttention(2, 16, qkv_format="thd", attn_mask_type="padding")
    with pytest.raises(ValueError, match="needs cu_seqlens_q"):
        layer(x, x, x)
    with pytest.raises(ValueError, match="cu_seqlens_q ends at 9"):
        layer(x, x, x, cu_seqlens_q=boundaries([9]), cu_seqlens_kv=boundaries([6]))
    with pytest.raises(ValueError, match="angles for only 4"):
        apply_rotary_pos_emb(x, te.RotaryPositionEmbedding(16)(4), "thd", cu_seqlens=boundaries([6]))
