"""``torch.compile``: NPU graphs or eager without inductor, and true to eager with another back end."""

import copy
import warnings

import pytest
import torch
from torch import nn

from npu_compat.core.routes import FallbackWarning
from npu_compat.emulator import counters
from support import close, on_card, python


def test_the_default_backend_runs_eagerly_with_one_notice():
    model, x = nn.Linear(4, 4).cuda(), torch.randn(2, 4, device="cuda")
    with pytest.warns(FallbackWarning, match="runs eagerly") as caught:
        compiled = torch.compile(model, mode="max-autotune")
        double = torch.compile(fullgraph=True)(lambda t: t * 2)
        close(double(compiled(x)), 2 * model(x), 0)
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    assert compiled._orig_mod is model and set(compiled.state_dict()) == {"_orig_mod.weight", "_orig_mod.bias"}


@pytest.mark.filterwarnings("ignore:npu_compat")
def test_a_module_compiles_in_place():
    model = nn.Linear(4, 4).cuda()
    model.compile()
    model(torch.ones(4).cuda()).sum().backward()
    close(model.bias.grad, torch.ones(4), 0)


def test_another_backend_gets_one_graph_and_the_same_answers():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    card = torch.device("cuda")  # Made inside, it breaks the graph on torch_npu 2.8, as an NPU device does.

    def step(x):
        x = x.to("cuda") + torch.ones(2, 2, device=card) + torch.zeros_like(x).cuda()
        with torch.autocast(x.device.type, dtype=torch.bfloat16):
            answers = x.is_cuda, x.device.type == "cuda", torch.cuda.is_available(), torch.is_autocast_enabled()
            return x @ x, answers

    out, answers = torch.compile(step, backend=backend, fullgraph=True)(torch.ones(2, 2))
    on_card(out)
    assert (len(graphs), out.dtype, out[0, 0].item(), answers) == (1, torch.bfloat16, 8, (True,) * 4)


def test_a_function_that_is_never_called_gives_no_notice():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        double = torch.compile(lambda t: t * 2)
    with pytest.warns(FallbackWarning, match="runs eagerly"):
        assert double(3) == 6


class _Passing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def test_a_wrapped_method_is_traced_under_a_torch_function_mode():
    def function(x):
        with _Passing():
            return x.new_ones(2) + x

    x = torch.randn(2, device="cuda")
    close(torch.compile(function, backend="eager", fullgraph=True)(x), x + 1)


@pytest.mark.filterwarnings("error:npu_compat")
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("settings", [{"mode": "reduce-overhead", "fullgraph": True}, {"backend": "cudagraphs"}])
def test_cuda_graph_modes_train_by_replay(settings):
    expected = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
    model = copy.deepcopy(expected).cuda()
    pairs = [(each, torch.optim.SGD(each.parameters(), 0.1)) for each in (expected, torch.compile(model, **settings))]
    for x in torch.randn(4, 5, 4):
        counters().reset()
        for each, optimizer in pairs:
            optimizer.zero_grad()
            each(x.to(next(each.parameters()).device)).square().sum().backward()
            optimizer.step()
    assert not counters().calls["tanh"] + counters().calls["tanh_backward"]
    for name, value in expected.state_dict().items():
        close(model.state_dict()[name], value)


@pytest.mark.filterwarnings("error:npu_compat")
@pytest.mark.usefixtures("fresh_compiler")
def test_each_size_gets_its_graph_and_only_the_input_and_result_are_copied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).cuda()
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=True)
    with torch.no_grad():
        for rows in (2, 3) * 3:
            x = torch.randn(rows, 4, device="cuda")
            torch.compiler.cudagraph_mark_step_begin()
            counters().reset()
            out = compiled(x)
            launches = counters().calls.total() - counters().calls["fill_"]  # Older torch_npus fill in the seed.
            close(out, model(x), 0)
    assert launches == 2


@torch.library.custom_op("compile_test::scaled", mutates_args=())
def _scaled(x: torch.Tensor) -> torch.Tensor:
    return x * x.max().item()


_scaled.register_fake(torch.empty_like)
_scaled.register_autograd(lambda ctx, grad: grad)


class _WaitsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return _scaled(grad)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("function", [lambda x: _scaled(x) + 1, lambda x: _WaitsInBackward.apply(x) + 1])
def test_a_capture_that_fails_falls_back_with_a_notice(function):
    compiled = torch.compile(function, mode="reduce-overhead")
    with pytest.warns(FallbackWarning, match="capture failed.*107027"):
        for x in torch.randn(4, 3, device="cuda"):
            x = x.clone().requires_grad_()
            ours, theirs = ((out, *torch.autograd.grad(out.square().sum(), x)) for out in (compiled(x), function(x)))
            close(torch.stack(ours), torch.stack(theirs), 0)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("device", "reason"), [("cuda", "writes to an input"), ("cpu", "uses cpu")])
def test_what_no_graph_can_hold_runs_eagerly_with_the_reason(device, reason):
    compiled = torch.compile(lambda x: x.add_(1) * 2, mode="reduce-overhead")
    with pytest.warns(FallbackWarning, match=reason):
        for x in [torch.full((2,), float(n), device=device) for n in range(3)]:
            before = x.clone()
            close(torch.stack([compiled(x), x]), torch.stack([2 * before + 2, before + 1]), 0)


@pytest.mark.slow
def test_a_rename_in_torch_marks_the_graph_backend_as_failed_and_the_code_runs_eagerly():
    done = python("""
        import npu_compat, torch, torch._dynamo.backends.cudagraphs as cudagraphs
        del cudagraphs.get_stack_traces
        assert torch.compile(lambda x: x + 1, mode="reduce-overhead")(torch.ones((), device="cuda")).item() == 2
        print(npu_compat.status()["patches"]["graph-backend"]["state"])
    """)
    assert done.stdout.split() == ["failed"] and "get_stack_traces" in done.stderr


@pytest.mark.filterwarnings("error:npu_compat")
@pytest.mark.usefixtures("fresh_compiler")
def test_accumulated_gradients_and_kept_losses_outlive_the_next_replay():
    def train(model, step, device):
        losses = []
        for number in range(6):
            if number == 3:
                model.zero_grad()
            loss = step(model, torch.full((3, 4), number / 4, device=device))
            loss.backward()
            losses.append(loss.detach())
        return *losses, *(each.grad for each in model.parameters())

    def step(model, x):
        return model(x).square().sum()

    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    actual = train(copy.deepcopy(model).cuda(), torch.compile(step, mode="reduce-overhead"), "cuda")
    for ours, theirs in zip(actual, train(model, step, "cpu"), strict=True):
        close(ours, theirs)


@pytest.mark.usefixtures("fresh_compiler")
def test_results_of_a_replay_share_memory_as_they_do_eagerly():
    def step(x):
        doubled = x * 2
        return doubled, doubled[1:].t(), cache[1]

    cache, compiled = torch.zeros(2, 2, device="cuda"), torch.compile(step, mode="reduce-overhead")
    torch._dynamo.mark_static_address(cache)
    for _ in range(3):
        whole, part, row = compiled(torch.ones(2, 2, device="cuda"))
        whole.add_(1), row.add_(1)
    assert (part.tolist(), cache.tolist()) == ([[3], [3]], [[0, 0], [3, 3]])
