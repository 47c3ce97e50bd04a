"""Loops over experts, standard and nearly so. The reference is the same text in a class that the layer never sees."""

import itertools
import linecache
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from npu_compat.emulator import counters
from support import close

BLOCK = """
class Block(Base):
    def forward(self, x):
        width = x.shape[-1]
        weights, chosen = torch.topk(self.gate(x).softmax(-1), 2, dim=-1)
        total = torch.zeros_like(x)
        mask = F.one_hot(chosen, num_classes=self.num_experts).permute(2, 1, 0)
        for number in range(self.num_experts):
            place, token = torch.where(mask[number])
            if token.shape[0] == 0:
                continue
            out = self.experts[number](x[token]) * weights[token, place, None]
            total.index_add_(0, token, out)
        return total
"""
LOOP, OUT, ADD = (
    "        for number in range(self.num_experts):\n",
    "            out = ",
    "total.index_add_(0, token, out)",
)
SKIP = "            if token.shape[0] == 0:\n                continue\n"
RESPELLINGS = [
    ("num_classes=self.num_experts", "len(self.experts)"),
    ("F.one_hot", "torch.nn.functional.one_hot"),
    ("range(self.num_experts)", "range(0, len(self.experts))"),
    ("range(self.num_experts)", "(mask.sum(dim=(-1, -2)) > 0).nonzero(as_tuple=True)[0].tolist()"),
    (SKIP, ""),
    ("token.shape[0]", "len(place)"),
    ("x[token]", "x[None, token].reshape(-1, width)"),
    ("weights[token, place, None]", "weights[token, place].unsqueeze(-1)"),
    ("token, out)", "token, out.to(x.dtype))"),
]
CHANGES = [
    ("range(self.num_experts)", "range(1, self.num_experts)"),
    ("range(self.num_experts)", "range(self.num_active)"),
    ("range(self.num_experts)", "range(0, self.num_experts, 2)"),
    ("range(self.num_experts)", "visited(self.num_experts)"),
    ("num_classes=self.num_experts).permute(2, 1, 0)", "num_classes=self.num_experts).permute(2, 1, 0)[:, :1]"),
    ("self.experts[number]", "self.experts[-number]"),
    ("self.experts[number]", "self.experts[0]"),
    ("token.shape[0] == 0", "token.shape[0] == 1"),
    ("token.shape[0] == 0", "number == 0"),
    ("token.shape[0] == 0", "self.num_active == 0"),
    ("continue", "break"),
    ("continue", "SEEN.append(number); continue"),
    ("x[token]", "x[token].detach()"),
    ("x[token]", "total[token]"),
    ("weights[token, place, None]", "weights[token, place, None].detach()"),
    ("weights[token, place, None]", "weights[token, place, None] * self.num_active"),
    ("weights[token, place, None]", "weights[token, 0, None]"),
    ("token, out)", "token, out, alpha=2)"),
    ("token, out)", "token, out.to(torch.bfloat16).to(x.dtype))"),
    (OUT, "            SEEN.append(token.numel())\n" + OUT),
    (OUT, "            unused = visited(token.numel())\n" + OUT),
    (OUT, "            self.last = number\n" + OUT),
    (OUT, "            x = x * 2\n" + OUT),
    (ADD, f"{ADD}\n            {ADD}"),
    (ADD, f"{ADD}\n        else:\n            SEEN.append(0)"),
    (LOOP, "        SEEN.append(int(mask.sum()))\n" + LOOP),
    ("total = torch.zeros_like(x)", "x = x + 0; total = x"),
    ("total = torch.zeros_like(x)", "x = x + 0; total = x[:]"),
    ("return total", "return total + mask.sum()"),
    ("return total", "return total + (lambda: number)()"),
    ("return total", "return total + len(locals())"),
    ("return total", "number += 1; return total"),
]
_files = itertools.count()


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = (nn.Linear(8, 8, bias=False) for _ in range(3))

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


def edited(edits, source=BLOCK):
    for old, new in edits:
        source = source.replace(old, new)
    return source


def defined(source, base, on_disk=None):
    name, seen = f"<experts {next(_files)}>", []
    linecache.cache[name] = (0, None, (on_disk or source).splitlines(keepends=True), name)
    scope = {"torch": torch, "F": F, "Base": base, "SEEN": seen, "__name__": "users_model"}
    scope["visited"] = lambda count: seen.append(count) or range(count)
    exec(compile(source, name, "exec"), scope)
    assert not seen
    return scope["Block"](), seen


def outcome(source, device, on_disk=None):
    """The result, the gradients and the side effects."""
    torch.manual_seed(0)
    gate, experts = nn.Linear(8, 8).to(device), nn.ModuleList(Expert() for _ in range(8)).to(device)
    block, seen = defined(source, nn.Module if device == "cuda" else types.SimpleNamespace, on_disk)
    block.gate, block.experts, block.num_experts, block.num_active = gate, experts, 8, 3
    x = torch.randn(4, 8).to(device).requires_grad_()
    out = block.forward(x)
    (out + x).square().sum().backward()
    gradients = [each.grad for each in (x, *gate.parameters(), *experts.parameters())]
    return [out, *gradients], (seen, getattr(block, "last", None))


def is_grouped_and_agrees(source, on_disk=None):
    try:
        expected, expected_effects = outcome(source, "cpu")
    except RuntimeError:  # Some pairs of changes write to a tensor that backward needs.
        with pytest.raises(RuntimeError):
            outcome(source, "cuda")
        return False
    counters().reset()
    actual, effects = outcome(source, "cuda", on_disk)
    assert effects == expected_effects
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            close(ours, theirs, 1e-2 if "bfloat16" in source else 1e-4)
    return counters().calls["npu_grouped_matmul"] > 0


@pytest.mark.parametrize("change", CHANGES, ids=range(len(CHANGES)))
def test_a_loop_with_one_change_runs_as_it_is_written(change):
    assert change[0] in BLOCK
    assert not is_grouped_and_agrees(edited([change]))


def test_an_experts_hook_may_be_gone_before_a_checkpoint_is_recomputed():
    block, _ = defined(BLOCK, nn.Module)
    block.gate, block.experts, block.num_experts = nn.Linear(8, 4), nn.ModuleList(Expert() for _ in range(4)), 4
    block, x = block.cuda(), torch.randn(4, 8, device="cuda", requires_grad=True)
    expected = block(x)
    with block.experts[0].register_forward_hook(lambda *_: None):
        out = checkpoint(block, x, use_reentrant=False)
    close(*(torch.autograd.grad(each.sum(), x)[0] for each in (out, expected)))


@settings(max_examples=20)
@given(st.lists(st.sampled_from(RESPELLINGS), max_size=4), st.lists(st.sampled_from(CHANGES), max_size=2, unique=True))
def test_a_loop_is_grouped_in_every_spelling_and_only_without_changes(respellings, changes):
    source = edited(respellings, edited(changes))
    assert is_grouped_and_agrees(source) == (not changes)


def test_a_file_that_was_edited_since_the_import_is_not_believed():
    assert is_grouped_and_agrees(BLOCK)
    assert not is_grouped_and_agrees(BLOCK.replace("]) * weights", "]) / weights"), on_disk=BLOCK)


def test_a_method_may_call_super_and_take_any_parameters():
    edits = [("(self, x)", "(self, x, /, *rest, scale=2, **more)"), ("return total", "super(); return total * scale")]
    assert is_grouped_and_agrees(edited(edits))


def test_a_copy_of_the_method_runs_its_own_loop_without_the_layer(monkeypatch):
    block = defined(BLOCK, nn.Module)[0]
    block.gate, block.experts, block.num_experts = nn.Linear(8, 2), nn.ModuleList([Expert(), Expert()]), 2
    expected = block(torch.ones(3, 8))
    monkeypatch.delattr("builtins._npu_compat_add_mixture")
    close(block(torch.ones(3, 8)), expected, 0)
