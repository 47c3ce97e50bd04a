"""Bad input raises a ValueError that names the argument, before any launch."""

import pytest
import torch

from npu_compat.attention import fused_attention
from npu_compat.core import routes


def zeros(*shape, dtype=torch.float16, device="npu"):
    return torch.zeros(shape, dtype=dtype, device=device)


PACKED = [
    ("cu_seqlens must not decrease", lambda: {"cu_seqlens": [0, 5, 3, 8]}),
    ("cu_seqlens ends at 9", lambda: {"cu_seqlens": torch.tensor([0, 4, 9], device="npu")}),
    ("cu_seqlens must start with 0", lambda: {"cu_seqlens": [4, 8]}),
    ("cu_seqlens must start with 0", lambda: {"cu_seqlens": []}),
    ("cu_seqlens must have dtype", lambda: {"cu_seqlens": torch.tensor([0.0, 8.0])}),
    ("cu_seqlens must have one dimension", lambda: {"cu_seqlens": torch.tensor([[0, 8]])}),
    ("cu_seqlens must be a tensor or", lambda: {"cu_seqlens": [0, 4.5, 8]}),
    ("need cu_seqlens", lambda: {"cu_seqlens": None}),
    ("cu_seqlens_k has 1", lambda: {"cu_seqlens_k": [0, 8]}),
    ("cu_seqlens_k ends at 12", lambda: {"cu_seqlens_k": [0, 4, 12]}),
    ("spans must not overlap", lambda: {"spans": [(1, 3), (0, 2)]}),
    ("spans .* crosses", lambda: {"spans": [(3, 6)]}),
    ("spans .* not a range", lambda: {"spans": [(6, 9)]}),
    ("spans .* not a range", lambda: {"spans": [(3, 1)]}),
    ("spans .* before the first key", lambda: {"spans": [(0, 3)], "cu_seqlens_k": [0, 2, 8]}),
    ("spans must be a list", lambda: {"spans": [1, 3]}),
    ("span_sees", lambda: {"span_sees": "all"}),
    ("k has dtype", lambda: {"k": zeros(8, 2, 16, dtype=torch.bfloat16)}),
    ("q must have a floating", lambda: {"q": zeros(8, 4, 16, dtype=torch.int32)}),
    ("v is on device cpu", lambda: {"v": zeros(8, 2, 16, device="cpu")}),
    ("k is on device npu:1", lambda: {"k": zeros(8, 2, 16, device="npu:1")}),
    ("heads of k and v must divide", lambda: {"q": zeros(8, 3, 16)}),
    ("head sizes", lambda: {"q": zeros(8, 4, 8)}),
    ("only their head sizes", lambda: {"v": zeros(7, 2, 16)}),
    (r"q must be \[T, N, D\]", lambda: {"q": zeros(1, 8, 4, 16)}),
    ("window", lambda: {"window": 4}),
    ("window", lambda: {"window": (-2, 0)}),
    ("dropout", lambda: {"dropout": 1.0}),
    ("scale", lambda: {"scale": float("nan")}),
    ("scale", lambda: {"scale": torch.ones((), requires_grad=True)}),
    ("softcap", lambda: {"softcap": -1}),
    ("alibi_slopes", lambda: {"alibi_slopes": zeros(3, 4)}),
    ("sinks", lambda: {"sinks": zeros(2)}),
    ("sinks is on device", lambda: {"sinks": zeros(4, device="cpu")}),
    ("mask", lambda: {"mask": zeros(8, 8)}),
]
BATCHED = [
    ("spans must hold one list", lambda: {"spans": [[(0, 2)]]}),
    (r"spans\[0\] must be a list", lambda: {"spans": [(0, 2), (3, 5)]}),
    (r"spans\[0\] .* not a range", lambda: {"spans": [[(6, 10)], []]}),
    ("k has batch size", lambda: {"k": zeros(1, 2, 8, 16), "v": zeros(1, 2, 8, 16)}),
    ("mask .* broadcast", lambda: {"mask": zeros(3, 1, 8, 8)}),
    ("mask must be bool", lambda: {"mask": zeros(8, 8, dtype=torch.int64)}),
]


@pytest.mark.parametrize(("message", "change"), PACKED)
def test_packed(message, change):
    good = {"q": zeros(8, 4, 16), "k": zeros(8, 2, 16), "v": zeros(8, 2, 16), "cu_seqlens": [0, 4, 8]}
    with pytest.raises(ValueError, match=message):
        fused_attention(**{**good, **change()})
    assert not routes.ATTENTION


@pytest.mark.parametrize(("message", "change"), BATCHED)
def test_batched(message, change):
    good = {"q": zeros(2, 4, 8, 16), "k": zeros(2, 2, 8, 16), "v": zeros(2, 2, 8, 16)}
    with pytest.raises(ValueError, match=message):
        fused_attention(**{**good, **change()})
    assert not routes.ATTENTION
