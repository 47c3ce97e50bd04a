"""Recognising a dense mask, against attention under that mask."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_cases import packs
from dense_attention import dense, in_one_pass
from npu_compat.attention import checks, dense_masks
from npu_compat.attention.key_ranges import Shape
from npu_compat.emulator import counters
from support import close


def additive(visible):
    return torch.zeros(visible.shape).masked_fill(~visible, torch.finfo(torch.float32).min)


@settings(max_examples=60)
@given(packs(with_spans=True) | packs(with_spans=False), st.integers(0, 99), st.sampled_from([0.0, 0.5]))
def test_a_recognised_mask_gives_the_same_attention(pack, seed, softcap):
    generator = torch.Generator().manual_seed(seed)
    queries, keys = pack.mask().shape
    is_padded = seed % 2 == 1
    visible = pack.mask() & (torch.rand(2, 1, 1, keys, generator=generator) >= is_padded * 0.2)
    found = dense_masks.recognise((additive(visible) if seed % 3 else visible).npu(), Shape(2, queries, keys))
    if not visible.any():
        return
    assert found.only_hides and found.has_fully_masked_rows == (not visible.any(-1).all())
    if not pack.spans and not is_padded:
        assert found.prepared is not None, "samples under one band must be recognised"
    if found.prepared is not None:
        assert torch.equal(found.prepared.visible(torch.device("npu")).cpu(), visible)
        host = [torch.randn(2, n, 2, 8, generator=generator) for n in (queries, keys, keys)]
        q, k, v = (tensor.npu().transpose(1, 2) for tensor in host)
        out, lse = found.prepared.attend(q, k, v, checks.scoring(q, "BNSD", 2, softcap=softcap), with_lse=True)
        close(out, dense(*(tensor.double() for tensor in host), visible, softcap=softcap))
        scores = (q @ k.mT).cpu() / 8**0.5
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        expected = scores.masked_fill(~visible, -torch.inf).logsumexp(-1).nan_to_num(neginf=torch.inf)
        torch.testing.assert_close(lse.cpu(), expected, atol=1e-4, rtol=1e-4)


PLACE = torch.arange(8)
CAUSAL = PLACE[:, None] >= PLACE


@pytest.mark.parametrize(
    ("visible", "is_regular"),
    [
        (CAUSAL, True),
        (PLACE[None] < 5, True),
        (CAUSAL & (PLACE >= 3), True),
        (CAUSAL & (PLACE[:, None] // 4 == PLACE // 4), True),
        (CAUSAL | (PLACE < 3), True),
        ((PLACE[:, None] - PLACE) % 2 == 0, False),
        (torch.stack([CAUSAL, CAUSAL.T]), False),
    ],
)
def test_what_is_regular_is_found_with_one_read(visible, is_regular):
    mask = additive(visible[(None,) * (4 - visible.dim())]).npu()
    counters().reset()
    found = in_one_pass(lambda: [dense_masks.recognise(mask[..., :8], Shape(2, 8, 8)) for _ in range(3)])[-1]
    assert counters().calls["host_sync"] == 1
    assert (found.prepared is not None) == is_regular
    mask[..., 0] = 0.5
    assert not dense_masks.recognise(mask[..., :8], Shape(2, 8, 8)).only_hides
