"""Small modules as users write them, and a comparison of one on the card with its twin on the CPU."""

import collections
import contextlib
import copy
import types

import torch
from torch import nn

from npu_compat.core import routes
from npu_compat.emulator import counters
from npu_compat.fusion import stubs
from support import close, on_card

WIDTH = 32
FUSED = ("npu_rms_norm", "npu_rotary_mul", "npu_swiglu", "npu_geglu")


@contextlib.contextmanager
def card_calls():
    calls = collections.Counter()
    counters().reset()
    yield calls
    calls.update(counters().calls)


def fused_calls(function, *args, **kwargs):
    """The fused operators that one call launches, after another has run the first-call check."""
    function(*args, **kwargs)
    with card_calls() as calls:
        function(*args, **kwargs)
    return {name: calls[name] for name in FUSED if calls[name]}


def entry(definition):
    return routes.snapshot()["fusions"][f"{definition.__module__}.{definition.__qualname__}"]


def own_copy(function):
    """The function with code of its own and no stub, so that nothing is known about it yet."""
    return types.FunctionType(
        stubs.original_code(function).replace(), function.__globals__, closure=function.__closure__
    )


def has_stub(function):
    return stubs.original_code(function) is not function.__code__


class RMSNorm(nn.Module):
    def __init__(self, width=WIDTH, eps=1e-2):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(width)), eps

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class GatedMLP(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
        self.act = act or nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def apply_rotary(x, cos, sin):
    return x * cos + rotate_half(x) * sin


class Block(nn.Module):
    """One of each kind. It takes [batch, length, WIDTH]."""

    def __init__(self):
        super().__init__()
        self.norm, self.mlp = RMSNorm(), GatedMLP()
        self.register_buffer("angles", torch.randn(WIDTH))

    def forward(self, x):
        return x + self.mlp(apply_rotary(self.norm(x), self.angles.cos(), self.angles.sin()))


ONE_OF_EACH = {"npu_rms_norm": 1, "npu_rotary_mul": 1, "npu_swiglu": 1}


def same_as_on_cpu(module, *inputs, ours=None, tolerance=1e-4):
    """Compares the result, its dtype and every gradient. Returns the fused operators that a call launches."""
    ours = copy.deepcopy(module).cuda() if ours is None else ours
    inputs = inputs or (torch.randn(2, 3, WIDTH),)
    sides = []
    for each, device in ((module, "cpu"), (ours, "cuda")):
        given = [x.detach().to(device).requires_grad_(x.is_floating_point()) for x in inputs]
        result = each(*given)
        cotangent = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result)
        leaves = [x for x in (*given, *each.parameters()) if x.requires_grad]
        sides.append([result, *torch.autograd.grad(result, leaves, cotangent, materialize_grads=True)])
    on_card(sides[1][0])
    for expected, actual in zip(*sides, strict=True):
        assert actual.dtype == expected.dtype
        size = expected.detach().abs().max().clamp(min=1).item()
        close(actual / size, expected / size, tolerance)
    return fused_calls(ours, *given)
