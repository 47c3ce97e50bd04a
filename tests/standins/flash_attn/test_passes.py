"""The separate forward and backward passes, as ring attention uses them, and the helpers that projects import."""

import math

import pytest
import torch
from flash_attn import bert_padding
from flash_attn import flash_attn_interface as interface
from flash_attn.utils.distributed import get_dim_for_local_rank
from hypothesis import given
from hypothesis import strategies as st

from attention_cases import WINDOWS
from dense_attention import band, boundaries, dense, packed_alibi, packed_mask, qkv, tensors
from support import close

pytestmark = pytest.mark.filterwarnings("ignore::npu_compat.FallbackWarning")


def expected(inputs, grad, visible, **options):
    host = [tensor.cpu().double().requires_grad_() for tensor in inputs]
    out = dense(*host, visible, **options)
    return out, *torch.autograd.grad(out, host, grad.cpu().double())


@pytest.mark.parametrize(("softcap", "dropout"), [(0.0, 0.0), (2.0, 0.0), (0.0, 0.25)])
def test_the_shares_of_two_blocks_of_keys_add_up(softcap, dropout):
    q, k, v, grad = tensors([*qkv(5, 32, batch=[2]), (2, 5, 4, 16)], torch.float32)
    options, blocks = (
        (dropout, None, False, -1, -1, softcap, None),
        list(zip(k.split(16, 1), v.split(16, 1), strict=True)),
    )
    identity = torch.eye(16).cuda()[None, :, None].expand(2, -1, 2, -1)
    torch.manual_seed(0)
    kept = [interface._flash_attn_forward(q, keys, identity, *options, False)[0] != 0 for keys, _ in blocks]
    torch.manual_seed(0)
    parts = [interface._wrapped_flash_attn_forward(q, *block, *options, False) for block in blocks]
    lse = torch.logaddexp(parts[0][1], parts[1][1])
    out = sum(part[0] * (part[1] - lse).exp().mT[..., None] for part in parts)
    shares = [[torch.empty_like(tensor) for tensor in (q, *block)] for block in blocks]
    for block, into, part, given_lse in zip(blocks, shares, parts, (lse, lse.mT), strict=True):
        interface._wrapped_flash_attn_backward(grad, q, *block, out, given_lse, *into, *options, False, part[3])
    dq, dk, dv = zip(*shares, strict=True)
    factors = torch.cat(kept, -1).transpose(1, 2).cpu() / (1 - dropout)
    wanted = expected((q, k, v), grad, band(5, 32), softcap=softcap, factors=factors)
    for actual, each in zip((out, sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)), wanted, strict=True):
        close(actual, each)


@given(st.lists(st.tuples(*[st.integers(0, 6)] * 2), max_size=3), st.booleans(), WINDOWS, st.booleans())
def test_varlen_passes(lengths, causal, window, has_alibi):
    q_lengths, k_lengths = zip((2, 2), *lengths, strict=True)
    q, k, v, grad = tensors([*qkv(sum(q_lengths), sum(k_lengths)), (sum(q_lengths), 4, 16)], torch.float32)
    slopes = torch.tensor([0.5, 0.25, 0.125, 1.0])
    ends = boundaries(q_lengths, "cuda"), boundaries(k_lengths, "cuda")
    options = (*ends, 6, 6, 0.0, 0.3, causal, *(window or (-1, -1)), 0.0, slopes.cuda() if has_alibi else None)
    out, lse, _, state = interface._flash_attn_varlen_forward(q, k, v, *options)
    into = [torch.full_like(tensor, math.nan) for tensor in (q, k, v)]
    interface._flash_attn_varlen_backward(grad, q, k, v, out, lse, *into, *options, False, state)
    bias = packed_alibi(slopes, q_lengths, k_lengths) if has_alibi else 0.0
    wanted = expected((q, k, v), grad, packed_mask(q_lengths, k_lengths, causal, window), scale=0.3, bias=bias)
    for actual, each in zip((out, *into), wanted, strict=True):
        close(actual, each)


def test_varlen_forward_over_part_of_the_keys():
    q, k, v = tensors(qkv(3, 16), torch.float32)
    ends, used, skipped = (torch.tensor(each).int().cuda() for each in ([0, 1, 3], [5, 7], [0, 2]))

    def attend(k, v, **options):
        return interface._flash_attn_varlen_forward(
            q, k, v, ends, boundaries([8, 8], "cuda"), 2, 8, 0.0, None, True, **options
        )

    def reference(first):
        keys = [*range(5), *range(8 + first, 15)]
        return expected((q, k[keys], v[keys]), q, packed_mask([1, 2], [5, 7 - first], True))[0]

    close(attend(k, v, seqused_k=used, leftpad_k=skipped)[0], reference(2))
    pages, table = [t.view(4, 4, 2, 16).flip(0) for t in (k, v)], torch.tensor([[3, 2], [1, 0]]).int().cuda()
    close(attend(*pages, seqused_k=used, block_table=table)[0], reference(0))
    with pytest.raises(ValueError, match="seqused_k"):
        attend(k, v, seqused_k=used + 2)


def test_backward_names_what_it_lacks():
    q = torch.randn(1, 4, 2, 16).cuda()
    given = (q, q, q, q, q, torch.zeros(1, 2, 4).cuda(), None, None, None)
    with pytest.raises(ValueError, match="needs the random state"):
        interface._flash_attn_backward(*given, 0.1, None, False, -1, -1, 0.0, None, False)
    with pytest.raises(ValueError, match=r"log-sum-exp must be \[1, 2, 4\]"):
        interface._flash_attn_backward(*given[:5], q[0], *given[6:], 0.0, None, False, -1, -1, 0.0, None, False)


def test_helpers_that_projects_import():
    x = torch.arange(6.0).view(3, 2).cuda()
    assert bert_padding.rearrange(x, "a b -> (b a)").tolist() == [0, 2, 4, 1, 3, 5]
    assert bert_padding.repeat(x[0], "a -> (a b)", b=2).tolist() == [0, 0, 1, 1]
    assert bert_padding.IndexFirstAxis.apply(x, torch.tensor([2]).cuda()).tolist() == [[4, 5]]
    assert [get_dim_for_local_rank(56, 3, rank, 8) for rank in range(3)] == [24, 16, 16]
