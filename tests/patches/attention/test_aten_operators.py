"""ATen's CUDA attention operators on the NPU. Their meta kernels give the shapes that CUDA returns."""

import importlib.util
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dense_attention import band, boundaries, compare, dense, packed_mask, qkv, scores, tensors
from npu_compat.emulator import counters
from support import JOBS, close, torchrun

pytestmark = pytest.mark.filterwarnings("ignore::npu_compat.FallbackWarning")
aten = torch.ops.aten
LENGTHS = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=3)


def swapped(*tensors):
    return [tensor.transpose(1, 2) for tensor in tensors]


def expected_lse(q, k, visible, masked_rows, **options):
    logits = scores(q.detach().cpu().double(), k.detach().cpu().double(), **options).masked_fill(~visible, -math.inf)
    return logits.logsumexp(-1).masked_fill(~visible.any(-1), masked_rows)


def same_shapes_as_meta(operator, *args):
    metas = operator(*(arg.to("meta") if torch.is_tensor(arg) else arg for arg in args))
    results = operator(*args)
    assert [(each.shape, each.dtype) for each in results[:2]] == [(each.shape, each.dtype) for each in metas[:2]]
    return results


@given(st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_flash(queries, keys, causal):
    visible = band(queries, keys, causal)

    def actual(q, k, v):
        out, lse, *_ = same_shapes_as_meta(aten._scaled_dot_product_flash_attention, *swapped(q, k, v), 0.0, causal)
        close(lse, expected_lse(q, k, visible, math.inf))
        return out.transpose(1, 2)

    compare(actual, lambda *inputs: dense(*inputs, visible), *qkv(queries, keys, batch=[2]))


@given(st.integers(1, 9), st.integers(1, 9), st.booleans(), st.booleans())
def test_efficient(queries, keys, causal, has_bias):
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(0 if causal else keys)

    def actual(q, k, v, bias=None):
        given = None if bias is None else bias.expand(2, -1, -1, -1)
        operator = aten._scaled_dot_product_efficient_attention
        out, lse, *_ = same_shapes_as_meta(operator, *swapped(q, k, v), given, True, 0.0, causal)
        added = 0.0 if bias is None else bias.detach().cpu()
        close(lse[..., :queries], expected_lse(q, k, visible, 0, bias=added))
        return out.transpose(1, 2)

    shapes = [*qkv(queries, keys, value_size=24, batch=[2]), *[(1, 4, queries, keys)] * has_bias]
    compare(actual, lambda q, k, v, bias=0.0: dense(q, k, v, visible, bias=bias), *shapes)


@given(st.integers(1, 9), st.integers(1, 9), st.booleans(), st.booleans())
def test_cudnn(queries, keys, causal, has_bias):
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(0 if causal else keys)
    bias = torch.linspace(-1, 1, queries * keys).view(1, 1, queries, keys) * has_bias

    def actual(q, k, v):
        arguments = (*swapped(q, k, v), bias.cuda() if has_bias else None, True, 0.0, causal)
        out, lse, *_ = same_shapes_as_meta(aten._scaled_dot_product_cudnn_attention, *arguments)
        close(lse.flatten(2), expected_lse(q, k, visible, 0, bias=bias))
        return out.transpose(1, 2)

    compare(actual, lambda *inputs: dense(*inputs, visible, bias=bias), *qkv(queries, keys, batch=[2]))


@given(LENGTHS, st.sampled_from([(-1, -1), (-1, 0), (2, 0), (1, 2)]))
def test_packed_flash(lengths, window):
    q_lengths, k_lengths = zip(*lengths, strict=True)
    visible = packed_mask(q_lengths, k_lengths, window=window)

    def actual(q, k, v):
        ends = boundaries(q_lengths, "cuda"), boundaries(k_lengths, "cuda")
        sizes = {"window_size_left": window[0], "window_size_right": window[1]}
        out, lse, *_ = aten._flash_attention_forward(q, k, v, *ends, 6, 6, 0.0, False, False, **sizes)
        close(lse, expected_lse(q, k, visible, math.inf))
        return out

    compare(actual, lambda *inputs: dense(*inputs, visible), *qkv(sum(q_lengths), sum(k_lengths)))


@given(LENGTHS, st.integers(0, 2))
def test_packed_efficient(lengths, mask_type):
    q_lengths, k_lengths = zip(*lengths, strict=True)
    diagonals = [(keys, 0, keys - queries)[mask_type] for queries, keys in lengths]
    visible = torch.block_diag(*(torch.ones(size).tril(n) for size, n in zip(lengths, diagonals, strict=True))).bool()

    def actual(q, k, v):
        ends = boundaries(q_lengths, "cuda"), boundaries(k_lengths, "cuda")
        out, lse, *_ = aten._efficient_attention_forward(q, k, v, None, *ends, 6, 6, 0.0, mask_type, True)
        assert lse.shape == (len(lengths), 4, 32)
        close(torch.cat([lse[n, :, :size] for n, size in enumerate(q_lengths)], 1), expected_lse(q, k, visible, 0)[0])
        return out

    compare(actual, lambda *inputs: dense(*inputs, visible), *qkv(sum(q_lengths), sum(k_lengths), batch=[1]))


@pytest.mark.parametrize("efficient", [False, True])
def test_backward_drops_the_weights_that_forward_dropped(efficient):
    def attend(q, k, v):
        if efficient:
            return aten._scaled_dot_product_efficient_attention(*swapped(q, k, v), None, True, 0.4)[0].transpose(1, 2)
        return aten._scaled_dot_product_flash_attention(*swapped(q, k, v), 0.4)[0].transpose(1, 2)

    shapes = qkv(16, batch=[1])
    q, k, v = tensors(shapes, torch.float32)
    torch.manual_seed(3)
    kept = attend(q, k, torch.eye(16).cuda()[None, :, None].expand_as(v)).transpose(1, 2).cpu() != 0
    after_forward = torch.cuda.get_rng_state()
    torch.manual_seed(3)
    compare(attend, lambda *inputs: dense(*inputs, band(16, 16), factors=kept / 0.6), *shapes)
    assert 0.5 < kept.float().mean() < 0.7 and torch.equal(torch.cuda.get_rng_state(), after_forward)


def test_backward_without_a_log_sum_exp_says_so():
    q = torch.randn(1, 2, 4, 16, device="cuda", requires_grad=True)
    with pytest.raises(ValueError, match="compute_log_sumexp=True"):
        aten._scaled_dot_product_efficient_attention(q, q, q, None, False)[0].sum().backward()


if importlib.util.find_spec("torch.nn.attention.varlen"):
    varlen = importlib.import_module("torch.nn.attention.varlen")
    HAS_WINDOWS = hasattr(varlen, "varlen_attn_out")

    def test_varlen_attn_is_one_launch_each_way():
        ends, causal = boundaries([5, 9], "cuda"), {"window_size": (-1, 0)} if HAS_WINDOWS else {"is_causal": True}
        counters().reset()
        compare(
            lambda *inputs: varlen.varlen_attn(*inputs, ends, ends, 9, 9, **causal),
            lambda *inputs: dense(*inputs, packed_mask([5, 9], [5, 9], True)),
            *qkv(14, heads=(2, 2)),
            dtype=torch.bfloat16,
        )
        assert counters().calls["npu_fusion_attention"] == counters().calls["npu_fusion_attention_grad"] == 1

    if HAS_WINDOWS:

        @torch.inference_mode()
        def test_varlen_attn_over_a_cache():
            q, k, v = tensors(qkv(3, 16), torch.float32)
            ends, used = boundaries([1, 2], "cuda"), torch.tensor([5, 3], dtype=torch.int32).cuda()
            keys = [*range(5), *range(8, 11)]
            expected = dense(*(t.cpu().double() for t in (q, k[keys], v[keys])), packed_mask([1, 2], [5, 3], True))
            options = {"window_size": (-1, 0), "enable_gqa": True, "seqused_k": used}
            close(varlen.varlen_attn(q, k, v, ends, boundaries([8, 8], "cuda"), 2, 8, **options), expected)
            pages, table = [t.view(4, 4, 2, 16).flip(0) for t in (k, v)], torch.tensor([[3, 2], [1, 0]]).int().cuda()
            out = torch.empty_like(q)
            varlen.varlen_attn_out(out, q, *pages, ends, None, 2, 8, block_table=table, **options)
            close(out, expected)


def test_context_and_tensor_parallelism_on_two_cards():
    """It is not marked "ranks", so that every stack runs it: only torch_npu 2.13 has a ring attention of its own."""
    torchrun(JOBS / "parallel_attention.py")
