"""What a user's code allows stays allowed, and what it observes stays the same."""

import copy
import gc
import importlib
import io
import sys
import traceback
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fusion_support import WIDTH, GatedMLP, RMSNorm, card_calls, entry, fused_calls, own_copy, same_as_on_cpu
from npu_compat.attention import fused_attention
from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.fusion import classes, questions
from npu_compat.kernels import activation, rotary
from support import close

pytestmark = pytest.mark.filterwarnings("error:.*switched off")

FILE = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up = nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.rope = apply_rope

    def forward(self, x):
        x = apply_rope(self.norm(x), x.detach().cos(), x.detach().sin())
        return nn.functional.silu(self.gate(x)) * self.up(x) * 1.0

def apply_rope(x, cos, sin):
    a, b = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-b, a), dim=-1) * sin
"""
FUSED_IN_FILE = {"npu_rotary_mul": 1, "npu_swiglu": 1}


@pytest.fixture
def user(tmp_path, monkeypatch):
    (tmp_path / "users_model.py").write_text(FILE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("users_model")
    del sys.modules["users_model"]


def fresh_norm():
    class Norm(RMSNorm):
        forward = own_copy(RMSNorm.forward)

    return Norm()


def mlp_of(body, **children):
    class MLP(GatedMLP):
        forward = body

    module = MLP()
    for name, child in children.items():
        setattr(module, name, child)
    return module


def test_a_first_call_under_checkpointing_finds_a_function_below_the_class(user):
    theirs, x = user.Block(), torch.randn(2, 3, WIDTH)
    ours = copy.deepcopy(theirs).cuda()
    checkpoint(ours, x.cuda(), use_reentrant=False).sum().backward()
    theirs(x).sum().backward()
    close(ours.norm.weight.grad, theirs.norm.weight.grad)
    assert fused_calls(ours, x.cuda()) == FUSED_IN_FILE


def test_saving_and_reloading(user, tmp_path):
    block = user.Block()
    assert same_as_on_cpu(block) == FUSED_IN_FILE
    torch.save(block, io.BytesIO())
    (tmp_path / "users_model.py").write_text(FILE.replace("* 1.0", "* 20.0").replace("(-b, a)", "(b, a)"))
    importlib.reload(user)
    assert same_as_on_cpu(block) == same_as_on_cpu(user.Block()) == {"npu_swiglu": 1}


def test_a_file_that_was_edited_after_its_import_is_not_believed(user, tmp_path):
    (tmp_path / "users_model.py").write_text(FILE.replace("* 1.0", "* 2.00"))
    same_as_on_cpu(user.Block())


def test_an_mlp_without_source_is_still_fused():
    space = {"nn": nn, "F": F, "GatedMLP": GatedMLP, "__name__": "typed_in"}
    exec("class MLP(GatedMLP):\n def forward(self, x): return self.down(F.silu(self.gate(x)) * self.up(x))", space)
    assert same_as_on_cpu(space["MLP"]()) == {"npu_swiglu": 1}


def test_classes_and_closures_do_not_keep_a_model_alive():
    def build():
        inner = nn.Linear(WIDTH, WIDTH).cuda()

        class Norm(nn.Module):
            def forward(self, x):
                return x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * inner.bias

        mlp = GatedMLP().cuda()
        del mlp.act
        mlp.act = lambda x: F.silu(x) if mlp.training else x
        assert fused_calls(nn.Sequential(Norm(), mlp), torch.randn(2, WIDTH).cuda()).keys() == {
            "npu_rms_norm",
            "npu_swiglu",
        }
        return weakref.ref(inner.bias), weakref.ref(mlp)

    alive = build()
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_a_fault_of_ours_does_not_fail_a_class_statement():
    edits = Edits()
    classes.watch(edits, lambda cls: 1 / (cls.__name__ != "Unlucky"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")

        class Unlucky(nn.Module):
            pass

    edits.undo()
    assert "ZeroDivisionError" in entry(Unlucky)["why"]
    routes.FUSIONS.clear()


def test_an_mlp_with_side_effects_and_branches_is_fused_around_them():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    def body(self, x):
        hidden = F.silu(self.gate(x)) * self.up(x)
        self.seen = self.gate.calls
        return self.down(hidden.clamp(max=0.1) if self.gate.calls % 2 else hidden)

    theirs = mlp_of(body, gate=Counting(WIDTH, 48))
    ours = copy.deepcopy(theirs).cuda()
    for calls in (1, 2, 3):
        x = torch.randn(2, WIDTH)
        close(ours(x.cuda()), theirs(x))
        assert ours.seen == calls
    assert fused_calls(ours, x.cuda()) == {"npu_swiglu": 1}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("gate", [nn.Identity(), nn.Flatten(0, 0), nn.Unflatten(0, (-1,))])
def test_a_later_submodule_may_overwrite_the_gate(gate, mode):
    up = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH))
    module = mlp_of(own_copy(GatedMLP.forward), gate=gate, up=up, down=nn.Identity())
    ours, x = copy.deepcopy(module).cuda(), torch.randn(2, WIDTH)
    with mode():
        close(ours(x.cuda()), module(x.clone()))


def test_an_adapter_costs_no_copy_of_the_gate():
    module = mlp_of(own_copy(GatedMLP.forward), gate=nn.Linear(WIDTH, 48, bias=False))
    plain = module.cuda().up
    launches = []
    for module.up in (plain, plain, nn.Sequential(plain)):
        x = torch.randn(2, WIDTH, device="cuda")
        with card_calls() as calls:
            module(x)
        launches.append(calls)
    assert launches[1] == launches[2] and launches[2]["npu_swiglu"] == 1


def test_the_gradient_of_a_half_can_be_asked_for():
    def body(self, x):
        gate, up = self.gate(x).chunk(2, dim=-1)
        hidden = F.silu(gate) * up
        return hidden, gate

    hidden, gate = mlp_of(body).cuda()(torch.randn(2, WIDTH, device="cuda"))
    assert torch.autograd.grad(hidden.sum(), gate)[0].abs().sum() > 0


def test_a_traceback_shows_the_users_line():
    with pytest.raises(RuntimeError) as raised:
        GatedMLP().cuda()(torch.ones(2, 5, device="cuda"))
    assert "return self.down(self.act(self.gate(x)) * self.up(x))" in "".join(traceback.format_tb(raised.tb))


def test_the_check_fires_no_hook_on_an_input_or_a_weight():
    norm, x, fired = fresh_norm().cuda(), torch.randn(2, WIDTH, device="cuda", requires_grad=True), []
    for each in (x, norm.weight):
        each.register_hook(fired.append)
    norm(x).sum().backward()
    assert len(fired) == 2 and entry(type(norm))["fused"]


def test_the_check_is_against_the_users_function(monkeypatch):
    """A fault is planted in the trace, which then agrees with the kernel but not with the function."""
    monkeypatch.setattr("npu_compat.fusion.tracer._inactive_dropout", lambda x, *_: x)

    class Norm(RMSNorm):
        def forward(self, x):
            return F.dropout(x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt(), 1.0)

    with pytest.warns(routes.FallbackWarning, match="switched off"):
        assert not Norm()(torch.ones(2, WIDTH, device="cuda")).any()


def test_a_function_mode_sees_the_users_operators():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return 2 * result if func is torch.rsqrt else result

    norm, x = RMSNorm().cuda(), torch.randn(2, WIDTH, device="cuda")
    expected = 2 * norm(x)
    with Doubling():
        close(norm(x), expected)
    with torch.device("cuda"):
        assert fused_calls(norm, x)


def test_a_patched_activation_is_noticed_by_the_experts_questions(monkeypatch):
    mlp = GatedMLP()
    assert questions.swiglu_projections(mlp) and questions.is_silu(mlp.act)
    monkeypatch.setattr(F, "silu", lambda x, inplace=False: x.tanh())
    assert not questions.swiglu_projections(mlp) and not questions.is_silu(mlp.act)


def test_an_offset_that_changes_at_every_call_is_traced_twice():
    def apply_rope(x, cos, sin, offset):
        cos, sin = cos[offset : offset + 2], sin[offset : offset + 2]
        return x * cos + torch.cat((-x[..., 16:], x[..., :16]), -1) * sin

    class Attention(nn.Module):
        def forward(self, *args):
            return apply_rope(*args)

    here = torch.randn(2, WIDTH), torch.randn(50, WIDTH), torch.randn(50, WIDTH)
    there = [each.cuda() for each in here]
    for offset in range(40):
        with card_calls() as calls:
            result = Attention()(*there, offset)
        assert calls["npu_rotary_mul"] and bool(calls["host_sync"]) == (offset < 2)
        close(result, Attention()(*here, offset))


def test_a_weight_that_subclasses_parameter():
    class Labelled(nn.Parameter):
        shard = 0

    class Quantised(nn.Parameter):
        def __mul__(self, other):
            return self.data.round() * other

    for cls, expected in ((Labelled, {"npu_rms_norm": 1}), (Quantised, {})):
        theirs, ours = RMSNorm(), RMSNorm()
        theirs.weight, ours.weight = cls(theirs.weight.data), cls(theirs.weight.data.cuda())
        x = torch.randn(2, WIDTH)
        close(ours(x.cuda()), theirs(x))
        assert fused_calls(ours, x.cuda()) == expected


def gradients_of(norm, x, writes, checkpointed=False):
    def block(x):
        x = x * 1
        result = norm(x)
        if "input" in writes:
            x.mul_(3)
        if "data" in writes:
            x.data.neg_().add_(1)
        if "result" in writes:
            result += 1
        return result.float().sin() + x.float().sin()

    x = x.to(norm.weight.device).requires_grad_()
    result = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
    return torch.autograd.grad(result.sum(), [x, norm.weight])


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    "steps",
    [["input result"] * 2, ["", "", "input result", "input"], ["result", "", "result"], ["", "", "data"]],
    ids=str,
)
def test_a_16_bit_norms_input_may_be_overwritten_before_backward(steps, checkpointed):
    torch.manual_seed(0)
    theirs = fresh_norm().bfloat16()
    ours = copy.deepcopy(theirs).cuda()
    for writes in steps:
        x = torch.randn(4, WIDTH).bfloat16()
        sides = [gradients_of(norm, x.clone(), writes, checkpointed) for norm in (ours, theirs)]
        for actual, expected in zip(*sides, strict=True):
            assert (actual.cpu() - expected).float().norm() < 0.03 * expected.float().norm()
    assert entry(type(ours))["fused"]


def test_a_norms_weight_may_be_overwritten_if_its_formula_saves_a_copy():
    class WideWeightRMSNorm(nn.Module):
        def forward(self, x):
            wide = x.float()
            return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight.float()).type_as(x)

    def gradient(device):
        torch.manual_seed(0)
        norm = WideWeightRMSNorm()
        norm.weight = nn.Parameter(torch.randn(WIDTH).bfloat16().to(device))
        for step in range(3):
            x = torch.randn(4, WIDTH).bfloat16().to(device).requires_grad_()
            result = norm(x)
            if step == 2:
                norm.weight.data.zero_()
            result.float().sin().sum().backward()
        return x.grad

    close(gradient("cuda"), gradient("cpu"), 0.05)
    assert entry(WideWeightRMSNorm)["fused"]


def test_trust_in_one_model_is_not_lent_to_the_next():
    x = torch.randn(4, WIDTH).bfloat16()
    first = fresh_norm().bfloat16().cuda()
    gradients_of(first, x, "")
    actual, expected = (
        gradients_of(norm, x.clone(), "input result")[0] for norm in (copy.deepcopy(first), first.cpu())
    )
    close(actual, expected, 0.1)


def test_a_norm_trains_on_features_from_inference_mode():
    norm = fresh_norm().cuda()
    for _ in range(2):
        with torch.inference_mode():
            x = torch.randn(2, WIDTH, device="cuda")
        [gradient] = torch.autograd.grad(norm(x).sum(), norm.weight)
        close(gradient, F.rms_norm(x.cpu(), (WIDTH,), eps=norm.eps).sum(0))


def test_swiglu_gets_a_contiguous_gradient_since_the_card_refuses_another():
    def body(self, x):
        return torch.cat([x, F.silu(self.gate(x)) * self.up(x)], -1)

    assert same_as_on_cpu(mlp_of(body)) == {"npu_swiglu": 1}
    with pytest.raises(RuntimeError, match="gradient is contiguous"):
        torch.ops.npu.npu_swiglu_backward(torch.ones(8, 96).cuda()[:, :32], torch.ones(8, 64).cuda(), -1)


USERS_OF_A_LEAF = {
    "norm": lambda x, leaf: torch.rms_norm(x, (WIDTH,), leaf, 1e-3),
    "rotary": lambda x, leaf: rotary.fused_rotary(x, leaf, leaf, interleaved=False, dtype=x.dtype),
    "gate": lambda x, leaf: activation.gated(leaf),
    "sinks": lambda x, leaf: fused_attention(*[x.half().expand(1, WIDTH, -1, -1)] * 3, sinks=leaf),
}


@pytest.mark.parametrize("user", USERS_OF_A_LEAF)
def test_a_leaf_can_be_hooked_between_a_checkpointed_forward_and_backward(user):
    for _ in range(2):
        leaf, calls = nn.Parameter(torch.rand(WIDTH, device="cuda")), []
        x = torch.randn(2, WIDTH, device="cuda", requires_grad=True)
        out = checkpoint(USERS_OF_A_LEAF[user], x, leaf, use_reentrant=False)
        leaf.register_hook(calls.append)
        out.sum().backward()
        assert len(calls) == 1


@pytest.mark.parametrize("user", USERS_OF_A_LEAF)
def test_a_leafs_gradient_hook_outlasts_checkpointing(user):
    leaf, calls = nn.Parameter(torch.rand(WIDTH, device="cuda")), []
    leaf.register_hook(calls.append)
    for _ in range(2):
        x = torch.randn(2, WIDTH, device="cuda", requires_grad=True)
        checkpoint(USERS_OF_A_LEAF[user], x, leaf, use_reentrant=False).sum().backward()
    assert len(calls) == 2
