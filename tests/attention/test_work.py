"""The work that is handed to the card: launches, pairs and reads."""

import gc

import pytest
import torch

from attention_cases import Pack
from dense_attention import band, boundaries, dense, in_one_pass, qkv, tensors
from npu_compat.attention import fused_attention
from npu_compat.core import routes
from npu_compat.emulator import counters
from support import close

LENGTHS = [90, 40, 130, 25, 70]
IMAGES = ((5, 25), (30, 50), (55, 75), (92, 124), (135, 175), (180, 220), (225, 255), (290, 350))


def work(call):
    counters().reset()
    call()
    return counters()


@pytest.mark.parametrize(("spans", "sees"), [((), "prefix"), (IMAGES, "prefix"), (IMAGES, "itself")])
@pytest.mark.parametrize("window", [None, (16, 0)])
def test_only_the_pairs_that_count_are_visited(spans, sees, window):
    pack, inputs = Pack(LENGTHS, LENGTHS, True, window, spans, sees), tensors(qkv(sum(LENGTHS)))
    done = work(lambda: fused_attention(*inputs, **pack.arguments()))
    assert len(done.launches) == (2 if spans else 1)
    assert sum(pairs for _, _, pairs in done.launches) == pack.mask().sum()
    assert done.calls["host_sync"] == 0


def test_later_layers_send_nothing_new_to_the_card():
    inputs, ends = tensors(qkv(sum(LENGTHS))), boundaries(LENGTHS, "npu")
    spans = torch.tensor(IMAGES, device="npu")

    def layer():
        fused_attention(*inputs, cu_seqlens=ends, causal=True, spans=spans)

    def two_layers():
        assert work(layer).calls["host_sync"] == 2
        return work(layer)

    later = in_one_pass(two_layers)
    assert (later.calls["host_sync"], later.calls["copy_"]) == (0, 0)


def test_caches_do_not_grow_with_the_number_of_shapes():
    q = torch.zeros(400, 1, 16, device="npu")

    def live_tensors_after(lengths):
        for n in lengths:
            fused_attention(q, q, q, cu_seqlens=boundaries([3, 2], "npu"), causal=True, spans=[(1, 3)])
            fused_attention(q[:n], q[:n], q[:n], cu_seqlens=[0, 4], causal=True, spans=[(1, 3)])
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    assert live_tensors_after(range(10, 30)) >= live_tensors_after(range(30, 90))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("window", [None, (4, 0)])
def test_decoding_a_batch_takes_the_inference_operator(window, masked):
    inputs = tensors(qkv(1, 11, batch=[2]))
    visible = (torch.arange(11) >= torch.tensor([3, 11])[:, None] * masked).view(2, 1, 1, 11)
    mask = visible.npu() if masked else None
    out = fused_attention(*(t.transpose(1, 2) for t in inputs), causal=True, window=window, mask=mask)
    close(out.transpose(1, 2), dense(*(t.cpu().double() for t in inputs), visible & band(1, 11, True, window)), 1e-2)
    assert dict(routes.ATTENTION) == {"npu_fused_infer_attention_score BNSD": 1}


@pytest.mark.parametrize("k_lengths", [[7], [6, 6, 6], [9, 2, 5]])
@pytest.mark.parametrize("window", [None, (3, 0)])
def test_decoding_a_pack_takes_the_inference_operator(k_lengths, window):
    pack = Pack([1] * len(k_lengths), k_lengths, True, window)
    inputs = tensors(qkv(len(k_lengths), sum(k_lengths)))
    close(fused_attention(*inputs, **pack.arguments()), dense(*(t.cpu().double() for t in inputs), pack.mask()), 1e-2)
    assert dict(routes.ATTENTION) == {"npu_fused_infer_attention_score BSND": 1}


def test_one_query_that_needs_a_gradient_takes_the_training_operator():
    q, k, v = (t.transpose(1, 2) for t in tensors(qkv(1, 5, batch=[2])))
    fused_attention(q, k, v.requires_grad_()).sum().backward()
    assert v.grad.abs().sum() > 0
    assert dict(routes.ATTENTION) == {"npu_fusion_attention BNSD": 1}
