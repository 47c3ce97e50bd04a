"""Fusion is on by default, so everything that works on a module must still work, and give the same result."""

import contextlib
import copy
import inspect
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils import checkpoint

import fusion_support
from fusion_support import (
    ONE_OF_EACH,
    WIDTH,
    Block,
    GatedMLP,
    RMSNorm,
    entry,
    fused_calls,
    has_stub,
    own_copy,
    same_as_on_cpu,
)
from npu_compat.core import routes
from support import close, python

SCALE = 1.0
SEEN = []


@pytest.fixture
def twins():
    torch.manual_seed(0)
    theirs = Block()
    ours = copy.deepcopy(theirs).cuda()
    assert same_as_on_cpu(theirs, ours=ours) == ONE_OF_EACH
    return theirs, ours


@pytest.fixture
def x():
    return torch.randn(2, 3, WIDTH)


def test_an_ordinary_module_is_not_wrapped():
    torch.cuda.init()  # The patches wait for that.

    class Plain(nn.Module):
        def forward(self, x):
            return self.fc2(self.act(self.fc1(x)))

    assert not has_stub(Plain.forward)
    assert has_stub(RMSNorm.forward)


def test_a_model_on_the_cpu_is_untouched(x):
    block = Block()
    routes.FUSIONS.clear()
    assert torch.equal(block.norm(x), own_copy(RMSNorm.forward)(block.norm, x))
    block(x)
    assert not routes.FUSIONS


def test_signature_source_and_keywords(twins, x):
    assert inspect.getfullargspec(RMSNorm.forward).args == ["self", "x"]
    assert "torch.rsqrt" in inspect.getsource(RMSNorm.forward)
    assert fused_calls(twins[1].norm, x=x.cuda()) == {"npu_rms_norm": 1}
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'x'"):
        twins[1].norm()


def test_a_wrong_shape_gets_the_originals_error_and_later_calls_are_fused(x):
    class Norm(RMSNorm):
        forward = own_copy(RMSNorm.forward)

    norm = Norm().cuda()
    with pytest.raises(RuntimeError, match="size of tensor"):
        norm(torch.ones(2, 3, 5, device="cuda"))
    assert fused_calls(norm, x.cuda())


def test_attributes_that_change_later(twins):
    for change in (
        lambda block: setattr(block.norm, "eps", 0.5),
        lambda block: setattr(block.norm, "weight", nn.Parameter(block.norm.weight.detach() + 1)),
        lambda block: setattr(block.mlp, "up", nn.Sequential(block.mlp.up, nn.Tanh())),
    ):
        change(twins[0]), change(twins[1])
        assert same_as_on_cpu(twins[0], ours=twins[1]) == ONE_OF_EACH
    twins[0].mlp.act = twins[1].mlp.act = nn.ReLU()
    assert "npu_swiglu" not in same_as_on_cpu(twins[0], ours=twins[1])


def test_globals_and_helpers_that_change_later(twins, monkeypatch):
    class ScaledNorm(RMSNorm):
        def forward(self, x):
            return x * (x.square().mean(-1, keepdim=True) + SCALE).rsqrt()

    assert same_as_on_cpu(ScaledNorm())
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert same_as_on_cpu(ScaledNorm())
    monkeypatch.setattr(fusion_support, "rotate_half", lambda x: x.flip(-1))
    assert "npu_rotary_mul" not in same_as_on_cpu(twins[0], ours=twins[1])


def test_hooks_run_once_and_their_results_count(twins, x):
    calls = []
    for block in twins:
        for module in (block.norm, block.mlp, block.mlp.gate):
            module.register_forward_hook(lambda module, _, result: calls.append(module) or result + 1)
    assert same_as_on_cpu(twins[0], ours=twins[1]) == ONE_OF_EACH
    calls.clear()
    twins[1].bfloat16()(x[0].bfloat16().cuda())  # A first call, with its trace and its check.
    assert len(calls) == 3


def test_a_hook_on_the_activation_runs_until_it_is_removed(twins):
    handles = [block.mlp.act.register_forward_hook(lambda *seen: 2 * seen[2]) for block in twins]
    assert "npu_swiglu" not in same_as_on_cpu(twins[0], ours=twins[1])
    for handle in handles:
        handle.remove()
    assert same_as_on_cpu(twins[0], ours=twins[1]) == ONE_OF_EACH


def test_subclasses():
    class Shifted(RMSNorm):
        def forward(self, x):
            return super().forward(x) + 1

    class Helped(RMSNorm):
        def forward(self, x):
            return self._norm(x) * self.weight

        def _norm(self, x):
            return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()

    class Overriding(Helped):
        def _norm(self, x):
            return x.tanh()

    assert same_as_on_cpu(Shifted()) == same_as_on_cpu(Helped()) == {"npu_rms_norm": 1}
    assert same_as_on_cpu(Overriding()) == {}


def test_init_subclass_keywords_reach_other_bases():
    class Tagged:
        def __init_subclass__(cls, tag):
            cls.tag = tag

    class Model(nn.Module, Tagged, tag="x"):
        pass

    assert Model.tag == "x"


def test_a_parametrised_weight():
    norm = parametrize.register_parametrization(RMSNorm(), "weight", nn.Softplus())
    same_as_on_cpu(norm)


def _counts(self):
    self.calls += 1


def _appends_to_a_global(self):
    SEEN.append(1)


def _appends_to_an_attribute(self):
    self.seen.append(1)


@pytest.mark.parametrize("effect", [_counts, _appends_to_a_global, _appends_to_an_attribute])
def test_a_side_effect_happens_once_for_each_call(effect, x):
    class Norm(RMSNorm):
        def forward(self, x):
            effect(self)
            return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()

    norm = Norm().cuda()
    norm.calls, norm.seen = 0, []
    SEEN.clear()
    for _ in range(40):
        norm(x.cuda())
    assert norm.calls + len(norm.seen) + len(SEEN) == 40


def test_the_first_call_draws_no_random_number_and_keeps_no_tensor(x):
    class MLP(GatedMLP):
        forward = own_copy(GatedMLP.forward)

    mlp, x = MLP().cuda(), x.cuda()
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    mlp(x)
    assert entry(MLP)["fused"]
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    assert all(parameter.grad is None for parameter in mlp.parameters())
    alive = [weakref.ref(each) for each in (x, mlp, mlp.gate.weight)]
    del x, mlp
    assert [each() for each in alive] == [None] * 3


def test_copies_and_pickles_hold_nothing_of_ours(twins):
    theirs, ours = twins
    assert vars(ours.norm).keys() == vars(theirs.norm).keys()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    saved = pickle.dumps((ours, ours.norm.forward, fusion_support.apply_rotary))
    assert b"npu_compat" not in saved
    for twin in (copy.deepcopy(ours), pickle.loads(saved)[0]):
        assert same_as_on_cpu(theirs, ours=twin) == ONE_OF_EACH


@pytest.mark.frameworks
def test_a_class_that_is_pickled_by_value(x):
    from ray import cloudpickle

    class Norm(RMSNorm):
        def forward(self, x):
            return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()

    norm = Norm().cuda()
    expected = norm(x.cuda())
    saved = cloudpickle.dumps(norm)
    assert b"npu_compat.fusion" not in saved
    close(pickle.loads(saved)(x.cuda()), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tool", ["script", "trace", "fx", "export", "compile"])
def test_tracers_and_compilers_see_the_original_code(tool, x):
    theirs = nn.Sequential(Block(), nn.RMSNorm(WIDTH))
    ours = copy.deepcopy(theirs).cuda()
    ours(x.cuda())
    made = {
        "script": lambda: torch.jit.script(ours),
        "trace": lambda: torch.jit.trace(ours, x.cuda(), check_trace=False),
        "fx": lambda: torch.fx.symbolic_trace(ours),
        "export": lambda: torch.export.export(ours, (x.cuda(),), strict=False).module(),
        "compile": lambda: torch.compile(ours, backend="aot_eager", fullgraph=True),
    }[tool]()
    close(made(x.cuda()), theirs(x))
    if tool in ("script", "trace"):
        assert "npu::" not in str(made.inlined_graph)
        torch.jit.save(made, io.BytesIO())
    elif tool != "compile":
        assert "ops.npu" not in made.code


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_finds_a_closure(x):
    root = torch.rsqrt

    class Norm(RMSNorm):
        def forward(self, x):
            return x * root(x.square().mean(-1, keepdim=True) + self.eps)

    close(torch.jit.script(Norm().cuda())(x.cuda()), Norm()(x))


def test_second_derivatives(twins, x):
    def penalty(block, x):
        block = nn.Sequential(block, nn.RMSNorm(WIDTH, device=x.device))
        [slope] = torch.autograd.grad(block(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), [x, *block.parameters()])

    for actual, expected in zip(penalty(twins[1], x.cuda()), penalty(twins[0], x), strict=True):
        close(actual, expected, 1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_function_transforms(twins, x):
    def transformed(block, x):
        block = nn.Sequential(block, nn.RMSNorm(WIDTH, device=x.device))
        return torch.vmap(torch.func.grad(lambda row: block(row).sin().sum()))(x)

    close(transformed(twins[1], x.cuda()), transformed(twins[0], x))
    with torch.autograd.forward_ad.dual_level():
        duals = (torch.autograd.forward_ad.make_dual(each, each.cos()) for each in (x, x.cuda()))
        expected, actual = (block.norm(dual) for block, dual in zip(twins, duals, strict=True))
        close(*(torch.autograd.forward_ad.unpack_dual(each).tangent for each in (actual, expected)))


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_the_first_call_may_be_inside_a_checkpoint(kind, x):
    class Norm(RMSNorm):
        forward = own_copy(RMSNorm.forward)

    class MLP(GatedMLP):
        forward = own_copy(GatedMLP.forward)

    theirs = nn.Sequential(Norm(), MLP())
    ours = copy.deepcopy(theirs).cuda()
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        saved = [torch.ops.aten.addmm.default, torch.ops.aten.mul.Tensor, torch.ops.aten.cat.default]
        options["context_fn"] = lambda: checkpoint.create_selective_checkpoint_contexts(saved)
    checkpoint.checkpoint(ours, x.cuda().requires_grad_(), **options).square().sum().backward()
    theirs(x).square().sum().backward()
    assert entry(Norm)["fused"] and entry(MLP)["fused"]
    for actual, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        close(actual.grad, expected.grad)


class Passing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("watcher", [Passing, lambda: nn.modules.module.register_module_forward_hook(lambda *_: None)])
def test_a_watcher_may_be_gone_before_a_checkpoint_is_recomputed(watcher, twins, x):
    for model, given in zip(twins, (x, x.cuda()), strict=True):
        for contexts in ([contextlib.nullcontext, watcher], [contextlib.nullcontext]):
            loss = 0
            for context in contexts:
                with context():
                    loss = loss + checkpoint.checkpoint(model, given, use_reentrant=False).square().mean()
            loss.backward()
    for expected, actual in zip(*(model.parameters() for model in twins), strict=True):
        close(actual.grad, expected.grad, 1e-3)
    assert fused_calls(twins[1], x.cuda()) == ONE_OF_EACH


def test_a_tensor_subclass_keeps_the_original_code(twins, x):
    class Tagged(torch.Tensor):
        pass

    tagged = x.cuda().as_subclass(Tagged)
    assert fused_calls(twins[1], tagged) == {}
    assert type(twins[1](tagged)) is Tagged


def test_each_kind_can_be_disabled_and_all_can_be_undone():
    python(
        """
        import os, sys, torch
        from fusion_support import *  # The classes exist before the layer does.
        os.environ["NPU_COMPAT_DISABLE"] = "fused-rotary"
        import npu_compat
        npu_compat.deactivate(), npu_compat.activate()
        assert "npu_compat.fusion.tracer" not in sys.modules
        block, x = Block().npu(), torch.randn(2, 3, WIDTH).npu()
        assert fused_calls(block, x) == {"npu_rms_norm": 1, "npu_swiglu": 1}
        held = block.norm.forward
        npu_compat.deactivate()
        assert not has_stub(RMSNorm.forward) and "__init_subclass__" not in vars(torch.nn.Module)
        assert not (fused_calls(block, x) or fused_calls(held, x) or fused_calls(torch.nn.RMSNorm(WIDTH).npu(), x))
        """
    )
