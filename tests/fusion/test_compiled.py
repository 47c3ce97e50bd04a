"""Under mode="reduce-overhead" the formulas are fused in dynamo's graph, and give what they give on the CPU."""

import copy

import pytest
import torch

from fusion_support import FUSED, WIDTH, Block, RMSNorm, card_calls
from npu_compat.core import routes
from support import close

pytestmark = [pytest.mark.usefixtures("fresh_compiler"), pytest.mark.filterwarnings("error:npu_compat")]


def fused_when_compiled(module, lengths=(3, 3, 3), **options):
    """Compares results and gradients in the eager run, the capture and a replay. Returns the fused operators."""
    ours = copy.deepcopy(module).cuda()
    compiled = torch.compile(ours, mode="reduce-overhead", **options)
    with card_calls() as calls:
        for length in lengths:
            x, sides = torch.randn(2, length, WIDTH), []
            for each, given in ((module, x.clone().requires_grad_()), (compiled, x.cuda().requires_grad_())):
                out = each(given)
                sides.append([out, *torch.autograd.grad(out.sin().sum(), [given, *each.parameters()])])
            for expected, actual in zip(*sides, strict=True):
                close(actual, expected)
    return {name for name in FUSED if calls[name]}


def test_each_kind_trains_fused_at_any_length():
    assert fused_when_compiled(Block(), (3, 3, 3, 5, 6, 6)) == {"npu_rms_norm", "npu_rotary_mul", "npu_swiglu"}
    assert routes.FUSIONS["norm in compiled code"]["fused"]


class Transposing(RMSNorm):
    def forward(self, x):
        return super().forward(x.transpose(0, 1)).transpose(0, 1).view(-1)


def test_a_view_finds_the_layout_of_the_original_code():
    assert fused_when_compiled(Transposing()) == {"npu_rms_norm"}


def test_an_operand_that_changes_halfway_is_not_fused():
    def norm(x):
        x = x + 1
        scale = (x.square().mean(-1, keepdim=True) + 0.1).rsqrt()
        x[..., :2].mul_(3)
        return x * scale

    x = torch.randn(2, WIDTH)
    close(torch.compile(norm, mode="reduce-overhead")(x.cuda()), norm(x))
