"""``torch._grouped_mm``, and a user's own loop over experts, against the CPU."""

import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import npu_compat
from graph_support import captured
from npu_compat.core import routes
from npu_compat.emulator import counters
from npu_compat.kernels import checked, expert_routing, experts
from support import close

needs_grouped_mm = pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="this torch has no _grouped_mm")


@needs_grouped_mm
@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=4).filter(any),
    st.sampled_from(["rows", "k", "columns"]),
    st.sampled_from([1, 8]),
    st.booleans(),
)
def test_grouped_mm_in_each_form_with_empty_groups(sizes, form, width, is_transposed):
    total, count = sum(sizes), len(sizes)
    shapes = {"rows": ((total, 8), (count, 8, width)), "k": ((8, total), (total, width))}
    a, b = (torch.randn(shape) for shape in shapes.get(form, ((count, width, 8), (8, total))))
    b = b.mT.contiguous().mT if is_transposed else b
    member = torch.eye(count).repeat_interleave(torch.tensor(sizes), 0)
    formula = {"rows": "tg,tk,gkn->tn", "k": "tg,mt,tn->gmn", "columns": "tg,gmk,kt->mt"}[form]

    def with_gradients(product, a, b):
        out = product(a.requires_grad_(), b.requires_grad_())
        return out, *torch.autograd.grad(out.square().sum(), (a, b))

    offs = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device="cuda")
    actual = with_gradients(lambda a, b: torch._grouped_mm(a, b, offs), a.cuda(), b.cuda())
    for ours, theirs in zip(
        actual, with_gradients(lambda a, b: torch.einsum(formula, member, a, b), a, b), strict=True
    ):
        close(ours, theirs)


@needs_grouped_mm
def test_grouped_mm_is_one_product_without_a_wait_and_names_bad_input():
    x, weight = (torch.randn(shape, device="cuda").bfloat16().requires_grad_() for shape in ((80, 8), (64, 8, 8)))
    offs = torch.arange(64, dtype=torch.int32, device="cuda")  # The last rows are in no group.
    for _ in range(2):
        counters().reset()
        torch._grouped_mm(x, weight, offs)[:63].sum().backward()
    assert (counters().calls["npu_grouped_matmul"], counters().calls["host_sync"]) == (3, 0)
    assert weight.grad.isfinite().all() and not weight.grad[0].any()
    close(torch._grouped_mm(weight, weight), weight @ weight, 0)
    with pytest.raises(RuntimeError, match="one int32 for each group"):
        torch._grouped_mm(x, weight, offs[:5])


@needs_grouped_mm
@pytest.mark.filterwarnings("error:npu_compat")
def test_autocast_leaves_grouped_mm_in_float32():
    x, weight, offs = torch.randn(4, 8), torch.randn(2, 8, 8), torch.tensor([4, 4], dtype=torch.int32)
    with torch.autocast("cuda", torch.bfloat16), checked.suspended():
        close(torch._grouped_mm(x.cuda(), weight.cuda(), offs.cuda()), x @ weight[0])


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(*sizes, bias=False) for sizes in ((8, 6), (6, 8), (8, 6)))
        self.act = F.silu

    def forward(self, x):
        return self.b(self.a(x) * self.act(self.c(x)))


class Layer(nn.Module):
    def __init__(self, count=6):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(Expert() for _ in range(count))

    def forward(self, x, chosen, share):
        result = x.clone()
        picks = F.one_hot(chosen, len(self.experts)).permute(2, 0, 1)
        for number in range(len(self.experts)):
            token, slot = torch.where(picks[number])
            result.index_add_(0, token, (self.experts[number](x[token]) * share[token, slot, None]).to(x.dtype))
        return result * 2


class WithCapacity(Layer):
    def forward(self, x, chosen, share):
        result = x.clone()
        picks = F.one_hot(chosen, len(self.experts)).permute(2, 0, 1)
        for number in range(len(self.experts)):
            token, slot = torch.where(picks[number])
            token, slot = token[:5], slot[:5]
            result.index_add_(0, token, self.experts[number](x[token]) * share[token, slot, None])
        return result


class ScalesTheInput(Layer):
    def forward(self, x, chosen, share):
        result = x.clone()
        picks = F.one_hot(chosen, len(self.experts)).permute(2, 0, 1)
        for number in range(len(self.experts)):
            token, slot = torch.where(picks[number])
            result.index_add_(0, token, self.experts[number](x[token] * share[token, slot, None]))
        return result


def inputs(count, tokens=20):
    generator = torch.Generator().manual_seed(count)
    chosen = torch.rand(tokens, count - 1, generator=generator).topk(2).indices + 1  # Expert 0 stays empty.
    return torch.randn(tokens, 8, generator=generator), chosen, torch.rand(tokens, 2, generator=generator)


def agrees(layer, dtype=torch.float32, tokens=20, change=lambda layer: None, autocast=False):
    """Holds the card's result and gradients to the CPU's, and returns the launches of a second call."""
    x, chosen, share = inputs(len(layer.experts), tokens)
    results = []
    for device, each_dtype in (("cpu", torch.float32), ("cuda", dtype), ("cuda", dtype)):
        each = copy.deepcopy(layer).to(device, each_dtype)
        change(each)
        leaves = [x.to(device, each_dtype, copy=True).requires_grad_(), share.to(device, copy=True).requires_grad_()]
        indices = chosen.to(device)
        counters().reset()
        with torch.autocast("cuda", torch.float16, enabled=autocast):
            out = each(leaves[0], indices, leaves[1])
        results.append([out, *torch.autograd.grad(out.sum(), [*leaves, *each.parameters()], materialize_grads=True)])
    calls = counters().calls.copy()
    for ours, theirs in zip(results[2], results[0], strict=True):
        close(ours, theirs, 1e-4 if dtype == torch.float32 and not autocast else 2e-2)
    return calls


@pytest.mark.parametrize(
    ("count", "dtype", "tokens", "autocast"),
    [
        (6, torch.float32, 20, False),
        (6, torch.half, 20, False),
        (6, torch.float32, 20, True),
        (130, torch.half, 70, False),
    ],
)
def test_a_users_loop_runs_grouped_without_a_wait(count, dtype, tokens, autocast):
    calls = agrees(Layer(count), dtype, tokens, autocast=autocast)
    assert (calls["npu_grouped_matmul"], calls["host_sync"]) == (9, 0) and calls.total() < 70
    assert npu_compat.report()["fusions"]["Layer"]["fused"]


def test_decoding_with_more_experts_than_a_list_holds_copies_no_weights():
    calls = agrees(Layer(131), torch.half, tokens=3)
    assert (calls["npu_moe_token_permute"], calls["host_sync"]) == (2, 0)


@pytest.mark.parametrize("look_alike", [WithCapacity, ScalesTheInput])
def test_a_look_alike_keeps_its_loop(look_alike):
    assert not agrees(look_alike())["npu_grouped_matmul"]


def _hook(layer):
    layer.experts[3].b.register_forward_hook(lambda module, args, out: out + 1)


def _adapter(layer):
    layer.experts[4].a = nn.Sequential(layer.experts[4].a, nn.Tanh())


def _bias(layer):
    layer.experts[2].c.bias = nn.Parameter(layer.experts[2].c.weight.new_ones(6))


def _activation(layer):
    layer.experts[3].act = F.relu


@pytest.mark.parametrize("change", [_hook, _adapter, _bias, _activation])
def test_an_expert_that_was_changed_is_called_as_it_is(change):
    routes.FUSIONS.clear()
    assert not agrees(Layer(), change=change)["npu_grouped_matmul"]
    assert not npu_compat.report()["fusions"]["Layer"]["fused"]


def test_the_report_names_a_loop_of_another_form():
    class Dense(Layer):
        def forward(self, x):
            for expert in self.experts:
                x = expert(x)
            return x

    assert "not the plain weighted sum" in npu_compat.report()["fusions"]["Dense"]["why"]


def test_a_captured_layer_follows_the_routing():
    layer = Layer().half().requires_grad_(False)
    ours, (x, chosen, share) = copy.deepcopy(layer).cuda(), inputs(6)
    arguments = x.half().cuda(), chosen.cuda(), share.half().cuda()
    ours(*arguments)
    graph, out = captured(ours, *arguments)
    arguments[1].sub_(1)
    graph.replay()
    close(out, layer.float()(x, chosen - 1, share), 2e-2)


def test_an_operator_that_goes_wrong_on_the_card_is_switched_off(monkeypatch):
    monkeypatch.setattr("npu_compat.fusion.experts.lists._fusions", {})
    right = experts._launch
    monkeypatch.setattr(experts, "_launch", lambda *args: right(*args).flip(0))
    with pytest.warns(npu_compat.FallbackWarning, match="experts of Layer.*switched off"):
        assert not agrees(Layer())["npu_grouped_matmul"]


class SkipsIdle(Layer):
    def forward(self, x, chosen, share):
        result = torch.zeros_like(x)
        picks = F.one_hot(chosen, len(self.experts)).permute(2, 0, 1)
        for number, expert in enumerate(self.experts):
            token, slot = torch.where(picks[number])
            if token.numel() > 0:
                result.index_add_(0, token, expert(x[token]) * share[token, slot, None])
        return result


def on_both(program, layer, tokens=20):
    """`program(layer, x, chosen, share)` gives the same tensors and Nones on the card as on the CPU."""
    results = []
    counters().reset()
    for device in ("cuda", "cpu"):
        x, chosen, share = (each.to(device) for each in inputs(len(layer.experts), tokens))
        results.append(program(copy.deepcopy(layer).to(device), x.requires_grad_(), chosen, share.requires_grad_()))
    for ours, theirs in zip(*results, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            close(ours, theirs)
    return counters().calls["npu_grouped_matmul"]


def trained(layer, x, chosen, share):
    layer(x, chosen, share).square().sum().backward()
    return [each.grad for each in (x, share, *layer.parameters())]


@pytest.mark.parametrize("kind", [Layer, SkipsIdle])
@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_an_idle_expert_has_the_gradient_that_the_loop_gives_it(kind, use_reentrant):
    def program(layer, *arguments):
        if use_reentrant is not None:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=use_reentrant)
        gradients = trained(layer, *arguments)
        assert (layer.experts[0].a.weight.grad is None) == (kind is SkipsIdle)
        return gradients

    assert on_both(program, kind())


def test_calls_that_wait_for_their_backward_keep_their_own_idle_experts():
    def program(layer, x, chosen, share):
        layer(x, chosen, share)  # This one's buffer for the counts is free again.
        first, second = layer(x, chosen, share), layer(x, chosen - 1, share)
        weights = list(layer.parameters())
        return [grad for out in (first, second) for grad in torch.autograd.grad(out.sum(), weights, allow_unused=True)]

    assert on_both(program, SkipsIdle())


@pytest.mark.parametrize("register", [torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook])
def test_a_gradient_hook_is_not_called_for_an_idle_expert(register):
    def program(layer, *arguments):
        calls = []
        for weight in layer.parameters():
            register(weight, calls.append)
        return *trained(layer, *arguments), torch.tensor(len(calls))

    assert not on_both(program, SkipsIdle())


def test_deepspeeds_weights_get_zeros_so_that_every_rank_reduces_them():
    layer, (x, chosen, share) = SkipsIdle().cuda(), (each.cuda() for each in inputs(6))
    for weight in layer.parameters():
        weight._hp_mapping = None
    layer(x, chosen, share).sum().backward()
    assert not layer.experts[0].a.weight.grad.any()


@pytest.mark.parametrize("kind", [Layer, SkipsIdle])
def test_second_derivatives(kind):
    def program(layer, x, chosen, share):
        leaves = [x, share, *layer.experts[1:].parameters()]
        slopes = torch.autograd.grad(layer(x, chosen, share).square().sum(), leaves, create_graph=True)
        sum(each.square().sum() for each in slopes).backward()
        return [each.grad for each in (x, share, *layer.parameters())]

    assert on_both(program, kind())


def test_a_vectorised_jacobian():
    def program(layer, x, chosen, share):
        leaves = [x, share, *layer.experts[1:].parameters()]
        cotangents = torch.stack([x.detach(), x.detach().cos()])
        return torch.autograd.grad(layer(x, chosen, share), leaves, cotangents, is_grads_batched=True)

    assert on_both(program, SkipsIdle())


def test_a_backward_pass_under_vmap():
    def program(layer, x, chosen, share):
        out, cotangents = layer(x, chosen, share), torch.stack([x.detach(), x.detach().cos()])
        return torch.vmap(lambda each: torch.autograd.grad(out, [x, share], each))(cotangents)

    assert on_both(program, SkipsIdle())


def test_the_tokens_and_routing_weights_may_be_written_to_afterwards():
    def program(layer, x, chosen, share):
        hidden, probs = x + 0, share + 0
        hidden += layer(hidden, chosen, probs)
        probs.zero_(), chosen.zero_()
        return torch.autograd.grad(hidden.square().sum(), [x, share])

    assert on_both(program, SkipsIdle())


@pytest.mark.parametrize("create_graph", [False, True])
def test_weights_that_autocast_has_copied_may_be_updated_before_backward(create_graph):
    def gradient(device):
        layer = Layer().to(device)
        for _ in range(2):
            x, chosen, share = (each.to(device) for each in inputs(6))
            with torch.autocast(device, torch.bfloat16):
                out = layer(x.requires_grad_(), chosen, share)
            with torch.no_grad():
                torch._foreach_neg_(list(layer.parameters()))
            counters().reset()
            [of_x] = torch.autograd.grad(out.square().sum(), x, create_graph=create_graph)
        return of_x

    expected, actual = gradient("cpu"), gradient("cuda")
    assert counters().calls["npu_grouped_matmul"]
    close(actual, expected, 0.1)


@pytest.mark.parametrize(("owner", "name"), [(F, "linear"), (nn.Linear, "forward"), (F, "silu")])
def test_a_patched_function_is_called(owner, name, monkeypatch):
    layer, original = SkipsIdle(), getattr(owner, name)
    for expert in layer.experts:
        expert.act = nn.SiLU()
    assert on_both(trained, layer)
    monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *args, **more: original(*args, **more) * 2))
    assert not on_both(trained, layer)


def test_a_loop_that_is_compiled_as_one_graph_on_the_cpu_is_left_alone():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), torch.no_grad():
        close(torch.compile(Layer(), backend="eager", fullgraph=True)(*inputs(6)), Layer()(*inputs(6)))


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (experts, "_gradient_of_rows"),
        (experts, "_gradient_of_weights"),
        (expert_routing, "_checked_permute_gradient"),
        (expert_routing, "_checked_combine_gradients"),
    ],
)
def test_a_backward_operator_that_gives_nan_only_for_many_tokens_is_caught(module, name, monkeypatch):
    right = getattr(module, name)

    def faulty(rows, *others):
        is_large = any(len(each) > 2 * 256 for each in (rows, *others))
        return right._operator(rows * torch.nan if is_large else rows, *others)

    monkeypatch.setattr(module, name, experts.CheckedBackward(name, faulty, right._formula))
    assert on_both(trained, Layer())
    with pytest.warns(npu_compat.FallbackWarning, match=f"{name}.*switched off"):
        assert on_both(trained, Layer(), tokens=300)


def test_the_expert_of_each_row_is_scattered_as_int32_for_the_ai_core():
    routing = expert_routing.Routing(torch.ones(2, 8).cuda(), torch.tensor([[2, 0], [1, 0]]).cuda(), 3)
    assert (routing.expert_of_each_row().tolist(), routing.expert_of_each_row().dtype) == ([0, 0, 1, 2], torch.int32)


def test_a_grouped_linear_without_tokens_has_gradients_of_zeros():
    rows, weight = (torch.ones(shape, device="cuda", requires_grad=True) for shape in ((0, 8), (3, 8, 4)))
    experts.grouped_linear(rows, torch.zeros(3, dtype=torch.long, device="cuda"), weight).sum().backward()
    assert rows.grad.shape == (0, 8) and not weight.grad.any()


def test_a_compiled_loop_is_grouped_and_compiled_once():
    layer, frames = Layer(), torch._dynamo.utils.counters["frames"]
    compiled = torch._dynamo.optimize("eager")(copy.deepcopy(layer).cuda())
    compilations = []
    for _ in range(3):
        counters().reset()
        with torch.no_grad():
            close(compiled(*(each.cuda() for each in inputs(6))), layer(*inputs(6)), 1e-4)
        compilations.append(frames["total"])
    assert compilations[1] == compilations[2] and counters().calls["npu_grouped_matmul"] == 3
