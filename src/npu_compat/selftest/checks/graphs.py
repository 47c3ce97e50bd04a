"""A captured graph follows its inputs."""

from __future__ import annotations

import torch

from npu_compat.selftest.checks import dense
from npu_compat.selftest.checks.common import TOLERANCES, Setting, Yields, holds, measure, require_operator
from npu_compat.standins.flash_attn import flash_attn_with_kvcache


def replay(setting: Setting) -> Yields:
    """A capture runs nothing, and each replay runs once."""
    total, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total.add_(1)
    yield holds("the capture ran nothing", total.tolist() == [0] * 4)
    graph.replay()
    graph.replay()
    yield holds("each replay ran once", total.tolist() == [2] * 4)


def changing_lengths(setting: Setting) -> Yields:
    """A captured decoding step attends to the lengths of each replay."""
    require_operator("npu_fused_infer_attention_score")
    inputs, lengths = dense.inputs("BSND", 1, 64), torch.tensor([3, 40], dtype=torch.int32, device="cuda")
    q, k, v = (tensor.to("cuda") for tensor in inputs.values())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, softmax_scale=0.25)
    for label in ("first", "second"):
        lengths.add_(9)
        graph.replay()
        visible = torch.arange(64) < lengths.cpu().view(2, 1, 1, 1)
        expected = dense.attention("BSND", visible, scale=0.25)(*(tensor.double() for tensor in inputs.values()))
        yield measure(f"{label} replay", out, expected, TOLERANCES[q.dtype])
