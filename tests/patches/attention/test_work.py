"""The bounds on what torch's attention functions hand to the card, counted as the benchmark counts it."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from dense_attention import boundaries, packed_mask
from graph_support import captured
from support import REPOSITORY, close

pytestmark = pytest.mark.filterwarnings("ignore::npu_compat.FallbackWarning")
BENCHMARK = runpy.run_path(str(REPOSITORY / "benchmarks" / "attention_work.py"))
NOT_FUSED = ("sdpa, with a bias", "flex_attention, dilated")


@pytest.mark.parametrize("case", BENCHMARK["FUNCTIONS"])
def test_bounds(case):
    work = BENCHMARK["measure_function"](case, layers=3, stretch=1, heads=1)
    assert work.error < 1e-3
    assert work.reads <= (2 if "flex" in case else 1)
    if case not in NOT_FUSED:
        assert work.launches_per_layer == (2 if "prefix" in case else 1)
        assert 1 <= work.pairs_over_needed <= (1.35 if "bool" in case else 1.15)  # A short bool mask is not read.


def test_a_captured_graph_follows_its_masks():
    q, bounds, sample = torch.randn(1, 2, 8, 16), boundaries([3, 5], "cuda"), (torch.arange(8) >= 3).cuda()
    visible, added = torch.ones(8, 8, dtype=torch.bool).cuda(), torch.zeros(8, 8).cuda()
    block_mask = create_block_mask(lambda b, h, i, j: sample[i] == sample[j], None, None, 8, 8, device="cuda")

    def layers(q):
        packed = q[0].transpose(0, 1)
        varlen = torch.ops.aten._flash_attention_forward(*[packed] * 3, bounds, bounds, 8, 8, 0.0, False, False)[0]
        outs = [F.scaled_dot_product_attention(q, q, q, mask) for mask in (visible, added)]
        return [*outs, flex_attention(q, q, q, block_mask=block_mask), varlen.transpose(0, 1)[None]]

    on_card = q.cuda()
    layers(on_card)
    graph, outs = captured(layers, on_card)
    wanted = packed_mask([6, 2], [6, 2])
    for tensor, values in ((bounds, boundaries([6, 2], "cpu")), (sample, torch.arange(8) >= 6), (visible, wanted)):
        tensor.copy_(values)
    added.copy_(wanted.float().log())
    graph.replay()
    for out in outs:
        close(out, F.scaled_dot_product_attention(q, q, q, wanted))
