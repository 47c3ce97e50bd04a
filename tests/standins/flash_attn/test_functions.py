"""flash-attn's attention functions, against dense float64 attention."""

import flash_attn
import pytest
import torch
from flash_attn import flash_attn_func, flash_attn_varlen_func
from flash_attn.bert_padding import (
    index_first_axis_residual,
    pad_input,
    unpad_input,
    unpad_input_for_concatenated_sequences,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_cases import WINDOWS, packs
from dense_attention import ahead, band, boundaries, compare, dense, in_one_pass, packed_mask, qkv, scores, tensors
from npu_compat.core import routes
from npu_compat.emulator import counters
from support import close

pytestmark = pytest.mark.filterwarnings("ignore::npu_compat.core.routes.FallbackWarning")


def on_host(inputs):
    return [t.detach().cpu().double() for t in inputs]


def expected_lse(q, k, visible, **options):
    lse = scores(*on_host([q, k]), **options).masked_fill(~visible, -torch.inf).logsumexp(-1)
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def varlen(q, k, v, q_lengths, k_lengths, **options):
    ends = (boundaries(lengths, "cuda") for lengths in (q_lengths, k_lengths))
    return flash_attn_varlen_func(q, k, v, *ends, max(q_lengths), max(k_lengths), **options)


@given(st.integers(1, 12), st.integers(1, 12), st.booleans(), WINDOWS, st.sampled_from(["plain", "softcap", "alibi"]))
def test_batches_and_their_lse(queries, keys, causal, window, kind):
    slopes, visible = torch.tensor([0.5, 0.25, 0.125, 1.0]), band(queries, keys, causal, window)
    options = {"softmax_scale": 0.3, "causal": causal, "window_size": window or (-1, -1)}
    reference = {"scale": 0.3}
    if kind == "softcap":
        options["softcap"] = reference["softcap"] = 2.0
    if kind == "alibi":
        options["alibi_slopes"], reference["bias"] = slopes.cuda(), -slopes[:, None, None] * ahead(queries, keys).abs()

    def actual(q, k, v):
        out, lse, probabilities = flash_attn_func(q, k, v, **options, return_attn_probs=True)
        close(lse, expected_lse(q, k, visible, **reference))
        assert out.is_contiguous() and not lse.requires_grad and not probabilities.numel()
        return out

    compare(actual, lambda *t: dense(*t, visible, **reference), *qkv(queries, keys, batch=[2]), dtype=torch.float16)


@settings(max_examples=30)
@given(packs(with_spans=False))
def test_packs_and_their_lse(pack):
    def actual(q, k, v):
        options = {"causal": pack.causal, "window_size": pack.window or (-1, -1), "return_attn_probs": True}
        out, lse, _ = varlen(q, k, v, *pack[:2], **options)
        close(lse, expected_lse(q, k, pack.mask()))
        return out

    shapes = qkv(sum(pack.q_lengths), sum(pack.k_lengths), size=72)
    compare(actual, lambda *t: dense(*t, pack.mask()), *shapes, dtype=torch.float16)


def test_the_stacked_forms():
    ends, whole, apart = boundaries([2, 4], "cuda"), band(6, 6, True), packed_mask([2, 4], [2, 4], True)
    compare(
        lambda t: flash_attn.flash_attn_qkvpacked_func(t, causal=True),
        lambda t: dense(*t.unbind(2), whole),
        (2, 6, 3, 2, 8),
    )
    compare(
        lambda q, kv: flash_attn.flash_attn_kvpacked_func(q, kv, 0.0, None, True),
        lambda q, kv: dense(q, *kv.unbind(2), whole),
        *((2, 6, 4, 8), (2, 6, 2, 2, 8)),
    )
    compare(
        lambda t: flash_attn.flash_attn_varlen_qkvpacked_func(t, ends, 4, causal=True),
        lambda t: dense(*t.unbind(1), apart),
        (6, 3, 2, 8),
    )
    compare(
        lambda q, kv: flash_attn.flash_attn_varlen_kvpacked_func(q, kv, ends, ends, 4, 4, causal=True),
        lambda q, kv: dense(q, *kv.unbind(1), apart),
        *((6, 4, 8), (6, 2, 2, 8)),
    )


def test_paged_keys_in_a_pack():
    table = torch.tensor([[3, 0], [2, -1]], dtype=torch.int32)

    def in_order(pages):
        return torch.cat([pages[3], pages[0, :2], pages[2, :3]])

    compare(
        lambda *t: varlen(*t, [4, 2], [6, 3], causal=True, block_table=table.cuda()),
        lambda q, k, v: dense(q, in_order(k), in_order(v), packed_mask([4, 2], [6, 3], True)),
        *((6, 4, 8), (5, 4, 2, 8), (5, 4, 2, 8)),
    )


def test_returned_probabilities_tell_what_was_dropped():
    inputs, visible = tensors(qkv(9, 12, batch=[2]), torch.float32), band(9, 12, True)
    out, lse, signed = flash_attn_func(*inputs, 0.4, causal=True, return_attn_probs=True)
    assert signed.shape == (2, 4, 128, 128)
    signed = signed.cpu()[..., :9, :12]
    close(signed.abs(), scores(*on_host(inputs[:2])).masked_fill(~visible, -torch.inf).softmax(-1))
    close(out, dense(*on_host(inputs), visible, factors=(signed > 0) / 0.6))
    close(lse, expected_lse(*inputs[:2], visible))
    assert 0.3 < (signed < 0).sum() / (8 * visible.sum()) < 0.5


def test_each_boundary_tensor_is_read_once_for_all_layers():
    inputs, q_ends, k_ends = tensors(qkv(6, 9)), boundaries([2, 4], "cuda"), boundaries([4, 5], "cuda")
    longest = torch.tensor(5, device="cuda")
    counters().reset()
    in_one_pass(lambda: [flash_attn_varlen_func(*inputs, q_ends, k_ends, longest, longest) for _ in range(16)])
    assert counters().calls["host_sync"] == 2
    assert dict(routes.ATTENTION) == {"npu_fusion_attention TND": 16}


def test_a_last_span_that_lacks_one_token_is_cut_with_a_notice():
    ends = boundaries([3, 6], "cuda")
    with pytest.warns(routes.FallbackWarning, match="one token past"):
        compare(
            lambda *t: flash_attn_varlen_func(*t, ends, ends, 6, 6),
            lambda *t: dense(*t, packed_mask([3, 5], [3, 5])),
            *qkv(8),
        )


@pytest.mark.parametrize(("lengths", "longest", "causal"), [([3, 7], 7, False), ([3, 6], 6, True), ([3, 6], 5, False)])
def test_any_other_overshoot_is_refused(lengths, longest, causal):
    ends = boundaries(lengths, "cuda")
    with pytest.raises(ValueError, match="cu_seqlens_q ends at"):
        flash_attn_varlen_func(*tensors(qkv(8)), ends, ends, longest, longest, causal=causal)


def test_deterministic_is_not_dropped_in_silence():
    with pytest.warns(routes.FallbackWarning, match="use_deterministic_algorithms"):
        flash_attn_func(*(t.requires_grad_() for t in tensors(qkv(3, batch=[1]))), deterministic=True)


def test_autocast_leaves_half_inputs_as_they_are():
    inputs = tensors(qkv(3, batch=[1]))
    with torch.autocast("cuda", torch.bfloat16):
        assert flash_attn_func(*inputs).dtype == torch.float16
        assert flash_attn_func(inputs[0].float(), *inputs[1:]).dtype == torch.bfloat16


def test_padding_helpers():
    x = torch.randn(2, 4, 3, device="cuda", requires_grad=True)
    mask = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 0]], device="cuda")
    tokens, indices, ends, longest, used = unpad_input(x, mask)
    assert (indices.tolist(), ends.tolist(), longest, used.tolist()) == ([2, 3, 4, 5, 6], [0, 2, 5], 3, [2, 3])
    assert ends.dtype == used.dtype == torch.int32
    padded = pad_input(tokens, indices, 2, 4)
    close(padded, x * mask[..., None], 0)
    close(torch.autograd.grad(padded.sum(), x)[0], mask[..., None].expand_as(x), 0)
    _, _, ends, longest, used = unpad_input(x, mask, torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]], device="cuda"))
    assert (ends.tolist(), longest, used.tolist()) == ([0, 2, 6], 4, [2, 3])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]], device="cuda")
    _, indices, ends, longest = unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), ends.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    picked, residual = index_first_axis_residual(x, torch.tensor([1], device="cuda"))
    assert torch.autograd.grad(picked.sum() + residual.sum(), x)[0][:, 0, 0].tolist() == [1, 2]
