"""FlopCounterMode counts fused attention as it counts CUDA's, whose formulas run here on meta tensors."""

import pytest
import torch
import torch.nn.functional as F
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from torch.utils.flop_counter import FlopCounterMode

from dense_attention import boundaries


def counted(attend, *shapes, device="cuda", backward=True):
    inputs = [torch.ones(shape, device=device, dtype=torch.bfloat16, requires_grad=backward) for shape in shapes]
    with FlopCounterMode(display=False) as counter:
        out = attend(*inputs)
        if backward:
            out.sum().backward()
    return counter.get_total_flops()


def on_cuda(batch, queries, keys, value_size=32, backward=True):
    def attend(*inputs):
        return torch.ops.aten._scaled_dot_product_efficient_attention(*inputs, None, True)[0]

    shapes = (batch, 4, queries, 32), (batch, 4, keys, 32), (batch, 4, keys, value_size)
    flops = counted(attend, *shapes, device="meta", backward=backward)
    assert flops
    return flops


CAUSAL = torch.ones(8, 12, dtype=torch.bool).tril(4)


@pytest.mark.parametrize("mask", [None, CAUSAL, CAUSAL.float().log()])
@pytest.mark.parametrize("value_size", [32, 16])
@pytest.mark.parametrize("backward", [False, True])
def test_sdpa(mask, value_size, backward):
    def attend(*inputs):
        given = None if mask is None else mask.cuda()
        return F.scaled_dot_product_attention(*inputs, given, is_causal=mask is None, enable_gqa=True)

    shapes = (2, 4, 8, 32), (2, 2, 12, 32), (2, 2, 12, value_size)
    assert counted(attend, *shapes, backward=backward) == on_cuda(2, 8, 12, value_size, backward)


def test_flash_attn():
    assert counted(flash_attn_func, (2, 8, 4, 32), (2, 12, 2, 32), (2, 12, 2, 32)) == on_cuda(2, 8, 12)


def test_packed_samples():
    ends = boundaries([3, 5], "cuda"), boundaries([7, 5], "cuda")
    flops = counted(lambda *inputs: flash_attn_varlen_func(*inputs, *ends, 5, 7), (8, 4, 32), (12, 2, 32), (12, 2, 32))
    assert flops == on_cuda(1, 3, 7) + on_cuda(1, 5, 5)


def test_decoding():
    def attend(*inputs):
        return flash_attn_with_kvcache(*inputs, cache_seqlens=torch.tensor([3, 9], dtype=torch.int32, device="cuda"))

    flops = counted(attend, (2, 1, 4, 32), (2, 16, 2, 32), (2, 16, 2, 32), backward=False)
    assert flops == on_cuda(1, 1, 3 + 9, backward=False)
